"""Every command takes a GGUF file as its model."""

from pathlib import Path

import pytest
import torch
from support.commands import CARD, as_json, contents, refusal, run
from support.gguf_files import EVERY_TYPE, SAVED, Type, edited, gguf, open_packed, outputs, to_floats
from support.models import load, relative_error
from transformers import AutoTokenizer

from hf_quant_plugin import QuantConfig
from hf_quant_plugin.reports.record import read_record

MISTRAL = SAVED / "mistral.gguf"
TEXT, ARRAY = gguf.GGUFValueType.STRING, gguf.GGUFValueType.ARRAY


def add_tokenizer(metadata):
    """The saved files have no merges. This gives a token to each printable character, and to two pairs."""
    count = len(metadata["tokenizer.ggml.tokens"][0])
    tokens = ["<pad>", "<s>", "</s>", "ab", "Ġ", "Ċ", "cd", *map(chr, range(33, 127))]
    tokens += [f"<{number}>" for number in range(len(tokens), count)]
    metadata["tokenizer.ggml.tokens"] = tokens[:count], [ARRAY, TEXT]
    metadata["tokenizer.ggml.merges"] = ["a b", "c d"], [ARRAY, TEXT]
    metadata["tokenizer.ggml.token_type"] = [3] * 3 + [1] * (count - 3), [ARRAY, gguf.GGUFValueType.INT32]
    metadata["tokenizer.chat_template"] = "{% for turn in messages %}{{ turn.content }};{% endfor %}", [TEXT]


@pytest.fixture
def packed():
    return edited(MISTRAL, Path("tiny-q8.gguf"), metadata=add_tokenizer)


@pytest.fixture
def floats(packed):
    return edited(packed, Path("tiny-f32.gguf"), to_floats)


def test_inspect_lists_each_matrix_as_the_gguf_package_reads_it():
    found = as_json("inspect", EVERY_TYPE)
    assert (found["architecture"], found["format"], found["bytes"]) == ("llama", "gguf", EVERY_TYPE.stat().st_size)
    expected = {
        tensor.name.removesuffix(".weight"): (tensor.tensor_type.name, int(tensor.n_bytes))
        for tensor in gguf.GGUFReader(EVERY_TYPE).tensors
        if tensor.tensor_type != Type.F32
    }
    assert {layer["name"]: (layer["codebook"], layer["bytes"]) for layer in found["layers"]} == expected
    assert "Q4_K 4" in run("inspect", EVERY_TYPE).stdout


def test_export_keeps_the_weights_and_the_files_own_tokenizer(packed):
    Path("LICENSE").write_text("Another model's terms.")
    run("export", packed, "out", "--format", "native")
    saved = load(Path("out"), quantization_config=QuantConfig(int8_activations=False))
    assert torch.equal(outputs(saved), outputs(open_packed(packed)))
    tokenizer = AutoTokenizer.from_pretrained("out")
    assert tokenizer("ab ab", add_special_tokens=False).input_ids == [3, 4, 3] and tokenizer.chat_template
    assert "LICENSE" not in contents(Path("out"))
    assert as_json("export", packed, "out", "--format", "native")[0]["status"] == "skipped"

    edited(packed, packed, lambda tensors: tensors["output_norm.weight"][1].fill(2))
    assert "made from another tiny-q8.gguf" in refusal("export", packed, "out", "--format", "native")


def test_a_file_with_no_tokenizer_is_exported_with_a_warning():
    path = edited(MISTRAL, Path("bare.gguf"), metadata=lambda metadata: metadata.pop("tokenizer.ggml.tokens"))
    assert "will have no tokenizer" in run("export", path, "out", "--format", "native").stderr
    assert "cannot build the tokenizer" in refusal("chat", path)


def test_a_file_of_floats_is_quantized_and_a_packed_one_is_not(packed, floats):
    [result] = as_json("quantize", floats, "out", "--bits", 8, "--eval-windows", 1)
    assert 0 < result["evaluation"]["kl"] < 0.01
    assert relative_error(outputs(load(Path("out"))), outputs(open_packed(packed))) < 0.05
    assert "already quantized (gguf)" in refusal("quantize", packed, "again")


def test_eval_bench_and_chat_run_it(packed, floats):
    [measured] = as_json("eval", packed, "--reference", floats, "--windows", 1, "--no-int8-activations")
    assert measured["kl"] < 1e-6 and measured["bits_per_weight"] == pytest.approx(8.5, abs=0.1)
    assert len(as_json("bench", packed, "--prompt-tokens", 8, "--new-tokens", 2, "--repeats", 1)) == 1
    options = ("--max-new-tokens", 4, "--temperature", 0, "--no-int8-activations")
    answers = [run("chat", path, *options, input="ab\n").stdout for path in (packed, floats)]
    assert answers[0].strip() and answers[0] == answers[1]


def test_one_split_model_is_fetched_from_a_repository_with_several(hub, packed):
    Path("q8").mkdir()
    edited(packed, Path("q8/tiny.gguf"), split_max_tensors=8)
    parts = {path.as_posix(): path.read_bytes() for path in sorted(Path("q8").iterdir())}
    hub.repos["maker/tiny"] = {**parts, "other.gguf": b"", "README.md": CARD.encode(), "LICENSE": b"The terms."}
    name = f"maker/tiny/{min(parts)}"
    assert f"hf download maker/tiny {min(parts)}" in refusal("inspect", name)
    run("export", name, "out", "--format", "native", "--base-model", "maker/dense")
    assert Path("out/LICENSE").read_text() == "The terms." and "license: mit" in Path("out/README.md").read_text()
    assert read_record(Path("out")).request["model"] == name
    assert as_json("inspect", name)["bytes"] == sum(map(len, parts.values()))
    assert "has no file Q8.gguf" in refusal("chat", "maker/tiny/Q8.gguf")


def test_a_wrong_name_says_how_to_name_a_file(packed):
    assert "owner/repository/file.gguf" in refusal("chat", "missing.gguf")
    assert "name the file, as in tiny-q8.gguf" in refusal("inspect", ".")
