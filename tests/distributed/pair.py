"""What each of two ranks checks. test_two_ranks.py starts them once for all of it: `pair.py rank folder`."""

import json
import sys
import traceback
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers.distributed
from support.calibrating import SAMPLES, calibrate, same_tensors, unseen_logits
from support.models import IDS, load, logits, quantize, relative_error

from hf_quant_plugin import QuantConfig
from hf_quant_plugin.calibration import ranks, replay
from hf_quant_plugin.integration.distributed import CAN_DEFER
from hf_quant_plugin.nn.layer import QuantLayer
from hf_quant_plugin.nn.shards import gather_shards, is_sharded

CHECKS = {}
EXACT = {"int8_activations": False, "fuse": False}


def check(**cases):
    """Registers a function, once for each named tuple of further arguments."""

    def register(function):
        for case, arguments in (cases or {"": ()}).items():
            CHECKS[f"{function.__name__} {case}".strip()] = lambda folder, rest=arguments: function(folder, *rest)
        return function

    return register


def alone(job):
    """Runs a job as a process with no peers would."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ranks, "meet", lambda _: False)
        return job()


def same_on_both_ranks(model):
    states = [None, None]
    dist.all_gather_object(states, model.state_dict())
    return all(torch.equal(tensor, states[1][name]) for name, tensor in states[0].items())


def sharded(folder, config=None, **sizes):
    if not CAN_DEFER:
        pytest.skip("sharded loading needs transformers 5")
    options = {"quantization_config": config} if config else {}
    return load(folder, distributed_config=transformers.distributed.DistributedConfig(**sizes), **options)


# Training. Each rank takes one row of the batch.


def with_lora(base, **options):
    peft = pytest.importorskip("peft")
    torch.manual_seed(3)
    config = peft.LoraConfig(
        r=4, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM", **options
    )
    return peft.get_peft_model(base, config)


def trained(model, ids):
    """How far two steps move each trainable parameter."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    start = [gather_shards(parameter).detach().clone() for parameter in parameters]
    optimiser = torch.optim.SGD(parameters, lr=0.1)
    for _ in range(2):
        model.train()(input_ids=ids, labels=ids).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    return torch.cat(
        [(gather_shards(now).detach() - then).flatten() for now, then in zip(parameters, start, strict=True)]
    )


def own_row():
    return IDS.chunk(2)[dist.get_rank()]


def fully_sharded(model, **options):
    from torch.distributed.fsdp import fully_shard

    for block in model.get_base_model().model.layers:
        fully_shard(block, **options)
    return fully_shard(model, **options)


@check()
def ddp_trains_as_one_process(folder):
    model, single = (with_lora(quantize(folder / "llama", embedding_bits=8)) for _ in range(2))
    found = trained(torch.nn.parallel.DistributedDataParallel(model), own_row())
    assert relative_error(found, trained(single, IDS)) < 1e-4


@check(lora=("llama", False), dora=("llama", True), experts=("mixtral", False))
def fsdp2_trains_as_one_process(folder, kind, use_dora):
    model, single = (
        with_lora(quantize(folder / kind, embedding_bits=8, int8_activations=False), use_dora=use_dora)
        for _ in range(2)
    )
    fully_sharded(model)
    layer = model.get_base_model().model.layers[0].self_attn.q_proj.base_layer
    assert layer.qweight.to_local().numel() * 2 == layer.qweight.numel()
    assert relative_error(trained(model, own_row()), trained(single, IDS)) < 1e-4
    assert relative_error(logits(model.eval()), logits(single.eval())) < 1e-5


@check()
def fsdp2_mixed_precision_leaves_the_scales_alone(folder):
    from torch.distributed.fsdp import MixedPrecisionPolicy

    model, single = (with_lora(quantize(folder / "llama")) for _ in range(2))
    fully_sharded(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    assert relative_error(trained(model, own_row()), trained(single, IDS)) < 0.05


@check()
def fsdp2_state_dicts_are_in_the_checkpoints_layout(folder):
    source, single = (with_lora(quantize(folder / "llama", method="hqq", **EXACT)).eval() for _ in range(2))
    state, expected = fully_sharded(source).state_dict(), single.state_dict()
    assert all(is_sharded(state[name]) and torch.equal(gather_shards(state[name]), expected[name]) for name in expected)
    target = fully_sharded(with_lora(quantize(folder / "llama", method="rtn", **EXACT)).eval())
    target.load_state_dict(state)
    assert torch.equal(logits(target), logits(single))
    with pytest.raises(RuntimeError, match="sharded, and cannot be written"):
        target.get_base_model().model.layers[0].mlp.up_proj.base_layer.weight = torch.ones(100, 96)


@check()
def fsdp2_can_shard_on_meta_and_load_afterwards(folder):
    """As accelerate does with `cpu_ram_efficient_loading`."""
    from torch.distributed.tensor import DeviceMesh, distribute_tensor

    model, single = (with_lora(quantize(folder / "llama", **EXACT)) for _ in range(2))
    state, rotary = model.state_dict(), single.get_base_model().model.rotary_emb
    blanks = fully_sharded(model.to("meta"), mesh=DeviceMesh("cpu", [0, 1])).state_dict()
    assert {name: (t.shape, t.dtype) for name, t in blanks.items()} == {n: (t.shape, t.dtype) for n, t in state.items()}
    state = {name: distribute_tensor(state[name], t.device_mesh, t.placements) for name, t in blanks.items()}
    model.load_state_dict(state, assign=True)
    model.get_base_model().model.rotary_emb = rotary
    assert relative_error(trained(model, own_row()), trained(single, IDS)) < 1e-4


@check(dense_table=(None,), packed_table=(8,))
def fsdp_size_loads_runs_and_saves(folder, embedding_bits):
    config = QuantConfig(embedding_bits=embedding_bits, fuse=False)
    model, single = sharded(folder / "tied", config, fsdp_size=2), load(folder / "tied", quantization_config=config)
    assert is_sharded(model.model.layers[0].mlp.up_proj.qweight)
    assert torch.equal(logits(model), logits(single))
    model.save_pretrained(folder / f"fsdp-{embedding_bits}")
    assert same_tensors(load(folder / f"fsdp-{embedding_bits}"), single)


@check(ddp=(False,), fsdp2=(True,))
def trainer_runs_and_saves_the_adapter(folder, use_fsdp):
    peft = pytest.importorskip("peft")
    from accelerate.state import AcceleratorState

    base = sharded(folder / "llama", QuantConfig(), fsdp_size=2) if use_fsdp else quantize(folder / "llama")
    model, single = with_lora(base), with_lora(quantize(folder / "llama", **EXACT))
    options = {
        "max_steps": 2,
        "optim": "sgd",
        "learning_rate": 0.1,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0,
    }
    arguments = transformers.TrainingArguments(
        folder / f"trainer-{use_fsdp}",
        **options,
        per_device_train_batch_size=1,
        use_cpu=True,
        report_to=[],
        save_only_model=True,
    )
    try:
        rows = [{"input_ids": ids, "labels": ids} for ids in IDS.tolist()]
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        trainer.train()
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    dist.barrier()
    trained(single, IDS)
    saved = peft.PeftModel.from_pretrained(quantize(folder / "llama", **EXACT), f"{arguments.output_dir}/checkpoint-2")
    assert relative_error(logits(saved), logits(single.eval())) < 1e-5


# Tensor parallelism. 96 and 100 inputs are cut at 48 and 50, inside a group.


@check()
def trellis_codes_load_under_fsdp2_and_are_tuned_on_two_ranks(folder):
    config = QuantConfig(codebook="trellis", **EXACT)
    model, single = sharded(folder / "llama", config, fsdp_size=2), load(folder / "llama", quantization_config=config)
    assert relative_error(logits(model), logits(single)) < 1e-5
    assert same_on_both_ranks(calibrate(folder / "llama", "tuned", codebook="trellis"))


@check(
    sinq=("llama", {}),
    three_bits_by_row=("llama", {"bits": 3, "group_size": -1, "symmetric": True}),
    tied_dense_table=("tied", {"group_size": 16, "skip": "layers.0.mlp.up_proj"}),
    tied_packed_table=("tied", {"embedding_bits": 8}),
    trellis=("llama", {"codebook": "trellis"}),
    packed_head=("llama", {"embedding_bits": 8}),
    awq=("llama", {"method": "awq", "calibration": SAMPLES}),
    fused_projections=("phi3", {}),
)
def tensor_parallel_matches_one_process(folder, kind, options):
    config = QuantConfig(**options, **EXACT)
    model, single = sharded(folder / kind, config, tp_size=2), load(folder / kind, quantization_config=config)
    ours, theirs = (each.model.layers[1].mlp.down_proj.weight for each in (model, single))
    assert torch.equal(ours, theirs.chunk(2, 1)[dist.get_rank()])
    assert relative_error(logits(model), logits(single)) < 1e-5
    assert relative_error(model(IDS).logits, logits(single)) < 1e-5  # with gradients, transformers takes another path
    assert torch.equal(*(each.generate(IDS, max_new_tokens=3, do_sample=False) for each in (model, single)))


@check()
def tensor_parallel_loads_a_saved_model_and_refuses_to_save_or_adapt(folder):
    model = sharded(folder / "saved", tp_size=2)
    assert relative_error(logits(model), logits(load(folder / "saved"))) < 0.02  # int8 activations, in other runs
    with pytest.raises(ValueError, match="cannot be saved"):
        model.save_pretrained(folder / "never")
    assert not list(folder.glob("never/*"))
    with pytest.raises(ValueError, match="Use DDP or FSDP2"):
        with_lora(model)


@check()
def tensor_parallel_keeps_experts_whole_or_refuses(folder):
    config = QuantConfig(**EXACT)
    try:
        model = sharded(folder / "mixtral", config, tp_size=2)
    except ValueError as error:  # the plan of an older release splits them
        assert "which a packed layer does not support" in str(error)
    else:
        assert relative_error(logits(model), logits(load(folder / "mixtral", quantization_config=config))) < 1e-5


@check()
def what_cannot_be_sharded_is_refused(folder):
    with pytest.raises(ValueError, match="cannot be loaded with pp_size=2"):
        sharded(folder / "llama", QuantConfig(), pp_size=2)
    with pytest.raises(ValueError, match=r"splits model.layers.0.mlp.up_proj as 'packed_colwise'"):
        sharded(folder / "llama", QuantConfig(), tp_size=2, tp_plan={"model.layers.*.mlp.up_proj": "packed_colwise"})


@check()
def a_dense_model_is_sharded_as_before(folder):
    model = sharded(folder / "llama", tp_size=2)
    assert is_sharded(model.model.layers[0].mlp.up_proj.weight)
    assert relative_error(logits(model), logits(load(folder / "llama"))) < 1e-5


# Calibration.


def differing_codes(model, other):
    pairs = [pair for pair in zip(model.modules(), other.modules(), strict=True) if isinstance(pair[0], QuantLayer)]
    return torch.cat([(a.stored().codes() != b.stored().codes()).flatten() for a, b in pairs]).float().mean().item()


@check(
    gptq_dense=("llama", "gptq"), awq=("llama", "awq"), gptq_experts=("mixtral", "gptq"), awq_experts=("mixtral", "awq")
)
def split_calibration_matches_one_process(folder, kind, method):
    batches, advance = [], replay.Replay.advance

    def counting(self, *args, **kwargs):
        batches.append(len(self.calls))
        return advance(self, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(replay.Replay, "advance", counting)
        model = calibrate(folder / kind, method)
        single = alone(partial(calibrate, folder / kind, method))
    assert batches[0] <= 1 + batches[-1] // 2, batches  # the first batch, and half of the others
    assert same_on_both_ranks(model)
    # Sums in another order may tip a few codes. Leaving out half of the samples moves far more.
    half = alone(partial(calibrate, folder / kind, method, calibration=SAMPLES[:8]))
    ours, whole, halved = (each.model.layers[0] for each in (model, single, half))
    assert differing_codes(ours, whole) < 0.1 * differing_codes(halved, whole)
    # A tipped code changes the inputs of every later layer, and so tips more of theirs.
    assert differing_codes(model, single) < 0.5 * differing_codes(half, single)


@check()
def split_tuning_is_as_good_as_in_one_process(folder):
    job, dense = partial(calibrate, folder / "llama", "tuned", bits=2), unseen_logits(load(folder / "llama"))
    model, single, untuned = job(), alone(job), calibrate(folder / "llama", "gptq", bits=2)
    ours, theirs = (relative_error(unseen_logits(each), dense) for each in (model, single))
    assert same_on_both_ranks(model) and not same_tensors(model, untuned) and ours < 1.03 * theirs


@check()
def split_calibration_writes_its_own_data_and_chooses_bits(folder):
    options = {"calibration": "self", "calibration_samples": 6, "calibration_length": 8, "target_bits": 4.5}
    assert same_on_both_ranks(quantize(folder / "llama", **options))


@check()
def split_calibration_resumes_when_one_rank_is_behind(folder):
    first = calibrate(folder / "llama", "gptq", work_dir=folder / "work")
    if dist.get_rank():
        (folder / "work/rank-1-of-2/block-1.safetensors").unlink()
    assert same_tensors(calibrate(folder / "llama", "gptq", work_dir=folder / "work"), first)


@check()
def ranks_with_different_data_are_refused(folder):
    with pytest.raises(ValueError, match="ranks differ in their calibration data"):
        calibrate(folder / "llama", "gptq", calibration=SAMPLES[dist.get_rank() :: 2])


@check()
def one_rank_can_calibrate_alone(folder):
    if dist.get_rank() == 0:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(ranks, "PATIENCE_SECONDS", 0.1)
            job = partial(calibrate, folder / "llama", "gptq", bits=5)
            assert same_tensors(job(), alone(job))


@check()
def ranks_that_round_apart_end_equal(folder):
    model = quantize(folder / "llama", method=("rtn", "hqq")[dist.get_rank()])
    with ranks.working(together=True):
        ranks.make_equal(model)
    assert same_tensors(model, quantize(folder / "llama", method="rtn"))


def main(rank, folder, wanted=""):
    torch.set_num_threads(1)
    store = (folder / "store").as_uri()
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2, timeout=timedelta(minutes=5))
    results = {}
    for name in (name for name in CHECKS if any(word in name for word in wanted.split(","))):
        try:
            CHECKS[name](folder)
            results[name] = "passed"
        except pytest.skip.Exception as reason:
            results[name] = f"skipped: {reason}"
        except (Exception, pytest.fail.Exception):
            results[name] = traceback.format_exc()
        (folder / f"results-{rank}.json").write_text(json.dumps(results))
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]), *sys.argv[3:])
