"""Whole models. The reference is the dequantized model in plain torch, run with no cache."""

import copy
import json
import logging
import os
import subprocess
from dataclasses import replace
from functools import cache
from itertools import takewhile
from pathlib import Path

import pytest
import torch
from support.foreign import PEERS
from support.models import IDS, KINDS, load, logits, quantize, relative_error
from support.onnx_runtime import session
from transformers import AutoConfig, AutoModelForCausalLM

from hf_quant_plugin import QuantConfig, export
from hf_quant_plugin.exports import exporting
from hf_quant_plugin.nn.layer import QuantLayer

slow = pytest.mark.slow
PROMPTS = [[5, 17, 99, 3, 42], [0, 0, 30, 101, 4]]  # 0 is padding
LONGROPE = {"type": "longrope", "short_factor": [1.0] * 12, "long_factor": [8.0] * 12}
ONE_LAYER = {"num_hidden_layers": 1}
# The model type, changes to its config, and options for quantizing it.
CASES = {
    "llama": ("llama", {}, {"method": "gptq", "group_size": -1, "calibration": IDS.tolist(), "calibration_length": 7}),
    "mistral": ("mistral", {"sliding_window": 6}, {"bits": 3, "method": "hqq"}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}, {"bits": 8}),
    "qwen3": ("qwen3", {"head_dim": 32}, {"bits": 2, "group_size": 32, "dtype": torch.float16}),
    "gemma": ("gemma", {"head_dim": 32}, {"embedding_bits": 4, "dtype": torch.bfloat16}),
    "phi3": ("phi3", {}, {"bits": 5, "symmetric": True, "method": "rtn"}),
    "gpt2": ("gpt2", {}, {"embedding_bits": 8, "group_size": 24}),
    "gemma2": ("gemma2", {"head_dim": 24, "sliding_window": 6, "attn_logit_softcapping": 0.5}, {"bits": 1}),
}


def build(folder, kind, changes, options):
    """Its weights are large enough that attention is sharp, so that a wrong mask or position shows."""
    sizes = {name: size for name, size in KINDS["llama"].items() if name != "attention_bias"}
    sizes = KINDS["gpt2"] if kind == "gpt2" else {**sizes, "max_position_embeddings": 64}
    config = AutoConfig.for_model(kind, **{**sizes, "initializer_range": 0.15, "eos_token_id": None, **changes})
    torch.manual_seed(0)
    dense = AutoModelForCausalLM.from_config(config)
    for name, parameter in dense.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.05)
    dense.save_pretrained(folder / "dense")
    return quantize(folder / "dense", **{"int8_activations": False, **options})


def to_onnx(model, folder):
    # pytest gives this logger a handler, which makes torch describe each step of a trace at great length.
    logging.getLogger("torch.__trace").handlers.clear()
    export(model, folder, format="onnx")


def dequantized(model):
    dense = torch.nn.Module.float(copy.deepcopy(model))
    dense.dequantize()
    dense.config._attn_implementation = "eager"
    return dense


def run_in_steps(folder, ids, steps):
    """Logits for all of `ids`, fed in runs of the lengths in `steps`."""
    graph = session(folder / "model.onnx")
    caches = [each for each in graph.get_inputs() if each.name.startswith("past_key_values.")]
    past = {each.name: torch.zeros(len(ids), each.shape[1], 0, each.shape[3]).numpy() for each in caches}
    presents = [name.replace("past_key_values", "present") for name in past]
    mask, end, found = (ids != 0).long(), 0, []
    for new in steps:
        end += new
        tokens = {"input_ids": ids[:, end - new : end], "attention_mask": mask[:, :end]}
        tokens["position_ids"] = positions(mask)[:, end - new : end]
        feed = {name: tensor.contiguous().numpy() for name, tensor in tokens.items()}
        scores, *present = graph.run(["logits", *presents], feed | past)
        past = dict(zip(past, present, strict=True))
        found.append(torch.from_numpy(scores))
    return torch.cat(found, 1)


def positions(mask):
    return (mask.cumsum(1) - 1).clamp(min=0)


@torch.no_grad()
def error_against(dense, folder, steps=(5, 1, 1, 12, 1, 1), batch=4):
    ids = torch.randint(1, dense.config.vocab_size, (batch, sum(steps)))
    ids[1:2, :2] = 0
    mask = (ids != 0).long()
    expected = dense(input_ids=ids, attention_mask=mask, position_ids=positions(mask), use_cache=False).logits
    return relative_error(run_in_steps(folder, ids, steps)[ids != 0], expected[ids != 0])


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    @cache
    def export_case(name):
        folder = tmp_path_factory.mktemp(name)
        model = build(folder, *CASES[name])
        to_onnx(model, folder / "onnx")
        return dequantized(model), folder / "onnx"

    return export_case


def test_a_model_with_every_kind_of_weight_exports_and_is_left_as_it_was(tmp_path):
    import onnx

    overrides = {"*q_proj": {"bits": 3, "group_size": -1}, "*up_proj": {"bits": 2, "group_size": 24}}
    options = {"method": "sinq", "embedding_bits": 6, "overrides": overrides, "skip": ["*o_proj"]}
    changes = {"sliding_window": 6, "tie_word_embeddings": True}
    model = build(tmp_path, "mistral", changes, {**options, "dtype": torch.bfloat16, "int8_activations": True})
    before, config = logits(model), model.config.to_json_string()
    with torch.inference_mode():
        to_onnx(model.train(), folder := tmp_path / "onnx")
    assert model.training and model.dtype == torch.bfloat16 and model.config.to_json_string() == config
    assert torch.equal(logits(model.eval()), before)

    files = {"model.onnx", "model.onnx_data", "config.json", "generation_config.json", "genai_config.json"}
    assert {path.name for path in folder.iterdir()} == files
    assert "quant" not in (folder / "config.json").read_text()
    assert b".py" not in (folder / "model.onnx").read_bytes()
    onnx.checker.check_model(folder / "model.onnx")
    graph = onnx.load(folder / "model.onnx", load_external_data=False)
    suffixes = ["0.key", "0.value", "1.key", "1.value"]
    inputs = ["input_ids", "attention_mask", "position_ids", *(f"past_key_values.{each}" for each in suffixes)]
    assert [each.name for each in graph.graph.input] == inputs
    assert [each.name for each in graph.graph.output] == ["logits", *(f"present.{each}" for each in suffixes)]
    products = [node for node in graph.graph.node if node.op_type == "MatMulNBits"]
    assert len(products) == 2 * 6 + 1
    assert sum(each.name.endswith(".qweight") for each in graph.graph.initializer) == 2 * 6 + 1  # the tied pair is one

    dense = dequantized(model)
    assert 1e-4 < error_against(dense, folder) < 0.1  # int8 activations
    for node in products:
        next(each for each in node.attribute if each.name == "accuracy_level").i = 0
    onnx.save(graph, folder / "model.onnx")
    assert error_against(dense, folder) < 1e-4


@slow
@pytest.mark.parametrize("name", CASES)
def test_an_architecture_matches_torch_through_prefill_and_decode(exported, name):
    assert error_against(*exported(name)) < 1e-4
    assert error_against(*exported(name), steps=(1, 1, 40), batch=1) < 1e-4


@slow
@pytest.mark.skipif("ONNX_PEERS_PYTHON" not in os.environ, reason="set ONNX_PEERS_PYTHON; see docs/onnx.md")
def test_optimum_and_genai_generate_the_same_tokens_as_torch(exported):
    models, folders = zip(*map(exported, CASES), strict=True)
    script = Path(__file__).parents[2] / "support/onnx_peers.py"
    command = [os.environ["ONNX_PEERS_PYTHON"], "-I", script, json.dumps(PROMPTS), "8", *folders]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    ids = torch.tensor(PROMPTS)
    for name, dense, (optimum, genai) in zip(CASES, models, json.loads(result.stdout.splitlines()[-1]), strict=True):
        expected = dense.generate(ids, attention_mask=(ids != 0).long(), max_new_tokens=8, do_sample=False).tolist()
        assert optimum == expected, name
        assert genai == list(takewhile(bool, expected[0])), name  # with no end token, it stops at the padding token


@slow
@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("phi3", {"rope_scaling": LONGROPE, "original_max_position_embeddings": 16}),
        ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": 16}),
    ],
)
def test_the_graph_switches_its_rotary_frequencies_where_the_model_does(tmp_path, caplog, kind, changes):
    model = build(tmp_path, kind, {**copy.deepcopy(changes), **ONE_LAYER}, {})
    to_onnx(model, tmp_path / "onnx")
    assert ("past 16 tokens" in caplog.text) == (kind == "phi3")
    dense = dequantized(model)
    for length in (9, 16, 17, 40):
        assert error_against(dense, tmp_path / "onnx", steps=(length,)) < 1e-4


@slow
def test_an_imported_act_order_checkpoint_exports(tmp_path):
    model = load(PEERS["gptq-4bit-g32-asym-actorder"], quantization_config=QuantConfig(int8_activations=False))
    assert any(layer.order is not None for layer in model.modules() if isinstance(layer, QuantLayer))
    to_onnx(model, tmp_path / "onnx")
    assert error_against(dequantized(model), tmp_path / "onnx") < 1e-4


@slow
def test_an_unmerged_adapter_is_part_of_the_graph(tmp_path):
    peft = pytest.importorskip("peft")
    adapter = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    model = peft.get_peft_model(build(tmp_path, "llama", ONE_LAYER, {}), adapter).eval()
    to_onnx(model, tmp_path / "onnx")
    assert error_against(model, tmp_path / "onnx") < 1e-4


@slow
def test_a_tensor_and_offsets_past_two_gigabytes(tmp_path):
    changes = {"hidden_size": 512, "tie_word_embeddings": True, **ONE_LAYER}
    model = build(tmp_path, "llama", changes, {"method": "rtn", "dtype": torch.bfloat16})
    dense, rows = dequantized(model), 123 * 8800
    table = torch.nn.Parameter(model.lm_head.weight.detach().repeat(8800, 1))
    model.lm_head.weight = model.model.embed_tokens.weight = table
    model.config.vocab_size = rows
    to_onnx(model, tmp_path / "onnx")
    assert 2**31 < (tmp_path / "onnx/model.onnx_data").stat().st_size < 1.01 * rows * 512 * 4
    found = run_in_steps(tmp_path / "onnx", IDS[:1] + rows - 123, (6, 1))
    assert relative_error(found[..., -123:], logits(dense)[:1]) < 1e-4
    (tmp_path / "onnx/model.onnx_data").unlink()


def doubles_when(condition):
    return lambda module, args, output: output * 2 if condition(output) else output


@pytest.mark.parametrize(
    ("condition", "reason"),
    [
        (lambda x: x.shape[1] > 40, "another path for 41 new tokens"),
        pytest.param(lambda x: x.shape[0] > 8, "in a batch of 9", marks=slow),
        pytest.param(lambda x: x.shape[1] == 1, "differ from torch's .* at step 2", marks=slow),
        (lambda x: x.abs().max() > 100, "cannot trace its forward pass"),
    ],
)
def test_a_branch_that_the_trace_missed_is_refused(tmp_path, condition, reason):
    model = build(tmp_path, "gpt2", ONE_LAYER, {})
    model.transformer.wte.register_forward_hook(doubles_when(condition))
    with pytest.raises(ValueError, match=f"GPT2LMHeadModel cannot be exported to ONNX: .*{reason}"):
        to_onnx(model, tmp_path / "onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["dense"]


@slow
def test_a_window_that_only_the_cache_applies_is_refused(tmp_path):
    model = build(tmp_path, "llama", {"sliding_window": 32, **ONE_LAYER}, {})  # Llama's mask knows no window
    with pytest.raises(ValueError, match="past its window of 32 tokens"):
        to_onnx(model, tmp_path / "onnx")


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        ("mamba", "another kind of state"),
        ("rwkv", "another kind of state"),
        ("t5", "decoder-only"),
    ],
)
def test_a_model_with_no_key_value_cache_says_so(tiny, tmp_path, kind, reason):
    with pytest.raises(ValueError, match=reason):
        to_onnx(quantize(tiny(kind), method="rtn"), tmp_path / "onnx")


def test_a_mixture_of_experts_is_refused(tiny, tmp_path):
    with pytest.raises(ValueError, match="stack of experts"):
        to_onnx(quantize(tiny("mixtral"), method="rtn"), tmp_path / "onnx")


def test_groups_across_outputs_are_refused_by_name(tiny):
    weight = quantize(tiny(), method="rtn", group_size=1).model.layers[0].mlp.up_proj.stored()
    with pytest.raises(ValueError, match="up_proj has groups that run across outputs"):
        exporting.check("onnx", {"up_proj": replace(weight, scale=weight.scale[:2])})


def test_a_missing_extra_is_named(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("hf_quant_plugin.exports.onnx.find_spec", lambda name: name != "onnxruntime")
    with pytest.raises(ImportError, match=r"needs onnxruntime\. .*\[onnx\]"):
        to_onnx(quantize(tiny(), method="rtn"), tmp_path / "onnx")
