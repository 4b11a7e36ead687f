import json
import os
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file
from support.commands import as_json, refusal, run
from support.foreign import PEERS
from support.models import load, logits, quantize, relative_error, run_python
from transformers import AutoTokenizer

from hf_quant_plugin import QuantConfig, evaluate, report
from hf_quant_plugin.cli import timing

TEXT = "A line of text, and then\nanother, which is longer than the first.\n" * 4


def packed(layers):
    return {each["name"]: (tuple(each["shape"]), each["bits"], each["group_size"]) for each in layers if each["bits"]}


def loaded(folder):
    return packed(map(vars, report(load(folder, quantization_config=QuantConfig())).layers))


def test_help_and_inspect_import_neither_torch_nor_transformers(quantized):
    for arguments in (("--help",), ("quantize", "--help"), ("inspect", quantized)):
        imports = run_python("-X", "importtime", "-m", "_hf_quant", *arguments)
        modules = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
        assert "click" in modules and not modules & {"torch", "transformers", "huggingface_hub"}


@pytest.mark.slow
def test_the_launcher_registers_all_that_importing_the_package_does(quantized):
    run_python("-m", "_hf_quant", "export", quantized, "out", "--format", "gptq")  # it loads both formats
    assert loaded(Path("out")) == loaded(quantized)


def test_optimum_passes_every_argument_on(quantized, monkeypatch, capsys):
    optimum_cli = pytest.importorskip("optimum.commands.optimum_cli")
    for arguments, expected in ((["--help"], "Commands:"), (["inspect", str(quantized), "--json"], '"native"')):
        monkeypatch.setattr("sys.argv", ["optimum-cli", "hf-quant", *arguments])
        with pytest.raises(SystemExit, match="0"):
            optimum_cli.main()
        assert expected in capsys.readouterr().out


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral"])
def test_inspect_agrees_with_the_loaded_model(tiny, kind):
    quantize(tiny(kind), bits=3, overrides={"1": {"bits": 5, "group_size": -1}}).save_pretrained(
        "out", max_shard_size="60KB"
    )
    found = as_json("inspect", "out")
    assert sorted(packed(found["layers"]).values()) == sorted(loaded(Path("out")).values())
    assert found["bytes"] == sum(path.stat().st_size for path in Path("out").glob("*.safetensors"))


def test_inspect_reads_what_other_libraries_wrote():
    for folder in PEERS.values():
        found, expected = packed(as_json("inspect", folder)["layers"]), loaded(folder)
        if "axis0" in folder.name:  # its groups run across outputs
            expected = {name: (shape, bits, 64) for name, (shape, bits, _) in expected.items()}
        assert found == expected, folder.name


def test_inspect_names_what_is_wrong(quantized):
    assert "hf download someone/absent" in refusal("inspect", "someone/absent")
    assert "no config.json" in refusal("inspect", ".")
    copy = Path(shutil.copytree(quantized, "copy"))
    os.truncate(copy / "model.safetensors", 20_000)
    assert "model.safetensors is missing or damaged" in refusal("inspect", copy)
    (copy / "config.json").write_text("[")
    assert "config.json is not a JSON object" in refusal("inspect", copy)


@pytest.mark.parametrize("format", ["compressed-tensors", "gptq", "awq", "hqq"])
def test_a_format_gets_a_method_that_it_holds_and_converts_back(model, format):
    (made,) = as_json("quantize", model, "out", "--format", format, "--eval-windows", 1, "--base-model", "maker/tiny")
    found = as_json("inspect", "out")
    assert found["format"] == format and packed(found["layers"]) == loaded(Path("out"))
    (back,) = as_json("export", "out", "back", "--format", "native")
    expected = quantize(model, method=json.loads(Path("out/hf_quant.json").read_text())["settings"]["method"])
    assert relative_error(logits(load(Path("back"))), logits(expected)) < 0.01
    assert back["evaluation"] == made["evaluation"] and ModelCard.load("back/README.md").data.base_model == "maker/tiny"


@pytest.mark.slow
def test_an_onnx_export_is_inspected_too(model):
    pytest.importorskip("onnxruntime")
    run("quantize", model, "out", "--format", "onnx", "--embedding-bits", 8, "--eval-windows", 1)
    expected = packed(map(vars, report(quantize(model, embedding_bits=8)).layers))
    assert packed(as_json("inspect", "out")["layers"]) == expected
    assert "ONNX Runtime" in refusal("chat", "out")


def test_export_refuses_what_it_cannot_do(model, quantized):
    assert "hf-quant quantize --format gptq" in refusal("export", model, "out", "--format", "gptq")
    copy = shutil.copytree(quantized, "copy")
    assert "that is to be read" in refusal("export", copy, copy, "--format", "gptq", "--overwrite")
    assert os.listdir() == ["copy"]


def test_eval_gives_the_figures_of_the_python_api(model, quantized):
    Path("text.csv").write_text("id;Text\r\n" + "".join(f"{i};{line}\r\n" for i, line in enumerate(TEXT.splitlines())))
    flags = ("--reference", model, "--text", "text.csv", "--windows", 2, "--window-length", 50)
    found, itself = as_json("eval", quantized, model, *flags)
    expected = evaluate(load(quantized), load(model), "\n\n".join(TEXT.splitlines()), windows=2, window_length=50)
    assert {name: found[name] for name in vars(expected)} == pytest.approx(vars(expected), rel=1e-3)
    assert itself["kl"] == 0 and f"{found['kl']:.4f}" in run("eval", quantized, *flags).stdout
    assert "Pass --reference" in refusal("eval", model)


def test_the_plots_are_drawn_and_overwrite_nothing(model, quantized):
    pytest.importorskip("matplotlib")
    quantize(model, bits=2, skip="layers.0").save_pretrained("a $_$ name")
    flags = ("--reference", model, "--windows", 1, "--plot", "eval.svg")
    (found,) = as_json("eval", "a $_$ name", *flags)
    assert found["error_by_block"][0] < 1e-5 < 0.01 < found["error_by_block"][1]
    assert ElementTree.parse("eval.svg").getroot().tag.endswith("svg")
    assert "--overwrite" in refusal("eval", quantized, *flags)
    run("inspect", "a $_$ name", "--plot", "bits.PNG")
    assert Path("bits.PNG").read_bytes().startswith(b"\x89PNG")
    assert "nothing to plot" in refusal("inspect", model, "--plot", "dense.png")
    assert "must end in" in refusal("inspect", quantized, "--plot", "bits.doc")


def test_bench_counts_the_tokens_that_it_times(model, quantized, tiny, monkeypatch):
    ticks = iter(range(10_000))
    monkeypatch.setattr(timing, "time", type("Clock", (), {"perf_counter": lambda: next(ticks) / 10}))
    found = as_json("bench", model, quantized, "--prompt-tokens", 20, "--new-tokens", 3, "--repeats", 1)
    assert [(each["prefill"], each["decode"]) for each in found] == [pytest.approx((200, 10))] * 2
    assert found[0]["bytes"] == sum(tensor.nbytes for tensor in load_file(model / "model.safetensors").values())
    assert "context of 64" in refusal("bench", tiny("gpt2"))
    assert "causal language model" in refusal("bench", quantized, tiny("t5"))


def test_chat_answers_as_generate_does_with_the_whole_history(quantized):
    speaker, tokenizer = load(quantized), AutoTokenizer.from_pretrained(quantized)
    turns = [{"role": "system", "content": "Be brief"}]
    for line in ("Hello", "And then"):
        turns.append({"role": "user", "content": line})
        ids = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=True)["input_ids"]
        answer = speaker.generate(torch.tensor([ids]), max_new_tokens=8, do_sample=False)[0, len(ids) :]
        turns.append({"role": "assistant", "content": tokenizer.decode(answer, skip_special_tokens=True)})
    flags = ("--system", "Be brief", "--max-new-tokens", 8, "--temperature", 0)
    printed = run("chat", quantized, *flags, input="Hello\n\nAnd then\n").stdout_bytes.decode()
    assert printed == f"{turns[2]['content']}\n{turns[4]['content']}\n"


def test_chat_stays_within_the_context(model, tiny):
    short = shutil.copytree(tiny("gpt2"), shutil.copytree(model, "short"), dirs_exist_ok=True)
    said = run("chat", short, "--max-new-tokens", 20, input=f"{'a' * 20}\n{'b' * 20}\n{'c' * 80}\nd\n").stderr
    assert "oldest turn is dropped" in said and "context is 64" in said
