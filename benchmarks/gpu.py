"""The Triton kernels beside bf16 and torch's tinygemm, on random weights with Llama-3-8B's shapes. Needs no network."""

import argparse
import copy
import sys
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import triton
from measure import best_times, header, machine, row
from torch import Tensor, nn
from transformers import CompileConfig, LlamaConfig, LlamaForCausalLM, StaticCache

from hf_quant_plugin import QuantConfig
from hf_quant_plugin.kernels import ops
from hf_quant_plugin.kernels.resident import ResidentWeight
from hf_quant_plugin.kernels.triton import backend as gpu
from hf_quant_plugin.kernels.triton import loading, variants
from hf_quant_plugin.tensor.packing import packed_words
from hf_quant_plugin.tensor.weight import QuantWeight

DEVICE, DTYPE, GROUP = "cuda", torch.bfloat16, 64
SIZES = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
SHAPES = [(1024, 4096), (4096, 4096), (14336, 4096), (4096, 14336)]
# Each kernel is timed over this many weights in turn, so that none is still in the L2 cache when its turn comes again.
COLD_WEIGHTS = 1 << 30
PROMPT, NEW, PREFILL = 4, 32, 2048


class Tinygemm(nn.Module):
    """torch's own 4-bit kernel, with random codes."""

    def __init__(self, out: int, in_: int) -> None:
        super().__init__()
        codes = torch.randint(256, (out, in_ // 2), dtype=torch.uint8, device=DEVICE)
        self.register_buffer("packed", torch._convert_weight_to_int4pack(codes, 8))
        self.register_buffer("grid", torch.randn(in_ // GROUP, out, 2, dtype=DTYPE, device=DEVICE) / 256)

    def forward(self, x: Tensor) -> Tensor:
        y = torch._weight_int4pack_mm(x.reshape(-1, x.shape[-1]), self.packed, GROUP, self.grid)
        return y.view(*x.shape[:-1], -1)


def random_weight(out: int, in_: int, bits: int) -> ResidentWeight:
    with torch.device(DEVICE):
        qweight = torch.randint(-(2**31), 2**31, (out, packed_words(in_, bits)), dtype=torch.int32)
        scale, zero_point = torch.rand(out, in_ // GROUP).half(), torch.randint(256, (out, in_ // GROUP)).byte()
        return ops.to_resident(QuantWeight(qweight, scale, zero_point, torch.ones(in_), in_, bits, GROUP))


def synchronized(job: Callable[[], object]) -> Callable[[], None]:
    def run() -> None:
        job()
        torch.cuda.synchronize()

    return run


def captured(call: Callable[[Any], object], weights: list[Any]) -> Callable[[], None]:
    """A graph of one call for each weight, which leaves out the host's time."""
    call(weights[0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for weight in weights:
            call(weight)
    return synchronized(graph.replay)


def limits(kernel: str) -> dict[str, int]:
    """The limits under which that kernel is always chosen."""
    rows = {"gemv": (sys.maxsize, 0), "dot": (0, sys.maxsize), "dense": (0, 0)}[kernel]
    return {"MAX_GEMV_ROWS": rows[0], "MAX_GEMV_WORK": sys.maxsize, "MAX_DOT_ROWS": rows[1]}


def time_kernels(args: argparse.Namespace) -> None:
    """Times the kernels that were not chosen too, to show where the limits in `variants.py` belong."""
    columns = ("chosen", "gemv", "dot", "dense", "tinygemm", "bf16")
    header("out x in", "bits", "rows", *(f"{name}, us" for name in columns), "x bf16", "GB/s of weights")
    for out, in_ in SHAPES:
        copies = range(-(-COLD_WEIGHTS // (out * in_)))
        dense = [torch.randn(out, in_, dtype=DTYPE, device=DEVICE) for _ in copies]
        peers = [Tinygemm(out, in_) for _ in copies]
        for bits in args.bits:
            weights = [random_weight(out, in_, bits) for _ in copies]
            size = sum(tensor.nbytes for tensor in weights[0].tensors().values())
            for rows in args.rows:
                x = torch.randn(rows, in_, dtype=DTYPE, device=DEVICE)
                ours = partial(ops.linear, x, bias=None, int8=False)
                jobs = {"chosen": captured(ours, weights), "bf16": captured(partial(nn.functional.linear, x), dense)}
                if bits == 4:
                    jobs["tinygemm"] = captured(partial(Tinygemm.forward, x=x), peers)
                for kernel in ("gemv", "dot", "dense")[rows > 16 :]:
                    with (
                        patch.multiple(variants, **limits(kernel)),
                        patch.object(gpu, "_launches", {}),
                    ):
                        jobs[kernel] = captured(ours, weights)
                times = {name: 1e6 * time / len(copies) for name, time in best_times(jobs, args.repeats).items()}
                figures = (times["bf16"] / times["chosen"], round(size / times["chosen"] / 1e3))
                row(f"{out} x {in_}", bits, rows, *(times.get(name, "") for name in columns), *figures)


def build_models(layers: int) -> dict[str, Any]:
    config = LlamaConfig(**SIZES, num_hidden_layers=layers, max_position_embeddings=8192, pad_token_id=0)
    with torch.device(DEVICE):
        dense = LlamaForCausalLM._from_config(copy.deepcopy(config), dtype=DTYPE).eval()
    ours = LlamaForCausalLM.from_pretrained(
        None,
        config=config,
        state_dict=dense.state_dict(),
        dtype=DTYPE,
        device_map=DEVICE,
        quantization_config=QuantConfig(group_size=GROUP),
    )
    peer = copy.deepcopy(dense)
    for name, module in list(peer.model.named_modules()):
        if isinstance(module, nn.Linear):
            peer.model.set_submodule(name, Tinygemm(*module.weight.shape))
    return {"bf16": dense, "tinygemm": peer, "4 bits": ours}


def generate(model: Any, ids: Tensor, count: int, cache: StaticCache | None = None) -> None:
    options: dict[str, Any] = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False}
    if cache is not None:  # the same one each time, so that one CUDA graph serves every call
        cache.reset()
        options |= {"past_key_values": cache, "compile_config": CompileConfig(fullgraph=True, dynamic=False)}
    model.generate(ids, attention_mask=torch.ones_like(ids), **options)
    torch.cuda.synchronize()


def prompts(batch: int, length: int) -> Tensor:
    return torch.randint(3, SIZES["vocab_size"], (batch, length), device=DEVICE)


def warm_times(jobs: dict[Any, Callable[[], None]], repeats: int) -> dict[Any, float]:
    best_times(jobs, 2)  # compiles, then records the graphs
    return best_times(jobs, repeats)


def decode(models: dict[str, Any], repeats: int, batch: int, compiled: bool) -> dict[str, float]:
    ids, jobs = prompts(batch, PROMPT), {}
    for name, model in models.items():
        cache = StaticCache(config=model.config, max_cache_len=PROMPT + NEW + 1) if compiled else None
        jobs |= {(name, count): partial(generate, model, ids, count, cache) for count in (1, NEW + 1)}
    times = warm_times(jobs, repeats)
    return {name: batch * NEW / (times[name, NEW + 1] - times[name, 1]) for name in models}


def prefill(models: dict[str, Any], repeats: int) -> dict[str, float]:
    jobs = {name: partial(generate, model, prompts(1, PREFILL), 1) for name, model in models.items()}
    return {name: PREFILL / time for name, time in warm_times(jobs, repeats).items()}


def working_memory(model: Any) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    generate(model, prompts(1, PREFILL), 1)
    return torch.cuda.max_memory_allocated() - before


CASES = {
    "eager": ("Eager decode, batch 1", partial(decode, batch=1, compiled=False), "1.0"),
    "prefill": (f"Prefill, {PREFILL} tokens", prefill, "0.9"),
    "decode-1": ("Decode, batch 1, compiled", partial(decode, batch=1, compiled=True), "2.0, and 1.0 x tinygemm"),
    "decode-16": ("Decode, batch 16, compiled", partial(decode, batch=16, compiled=True), "1.4"),
}


def time_models(args: argparse.Namespace) -> None:
    models = build_models(args.layers)
    header("tokens/s", *models, "x bf16", "x tinygemm", "target, x bf16")
    for title, measure, target in (CASES[name] for name in args.only if name in CASES):
        torch.compiler.reset()
        speeds = measure(models, args.repeats)
        ratios = (speeds["4 bits"] / speeds[name] for name in ("bf16", "tinygemm"))
        row(title, *(f"{speed:,.0f}" for speed in speeds.values()), *ratios, target)
    ours = models["4 bits"]
    packed = sum(tensor.nbytes for tensor in ours.state_dict().values())
    held = sum(tensor.untyped_storage().nbytes() for tensor in (*ours.parameters(), *ours.buffers()))
    extra = max(0, working_memory(ours) - working_memory(models["bf16"]))
    print(f"Memory beside cache and activations: {(held + extra) / packed:.3f} x the packed size (target: 1.1)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = ["kernels", *CASES]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--bits", type=int, nargs="+", default=[4], help="for the kernels alone")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 2, 4, 16, 64, 256, 2048], help="likewise")
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU.")
    print(f"{torch.cuda.get_device_name()}, triton {triton.__version__}; {machine()}")
    with torch.no_grad():
        if "kernels" in args.only:
            time_kernels(args)
        if CASES.keys() & args.only:
            time_models(args)
    if loading.failures:
        sys.exit(f"These figures are not the kernels': {loading.kernel_name(torch.cuda.current_device())}")


if __name__ == "__main__":
    main()
