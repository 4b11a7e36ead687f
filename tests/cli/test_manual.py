"""Runs the manual's code, on a tiny model in place of each real one."""

import re
import shlex
import shutil
from contextlib import ExitStack
from pathlib import Path

import click
import pytest
import torch
from support.commands import run
from support.media import save_bert, save_images, save_vit
from support.models import load
from support.server import running_server
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_quant_plugin
from hf_quant_plugin.cli import enabling
from hf_quant_plugin.cli.app import app

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path.read_text("utf-8") for path in sorted(ROOT.glob("docs/*.md"))}
BLOCK = re.compile(r"^(<!-- not run: [^\n]+ -->\n)?```(python|sh)\n(.*?)^```", re.MULTILINE | re.DOTALL)
REAL_MODEL = re.compile(r"(?:HuggingFaceTB|sentence-transformers|google)/((?:SmolLM2|all-MiniLM|vit)-[\w.-]+)")
NEEDS = {
    "--plot": "matplotlib",
    "onnx": "onnxruntime",
    "peft": "peft",
    "trl ": "trl",
    "Sentence": "sentence_transformers",
}
TEXTS = [f"Line {i} of a short text, which has {i * i} words in it." for i in range(8)]


def commands(code):
    return [shlex.split(line, comments=True)[1:] for line in code.splitlines() if line.startswith("hf-quant ")]


def steps(page):
    for not_run, language, code in BLOCK.findall(PAGES[page]):
        if not not_run:
            code = REAL_MODEL.sub(r"./\1", code)
            yield from [code] if language == "python" else commands(code)


def save_stand_in(name, model, tmp_path):
    if name.startswith("vit"):
        save_vit(Path(name))
        for folder in ("photos", "other-photos"):
            save_images(Path(folder))
    elif name.startswith("all-MiniLM"):
        shutil.copytree(save_bert(tmp_path / "encoder"), name)
        AutoTokenizer.from_pretrained(name, pad_token="\0").save_pretrained(name)
    else:
        shutil.copytree(model, name)


@pytest.mark.parametrize(
    "page",
    [pytest.param(page, marks=[pytest.mark.slow] * (page == "serving.md")) for page in PAGES if any(steps(page))],
)
def test_the_code_on_a_page_runs(page, model, quantized, tmp_path, monkeypatch, request):
    monkeypatch.setattr(enabling, "find_site_packages", lambda: tmp_path)
    for name in set(REAL_MODEL.findall(PAGES[page])):
        save_stand_in(name, model, tmp_path)
    for file in ("my_texts.txt", "held_out.txt"):
        Path(file).write_text("\n".join(TEXTS))
    names = {name: getattr(hf_quant_plugin, name) for name in hf_quant_plugin.__all__}
    names |= {each.__name__: each for each in (torch, AutoModelForCausalLM, AutoTokenizer)}
    names |= {"name": str(model), "path": shutil.copytree(quantized, "saved"), "texts": TEXTS}
    names |= {"model": load(quantized), "tokenizer": AutoTokenizer.from_pretrained(model)}
    port = None
    for step in steps(page):
        for extra, module in NEEDS.items():
            if extra in str(step):
                pytest.importorskip(module)
        if isinstance(step, str):
            exec(compile(step.replace(":8000/", f":{port}/"), page, "exec"), names)
        elif step[0] == "serve":
            request.addfinalizer((stack := ExitStack()).close)
            port = stack.enter_context(running_server(*step[1:]))
        else:
            run(*step)


def test_code_that_is_not_run_at_least_parses():
    for page, text in PAGES.items():
        for _, language, code in BLOCK.findall(text):
            if language == "python":
                compile(code, page, "exec")
            for name, *arguments in commands(code):
                app.commands[name].make_context(name, arguments)


def test_every_flag_and_option_is_in_the_manual():
    options = {
        f"--{name.replace('_', '-')}" for name in re.findall(r"`(\w+)`", PAGES["usage.md"] + PAGES["calibration.md"])
    }
    flags = {flag.opts[0] for each in app.commands.values() for flag in each.params if isinstance(flag, click.Option)}
    assert not flags - options - set(re.findall(r"--[a-z-]+", PAGES["command.md"]))
