"""Runs a real calibration with the meta device as its GPU, and counts the bytes of every tensor that is there.

The count leaves out CUDA's context, the workspaces of cuBLAS and cuSOLVER, and gaps in the allocator.
"""

import weakref
from contextlib import ExitStack, contextmanager
from itertools import islice
from unittest.mock import patch

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import DynamicCache, LlamaConfig, LlamaForCausalLM

from hf_quant_plugin import QuantConfig
from hf_quant_plugin.calibration import limits, preflight, run
from hf_quant_plugin.config import resolve_defaults
from hf_quant_plugin.kernels import cpu
from hf_quant_plugin.kernels.triton.backend import SLAB_ELEMENTS
from hf_quant_plugin.methods import METHODS, gptq
from hf_quant_plugin.nn.packed_module import PackedModule
from hf_quant_plugin.tensor.scheme import Scheme

META, aten = torch.device("meta"), torch.ops.aten
_LLAMA_3 = {"vocab_size": 128256, "num_key_value_heads": 8, "max_position_embeddings": 8192}
LLAMA_8B = {**_LLAMA_3, "hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32}
LLAMA_70B = {**_LLAMA_3, "hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64}


def _dequantized_bytes(function, args):
    """What the GPU's kernels write out, inside a product that the meta device only gives a shape."""
    if function.namespace != "hf_quant_plugin" or function._opname == "rows":
        return 0
    *_, out_features, in_features, _bits, _group_size, _gain, _codebook = args
    return 4 * min(out_features * in_features, SLAB_ELEMENTS)


class Counter(TorchDispatchMode):
    """Meta tensors have no values, so this also makes up those that the host asks for. Every check passes."""

    def __init__(self):
        super().__init__()
        self.held, self.peak, self.known, self.answer = 0, 0, set(), True

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if args and isinstance(args[0], torch.Tensor) and args[0].is_meta:
            first = args[0]
            if function is aten._local_scalar_dense.default:
                return self.answer if first.dtype == torch.bool else 1.0 if first.is_floating_point() else 0
            if function is aten.equal.default:
                return True
            if function is aten._to_copy.default and kwargs.get("device", META).type == "cpu":
                dtype = kwargs.get("dtype") or first.dtype
                return torch.full((), dtype.is_floating_point, dtype=dtype).expand(first.shape)
            self.answer = function.overloadpacket is not aten.any
        if function is aten.mm.default and args[1].is_cpu and not any(args[1].stride()):  # the head, on the host
            return args[0].new_ones(()).expand(len(args[0]), args[1].shape[1])
        result = function(*args, **kwargs)
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.is_meta:
                self._count(tensor.untyped_storage())
        self.peak = max(self.peak, self.held + _dequantized_bytes(function, args))
        return result

    def _count(self, storage):
        if id(storage) not in self.known:
            self.known.add(id(storage))
            self.held += storage.nbytes()
            weakref.finalize(storage, self._free, id(storage), storage.nbytes())

    def _free(self, key, size):
        self.known.remove(key)
        self.held -= size


def weightless_llama(sizes, blocks):
    """On the CPU, where each tensor is one value, repeated."""
    with META:
        model = LlamaForCausalLM._from_config(LlamaConfig(**sizes, num_hidden_layers=blocks), dtype=torch.bfloat16)
    for module in model.modules():
        for name, tensor in module._parameters.items():
            if tensor is not None:
                module._parameters[name] = nn.Parameter(torch.full((), 1e-3, dtype=tensor.dtype).expand(tensor.shape))
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config)
    return model.eval()


def _last_step(model, ids, max_new_tokens, **options):
    """Stands for `generate`, with the step at which its cache is largest."""
    config, cache = model.config, DynamicCache()
    for block in range(config.num_hidden_layers):
        shape = (len(ids), config.num_key_value_heads, max_new_tokens - 1, config.head_dim)
        cache.update(torch.empty(shape, device=META), torch.empty(shape, device=META), block)
    model.model.forward(ids, None, None, cache, use_cache=True)
    model.batch_sizes.append(len(ids))
    return ids.expand(-1, max_new_tokens + 1)


@contextmanager
def _meta_as_gpu(free, batch_sizes):
    def swap_data(layer, tensors):  # `.data` cannot change between the CPU and the meta device
        layer.hold({name: tensors.get(name, tensor) for name, tensor in layer._parameters.items()})

    def first_columns(*bounds):  # every column takes the same memory
        return islice(range(*bounds), 2)

    patches = [
        patch.object(run, "compute_device", lambda: META),
        patch.object(limits, "free_device_memory", lambda device: free),
        patch.object(limits, "free_host_memory", lambda: 1 << 60),
        patch.object(cpu, "ISAS", ()),
        patch.object(PackedModule, "swap_data", swap_data),
        patch.object(gptq, "range", first_columns, create=True),
        patch.object(LlamaForCausalLM, "generate", _last_step),
        patch.object(LlamaForCausalLM, "batch_sizes", batch_sizes, create=True),
        patch("torch.optim.adam._device_dtype_check_for_fused", lambda parameter: None),
    ]
    with ExitStack() as stack:
        for each in patches:
            stack.enter_context(each)
        yield


def calibration_peak(model, free, **options):
    """Returns the most bytes that were on a card with `free` bytes, and the batch of each run of `generate`."""
    config, batch_sizes = resolve_defaults(QuantConfig(**options), pre_quantized=False), []
    layers = (name for name, module in model.model.named_modules(prefix="model") if isinstance(module, nn.Linear))
    schemes = dict.fromkeys(
        ((name,) for name in layers), Scheme(config.bits, config.group_size, bool(config.symmetric), config.codebook)
    )
    with patch.object(preflight, "general_samples", lambda *_: []):  # which would need a tokenizer
        calibration = run.Calibration(model, config, schemes, {}, tokenizer=lambda: None)
    with _meta_as_gpu(free, batch_sizes), Counter() as counter:
        calibration.run()
    return counter.peak, batch_sizes


def rounding_peak(method, out_features, in_features, scheme=None):
    """Returns the most bytes that a method with no data takes for one bf16 matrix, which they include."""
    with Counter() as counter:
        weight = torch.empty(out_features, in_features, dtype=torch.bfloat16, device=META)
        METHODS[method].quantize(weight, scheme or Scheme(4, 64))
    return counter.peak
