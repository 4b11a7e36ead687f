import copy
import pickle

import pytest
import torch
from safetensors.torch import load_file
from support.models import IDS, STACKED, edited_copy, load, logits, quantize, relative_error
from support.oracle import decode

from hf_quant_plugin import QuantConfig
from hf_quant_plugin.compat.loader import HAS_CONVERSIONS
from hf_quant_plugin.nn.experts import QuantExperts
from hf_quant_plugin.structure import stacks


def packed(model):
    return {name: module for name, module in model.named_modules() if isinstance(module, QuantExperts)}


@torch.no_grad()
def read_by_the_specification(dense, file):
    """Gives a dense model the weights of a saved one, by docs/format.md and no code of the package."""
    tensors, own = load_file(file), dict(dense.named_parameters())
    for layer in [name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")]:
        parts = [tensors.get(f"{layer}.{name}") for name in ("qweight", "scale", "zero_point")]
        experts, rows, columns, transposed = tensors[f"{layer}.layout"].tolist()
        values = decode(*tensors[f"{layer}.weight"].tolist()[1:], *parts).view(experts, -1, columns)[:, :rows]
        values = values * tensors[f"{layer}.input_scale"][:, None]
        own[layer.replace("packed_", "")].copy_(values.mT if transposed else values)
    return dense


@pytest.mark.parametrize("kind", STACKED)
def test_packed_experts_compute_what_their_file_says(tiny, kind, tmp_path, caplog):
    others = [name for name, module in load(tiny(kind)).named_modules() if isinstance(module, torch.nn.Linear)]
    model = quantize(tiny(kind), skip=others, int8_activations=False)
    model.save_pretrained(tmp_path)
    assert len(packed(model)) == 4 and not any(
        parameter.dim() == 3 and parameter.is_floating_point() for parameter in model.parameters()
    )
    expected = logits(read_by_the_specification(load(tiny(kind)), tmp_path / "model.safetensors"))
    assert relative_error(logits(model), expected) < 1e-5 < relative_error(logits(load(tiny(kind))), expected)
    reloaded, info = type(model).from_pretrained(
        tmp_path, quantization_config=QuantConfig(int8_activations=False), output_loading_info=True
    )
    assert torch.equal(logits(reloaded), logits(model)) and not any(info.values())
    assert "dequantizes" not in caplog.text


@pytest.mark.parametrize("kind", STACKED)
def test_a_dequantized_model_saves_as_an_ordinary_one(tiny, kind, tmp_path):
    model = quantize(tiny(kind), int8_activations=False)
    expected = logits(model)
    model.dequantize().save_pretrained(tmp_path)
    assert load_file(tmp_path / "model.safetensors").keys() == load_file(tiny(kind) / "model.safetensors").keys()
    assert relative_error(logits(load(tmp_path)), expected) < 1e-5


@pytest.mark.parametrize("kind", STACKED)
def test_an_expert_that_no_token_chose_is_not_read(tiny, kind):
    model, one = quantize(tiny(kind)), IDS[:1, :1]
    chosen = {}
    for layer in packed(model).values():
        layer.register_forward_pre_hook(lambda layer, args: chosen.setdefault(layer, set()).update(args[1].tolist()))
    with torch.no_grad():
        expected = model(one).logits
        for layer, experts in chosen.items():
            assert len(experts) == 2
            layer.scale.view(5, -1)[sorted(set(range(5)) - experts)] = 255  # the bytes of a NaN
        assert len(chosen) == 4 and torch.equal(model(one).logits, expected)


@pytest.mark.parametrize("kind", STACKED)
def test_gradients_pass_through_experts(tiny, kind):
    model = quantize(tiny(kind))
    grads = []
    for each in (model, copy.deepcopy(model).dequantize()):
        each(IDS, labels=IDS).loss.backward()
        grads.append(each.get_input_embeddings().weight.grad)
    assert relative_error(*grads) < 1e-4


def test_a_wrong_guess_at_the_input_axis_costs_only_speed(tiny, monkeypatch, tmp_path, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(stacks, "_looks_transposed", lambda *_: False)
        quantize(tiny("llama4_text"), bits=8).save_pretrained(tmp_path)
    assert relative_error(logits(load(tmp_path)), logits(load(tiny("llama4_text")))) < 0.05
    assert "dequantizes them on every call" in caplog.text


def test_options_find_a_stack_by_its_own_name(tiny):
    model = quantize(tiny("gpt_oss"), skip=["layers.0.mlp.experts.gate_up_proj"], overrides={"down_proj": {"bits": 7}})
    assert [layer.quant.bits for _, layer in sorted(packed(model).items())] == [7, 7, 4]
    expected = logits(copy.deepcopy(model).dequantize())
    assert relative_error(logits(model), expected) < 0.05


def test_copies_casts_and_state_dicts_keep_the_experts(tiny):
    model = quantize(tiny("gpt_oss"))
    expected, other = logits(model), quantize(tiny("gpt_oss"))
    for layer in packed(other).values():
        layer.qweight.zero_()
    other.load_state_dict(model.state_dict())
    experts = model.model.layers[0].mlp.experts
    assert torch.equal(pickle.loads(pickle.dumps(experts)).down_proj.clone(), experts.down_proj.clone())
    assert torch.equal(logits(other), expected) and torch.equal(logits(copy.deepcopy(model)), expected)
    assert logits(model.bfloat16()).dtype == experts.down_proj.dtype == torch.bfloat16


def test_a_stack_reads_as_its_dense_values_and_refuses_writes(tiny):
    model = quantize(tiny("gpt_oss"))
    view = model.model.layers[0].mlp.experts.gate_up_proj
    dense = copy.deepcopy(model).dequantize().model.layers[0].mlp.experts.gate_up_proj.detach()
    reads = (lambda w: w[-1].T * 2, lambda w: w[1:3, 4], lambda w: torch.sum(w, 1), lambda w: w.transpose(0, 1) + 0)
    assert view.shape == dense.shape and all(torch.equal(read(view), read(dense)) for read in reads)
    writes = (
        lambda w: w.data.mul_(2),
        lambda w: w[0].zero_(),
        lambda w: w.view(-1)[:4].fill_(1),
        lambda w: w.__setitem__(0, 1),
        lambda w: torch.add(dense, 1, out=w),
    )
    for write in writes:
        with pytest.raises(RuntimeError, match="cannot be written"):
            write(view)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ({"config": lambda c: c.update(num_local_experts=4)}, r"holds \[5, 200, 96\] experts"),
        ({"tensors": lambda t: t.pop("model.layers.1.mlp.experts.packed_down_proj.layout")}, "layout is missing"),
        ({"tensors": lambda t: t.pop("model.layers.1.mlp.experts.packed_down_proj.scale")}, "scale is missing"),
        ({"tensors": lambda t: t.pop("model.layers.1.mlp.experts.packed_down_proj.input_scale")}, "scale is missing"),
    ],
)
def test_damaged_experts_are_named(tiny, tmp_path, damage, message):
    quantize(tiny("gpt_oss")).save_pretrained(tmp_path / "saved")
    with pytest.raises(ValueError, match=message):
        load(edited_copy(tmp_path / "saved", tmp_path / "damaged", **damage))


@pytest.mark.skipif(not HAS_CONVERSIONS, reason="needs transformers 5")
class TestOnTheExpertsInterface:
    def test_every_implementation_runs_packed(self, tiny, caplog):
        model = quantize(tiny("mixtral"))
        expected = logits(model)
        for name in ("eager", "grouped_mm"):
            model.set_experts_implementation(name)
            assert torch.equal(logits(model), expected)
        assert len(packed(model)) == 4 and "dequantizes" not in caplog.text

    def test_experts_compile_into_one_graph(self, tiny):
        block = quantize(tiny("mixtral")).model.layers[0].mlp
        x = torch.randn(1, 3, 96)
        with torch.no_grad():
            torch.testing.assert_close(torch.compile(block, fullgraph=True, backend="eager")(x), block(x))

    def test_experts_offload_to_disk(self, tiny, tmp_path):
        model = quantize(tiny("mixtral"))
        model.save_pretrained(tmp_path / "saved")
        places = dict.fromkeys(("model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb"), "cpu")
        options = {"device_map": places | {"model.layers.1": "disk", "lm_head": "cpu"}}
        for folder, config in ((tiny("mixtral"), {"quantization_config": QuantConfig()}), (tmp_path / "saved", {})):
            offloaded = load(folder, offload_folder=tmp_path / str(bool(config)), **config, **options)
            assert relative_error(logits(offloaded), logits(model)) < 0.02
            assert offloaded.model.layers[1].mlp.experts.packed_down_proj.qweight.is_meta

    def test_an_expert_missing_from_a_dense_checkpoint_is_named(self, tiny, tmp_path):
        folder = edited_copy(
            tiny("mixtral"), tmp_path, lambda t: t.pop("model.layers.0.block_sparse_moe.experts.3.w2.weight")
        )
        with pytest.raises(ValueError, match=r"down_proj is \[7, 96, 64\]"):
            quantize(folder)
