import errno
import inspect
import json
import os
import re
import shutil
import signal
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file
from support.calibrating import same_tensors
from support.commands import as_json, contents, publishable, refusal, run
from support.models import edited_copy, load, logits, quantize, read_config
from support.remote_model import modeling_decay
from transformers import AutoConfig, AutoModelForImageClassification, PreTrainedModel

from hf_quant_plugin import QuantConfig, evaluate
from hf_quant_plugin.calibration.drivers import gptq
from hf_quant_plugin.cli import app, job
from hf_quant_plugin.cli.staging import Stage
from hf_quant_plugin.reports import card
from hf_quant_plugin.reports.record import read_record

QUICK = ("--method", "rtn", "--eval-windows", 0)
FEW_SAMPLES = ("--calibration-samples", 4, "--calibration-length", 32, "--eval-windows", 0)
TEXT = "A line of text, and then\nanother, which is longer than the first.\n" * 9


def test_every_option_has_a_flag_with_its_default():
    options = inspect.signature(QuantConfig.__init__).parameters
    flags = {flag.name: flag for flag in app.quantize.params}
    assert {"--format", "--template"} <= {
        flag.opts[0] for flag in flags.values()
    }  # these are export_format and export_template
    for name in options.keys() - {"self", "header", "export_format", "export_template"}:
        assert flags[name].opts == [f"--{name.replace('_', '-')}"]
        if type(default := options[name].default) is int:
            assert f"Default: {default}." in flags[name].help


def test_the_result_is_what_the_python_api_gives(model):
    overrides = {"down_proj": {"bits": 8}}
    flags = ("--bits", 3, "--group-size", 32, "--symmetric", "--skip", "layers.0.mlp", "--embedding-bits", 6)
    Path("text.txt").write_text(TEXT)
    (found,) = as_json(
        "quantize", model, "out", *flags, "--overrides", json.dumps(overrides), "--eval-text", "text.txt"
    )
    expected = quantize(
        model, bits=3, group_size=32, symmetric=True, skip="layers.0.mlp", embedding_bits=6, overrides=overrides
    )
    assert same_tensors(load(Path("out")), expected)
    assert found["evaluation"]["kl"] == pytest.approx(evaluate(expected, load(model), TEXT).kl, rel=1e-3)
    assert found["bytes"] == Path("out/model.safetensors").stat().st_size
    assert found["original_bytes"] == sum(t.nbytes for t in load_file(model / "model.safetensors").values())
    assert sorted(os.listdir()) == ["out", "text.txt"]


def test_the_tokenizer_and_licence_are_copied_and_nothing_private_is(model):
    source = Path(shutil.copytree(model, "source"))
    for name in ("secrets.json", "train.py", "optimizer.pt"):
        (source / name).write_text("{}")
    run("quantize", source.resolve(), "out", *QUICK)
    before, after = contents(model), contents(Path("out"))
    assert after.keys() == before.keys() | {"hf_quant.json"}
    assert all(after[name] == before[name] for name in ("tokenizer.json", "tokenizer_config.json", "LICENSE"))
    assert not any(os.getcwd().encode() in data for data in after.values())


def test_the_card_has_the_facts_and_its_code_loads_the_model(model, quantized, monkeypatch):
    page, made = ModelCard.load(quantized / "README.md"), json.loads((quantized / "hf_quant.json").read_text())
    facts = {"base_model": "someone/tiny", "base_model_relation": "quantized", "license": "mit", "language": ["en"]}
    assert facts.items() <= page.data.to_dict().items()
    found = made["evaluation"]
    assert found["kl"] > 0 and f"| {found['kl']:.4f} |" in page.text and "| method | rtn |" in page.text
    assert f"| {found['reference_perplexity']:.2f} | {found['perplexity']:.2f} |" in page.text
    assert f"| {made['original_bytes'] / 1e6:.1f} MB | {made['bytes'] / 1e6:.1f} MB |" in page.text
    monkeypatch.chdir(quantized.parent)
    exec(code := re.search("```python\n(.*?)```", page.text, re.DOTALL)[1], names := {})
    assert "import hf_quant_plugin" in code and same_tensors(names["model"], quantize(model, method="rtn"))


def test_names_stay_text_on_the_card(quantized, tmp_path):
    name = "<img src=x> *a* _b_ `c` [d](e) | &amp; \\\n# f ```"
    made = replace(read_record(quantized), base_model=None, request={"model": name}, settings={"calibration": name})
    card.write(tmp_path, made, tmp_path / "none", name)
    tokens = (
        pytest.importorskip("markdown_it")
        .MarkdownIt()
        .enable("table")
        .parse(ModelCard.load(tmp_path / "README.md").text)
    )
    shown = [token.children for token in tokens if "img" in token.content and token.type == "inline"]
    assert [[part.type for part in parts] for parts in shown] == [["text"]] * 3
    assert all(" ".join(name.split()) in parts[0].content for parts in shown)
    assert [repr(name) in token.content for token in tokens if token.type == "fence"] == [True]


def test_a_dry_run_writes_nothing_and_knows_the_size(model, tiny):
    for source, flags in ((model, ("--embedding-bits", 6)), (tiny("gpt2"), ()), (tiny("mixtral"), ("--bits", 3))):
        (planned,) = as_json("quantize", source, "out", *flags, "--dry-run")
        assert planned["status"] == "planned" and "seconds" in planned and not os.listdir()
        run("quantize", source, "out", *flags, "--eval-windows", 0)
        stored = sum(tensor.nbytes for tensor in load_file("out/model.safetensors").values())
        assert planned["bytes"] == pytest.approx(stored, rel=0.06)
        shutil.rmtree("out")


@pytest.mark.parametrize("flags", [(), ("--embedding-bits", 8), ("--dtype", "float16")])
def test_sizes_count_a_head_that_the_file_holds_and_the_config_class_ties(tiny, flags):
    def add_head(tensors):
        tensors["lm_head.weight"] = torch.randn_like(tensors["shared.weight"])

    # As in flan-t5.
    source = edited_copy(tiny("t5"), Path("t5"), add_head, lambda settings: settings.update(tie_word_embeddings=False))
    command = ("quantize", source, "out", *QUICK, *flags)
    (planned,), (made,) = as_json(*command, "--dry-run"), as_json(*command)
    original, stored = (sum(t.nbytes for t in load_file(f"{at}/model.safetensors").values()) for at in (source, "out"))
    assert planned["original_bytes"] == made["original_bytes"] == original
    assert planned["bytes"] == pytest.approx(stored, rel=0.02)


def test_a_batch_survives_a_failure_and_skips_what_is_finished(model):
    broken = edited_copy(model, Path("broken"), lambda tensors: tensors["lm_head.weight"].fill_(torch.nan))
    command = ("quantize", broken, "./absent", model, "all", "--bits", "3,4", *QUICK)
    assert [each["status"] for each in as_json(*command, status=1)] == ["failed"] * 4 + ["done"] * 2
    assert sorted(os.listdir("all")) == ["tiny-3bit", "tiny-4bit"]
    assert [read_config(Path(f"all/tiny-{n}bit"))["quantization_config"]["bits"] for n in (3, 4)] == [3, 4]
    written = Path("all/tiny-3bit/model.safetensors").stat().st_mtime_ns
    again = as_json("quantize", model, "all", "--bits", 3, "--bits", 8, *QUICK)
    assert [each["status"] for each in again] == ["skipped", "done"]
    assert Path("all/tiny-3bit/model.safetensors").stat().st_mtime_ns == written


def test_nothing_is_overwritten_without_the_flag_and_only_a_result_with_it(model):
    run("quantize", model, "out", *QUICK)
    before = contents(Path("out"))
    assert "another bits. Pass --overwrite" in refusal("quantize", model, "out", "--bits", 2, *QUICK)
    assert contents(Path("out")) == before
    run("quantize", model, "out", "--bits", 2, *QUICK, "--overwrite")
    assert read_config(Path("out"))["quantization_config"]["bits"] == 2
    os.remove("out/model.safetensors")
    assert "has lost files" in refusal("quantize", model, "out", "--bits", 2, *QUICK)
    mine = shutil.copytree(model, "mine")
    assert "did not write it" in refusal("quantize", model, mine, "--overwrite")
    assert contents(Path(mine)) == contents(model)


def _full_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize(
    ("fault", "status"),
    [
        (_full_disk, 1),
        (lambda: signal.default_int_handler(signal.SIGINT, None), 130),
        (lambda: signal.raise_signal(signal.SIGTERM), 130),
    ],
)
def test_a_fault_while_writing_leaves_the_earlier_result(model, quantized, monkeypatch, fault, status):
    shutil.copytree(quantized, "out")
    monkeypatch.setattr(card, "write", lambda *_: fault())
    refusal("quantize", model, "out", *QUICK, "--overwrite", status=status)
    assert os.listdir() == ["out"] and contents(Path("out")) == contents(quantized)


def test_what_a_killed_run_left_is_cleared_and_a_running_one_is_respected(model, quantized):
    shutil.copytree(quantized, ".out.partial/new")
    Path(".out.partial/new/stale.safetensors").touch()
    run("quantize", model, "out", *QUICK)
    assert os.listdir() == ["out"] and "stale.safetensors" not in os.listdir("out")
    stage = Stage(Path("other").resolve())
    with stage.locked(), stage.building() as folder:
        shutil.copytree(quantized, folder)
        assert "Another hf-quant" in refusal("quantize", model, "other", *QUICK)
    assert contents(Path("other")) == contents(quantized)


def test_an_interrupted_calibration_resumes(model, monkeypatch):
    Path("text.txt").write_text(TEXT)
    command, blocks, stock = (
        ("quantize", model, "out", "--calibration", "text.txt", *FEW_SAMPLES),
        [],
        gptq.gptq_block,
    )

    def counted(*args, **kwargs):
        blocks.append(None)
        if len(blocks) == 2:
            raise KeyboardInterrupt
        return stock(*args, **kwargs)

    monkeypatch.setattr(gptq, "gptq_block", counted)
    run(*command, status=130)
    assert not Path("out").exists()
    run(*command)
    assert len(blocks) == 3 and sorted(os.listdir()) == ["out", "text.txt"]
    expected = quantize(model, calibration="text.txt", calibration_samples=4, calibration_length=32)
    assert same_tensors(load(Path("out")), expected)
    Path("text.txt").write_text(TEXT[::-1])
    assert "another calibration" in refusal(*command)


def test_a_data_set_calibrates(model, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", Path("cache").resolve())
    Path("set").mkdir()
    texts = {"train": TEXT.splitlines(), "test": [TEXT.upper()]}
    for split, lines in texts.items():
        Path(f"set/{split}.jsonl").write_text("\n".join(json.dumps({"text": line}) for line in lines))
    flags = ("--calibration", "set", *FEW_SAMPLES, "--eval-text", "set", "--eval-windows", 1)
    (found,) = as_json("quantize", model, "out", *flags)
    expected = quantize(model, calibration=texts["train"], calibration_samples=4, calibration_length=32)
    assert same_tensors(load(Path("out")), expected)
    assert found["evaluation"]["kl"] == pytest.approx(evaluate(expected, load(model), TEXT.upper()).kl, rel=1e-3)
    assert "no split 'other'" in refusal("quantize", model, "more", "--calibration", "set::other")


def test_scale_only_gives_a_dense_model_and_keeps_the_search(model):
    flags = ("--calibration", "self", *FEW_SAMPLES, "--scale-only", "--work-dir", "work")
    run("quantize", model, "out", *flags, "--base-model", "someone/tiny")
    assert "quantization_config" not in read_config(Path("out")) and "relation" not in Path("out/README.md").read_text()
    torch.testing.assert_close(logits(load(Path("out"))), logits(load(model)), atol=1e-4, rtol=0)
    assert as_json("quantize", model, "awq", "--awq-results", "work/awq_results.safetensors")[0]["status"] == "done"


def test_a_result_that_does_not_load_back_is_not_kept(model, monkeypatch):
    stock = PreTrainedModel.save_pretrained

    def damaging(self, folder):
        stock(self, "whole")
        edited_copy(Path("whole"), folder, lambda tensors: tensors["model.norm.weight"][0].add_(0.01))

    monkeypatch.setattr(PreTrainedModel, "save_pretrained", damaging)
    assert "does not load back" in run("quantize", model, "out", *QUICK, status=1).stderr
    assert os.listdir() == ["whole"]


class _RunsCode:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_a_bin_checkpoint_loads_but_its_code_never_runs(model):
    old = Path(shutil.copytree(model, "old", ignore=shutil.ignore_patterns("*.safetensors")))
    torch.save(tensors := load_file(model / "model.safetensors"), old / "pytorch_model.bin")
    run("quantize", old, "out", *QUICK)
    assert same_tensors(load(Path("out")), quantize(model, method="rtn"))
    assert "not listed" in run("inspect", old).stdout
    torch.save({**tensors, "extra": _RunsCode()}, old / "pytorch_model.bin")
    assert "more than tensors" in refusal("quantize", old, "other", *QUICK) and not Path("ran").exists()


def test_remote_code_needs_the_flag_and_is_copied(model):
    source = Path(shutil.copytree(Path(modeling_decay.__file__).parent, "source"))
    dense = modeling_decay.DecayForCausalLM(modeling_decay.DecayConfig())
    torch.save(dense.state_dict(), source / "pytorch_model.bin")
    classes = {
        "AutoConfig": "configuration_decay.DecayConfig",
        "AutoModelForCausalLM": "modeling_decay.DecayForCausalLM",
    }
    (source / "config.json").write_text(json.dumps({"model_type": "decay", "auto_map": classes}))
    assert "--trust-remote-code" in refusal("quantize", source, "out")
    (found,) = as_json("quantize", source, "out", "--trust-remote-code", "--tokenizer", model, "--eval-windows", 1)
    assert 0 < found["evaluation"]["kl"] < 0.1 and "trust_remote_code=True" in Path("out/README.md").read_text()
    assert contents(Path("out"))["modeling_decay.py"] == contents(source)["modeling_decay.py"]
    assert run("chat", "out", "--trust-remote-code", "--max-new-tokens", 3, input="a\nb\n").stdout.strip("\n")


def test_other_kinds_of_model_keep_their_head_and_processor(tiny):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    AutoModelForImageClassification.from_config(AutoConfig.for_model("vit", **sizes)).save_pretrained("vit")
    Path("vit/preprocessor_config.json").write_text('{"size": 224}')
    found = as_json("quantize", "vit", publishable(tiny("t5"), Path("t5")), "out")
    assert [(each["status"], each["evaluation"]) for each in found] == [("done", None)] * 2
    assert "classifier.weight" in load_file("out/vit-4bit/model.safetensors")
    assert Path("out/vit-4bit/preprocessor_config.json").read_text() == '{"size": 224}'


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--method", "gtpq"), "Did you mean 'gptq'"),
        (("--method", "gptq"), "needs calibration"),
        (("--group-size", 0), "group_size is 0"),
        (("--bits", 4, "--target-bits", 4), "chooses the bits itself"),
        (("--skip", "down"), "matches no module"),
        (("--overrides", '{"q_proj": {"bit": 3}}'), "Did you mean 'bits'"),
        (("--calibration", "data/absent.txt"), "There is no file data/absent.txt"),
        (("--eval-text", "absent.txt"), "There is no file absent.txt"),
        (("--tokenizer", "./absent"), "There is no folder ./absent"),
        (("--format", "awq", "--bits", 3), "bits"),
        (("--format", "gptq", "--method", "sinq"), "method"),
        (("--format", "gptq", "--method", "hqq"), "fractional zero points"),
        (("--format", "gptq", "--target-bits", 4), "with target_bits, a layer has 5 bits"),
        (("--target-bits", 2.5, "--embedding-bits", 8), "embedding_bits"),
        (("--calibration", "self", "--method", "tuned", "--calibration-samples", 1), "needs at least"),
        (("--calibration", "self", "--work-dir", "out/work"), "--work-dir is inside"),
        (("--private",), "goes with --push-to-hub"),
        (("--base-model", "../x"), "a name on the Hub"),
    ],
)
def test_a_mistake_is_refused_before_any_weight_loads(model, monkeypatch, flags, message):
    monkeypatch.setattr(job.Source, "load", lambda *_: pytest.fail("it loaded the model"))
    assert message in refusal("quantize", model, "out", *flags) and not os.listdir()
    assert message in refusal("quantize", model, "out", *flags, "--dry-run")


def test_a_dry_run_refuses_data_that_the_run_would(model, tiny):
    Path("ids.jsonl").write_text('{"input_ids": [1, 2, 99999]}')
    assert "99" in refusal("quantize", model, "out", "--calibration", "ids.jsonl", "--dry-run")
    assert "Only a causal" in refusal("quantize", tiny("t5"), "out", "--calibration", "self", "--dry-run")


@pytest.mark.parametrize(("python", "message"), [((3, 10), "needs Python 3.11 or newer"), ((3, 11), "[onnx]")])
def test_an_onnx_export_says_at_once_what_it_lacks(model, quantized, monkeypatch, python, message):
    monkeypatch.setattr("hf_quant_plugin.exports.onnx.find_spec", lambda _: None)
    monkeypatch.setattr("hf_quant_plugin.exports.onnx.sys", SimpleNamespace(version_info=python))
    monkeypatch.setattr(job.Source, "load", lambda *_: pytest.fail("it loaded the model"))
    assert message in refusal("quantize", model, "out", "--format", "onnx")
    assert message in refusal("export", quantized, "out", "--format", "onnx")


def test_the_wrong_kind_of_argument_is_named(model, quantized):
    assert "1<=x<=8" in refusal("quantize", model, "out", "--bits", "4,9", status=2)
    assert "not JSON" in refusal("quantize", model, "out", "--overrides", "{bits}", status=2)
    assert "run hf-quant export" in refusal("quantize", quantized, "out")
    assert "no config.json" in refusal("quantize", model.parent, "out")
    assert "Name the folder" in refusal("quantize", model / "config.json", "out")
    assert "current folder" in refusal("quantize", model, ".")
    assert "both be written" in refusal("quantize", model, "./other/Tiny", "out")


def test_disk_space_is_counted_over_the_whole_batch(model, monkeypatch):
    size = as_json("quantize", model, "out", "--dry-run", *QUICK)[0]["bytes"]
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1.5 * size))
    found = as_json("quantize", model, "out", "--bits", "4,3", "--dry-run", *QUICK, status=1)
    assert found[0]["status"] == "planned" and "is free" in found[1]["error"]
