"""Exports run in the real programs: llama-cpp-python, llama.cpp's quantizer, and an Ollama server on loopback."""

import json
import os
import shutil
import socket
import subprocess
import time
from urllib.request import ProxyHandler, Request, build_opener

import pytest
from support.models import load, quantize
from support.runnable import (
    IN_TABLE,
    TOKENS,
    byte_level_tokenizer,
    export_gguf,
    needs_llama_cpp,
    sentencepiece_tokenizer,
)

from hf_quant_plugin import QuantConfig
from hf_quant_plugin.exports.gguf import assembly, by_name, verify
from hf_quant_plugin.exports.gguf.contents import size_of
from hf_quant_plugin.exports.gguf.file import write_file
from hf_quant_plugin.exports.gguf.vocabulary import _SPLITTINGS
from hf_quant_plugin.exports.other_runtime import measure_difference, run_script
from hf_quant_plugin.exports.sources import Sources
from hf_quant_plugin.formats.gguf.header import read_header
from hf_quant_plugin.integration.export_format import resolve_options
from hf_quant_plugin.integration.plan import make_plan
from hf_quant_plugin.methods.ggml_types import MIXES

pytest.importorskip("gguf")
pytestmark = pytest.mark.runtime


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"needs {program}")


def difference_in_llama_cpp(model, path):
    tokens = TOKENS[0].tolist()
    run = run_script(verify.SCRIPT, path, {"tokens": tokens, "texts": []})
    assert run.arrays, run.log
    return measure_difference(model, tokens, run.arrays["logits"])


@needs_llama_cpp
@pytest.mark.parametrize("name", IN_TABLE)
def test_each_architecture_gives_our_token_ids_and_logits(runnable, tmp_path, name, caplog):
    usual = {"rope_local_base_freq": 10_000.0} if name == "gemma3" else {}  # older releases know no other
    model = quantize(runnable(name, **usual), export_format="gguf", int8_activations=False, fuse=False)
    assert difference_in_llama_cpp(model, export_gguf(model, tmp_path)) < 0.04  # it rounds activations
    assert "not checked" not in caplog.text


@needs_llama_cpp
def test_every_type_runs(runnable, tmp_path):
    types = ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_nl", "iq4_xs"]
    layers = [f"layers.{block}.*.{name}_proj" for block in (0, 1) for name in ("q", "k", "v", "o", "up", "down")]
    overrides = {layer: {"codebook": name} for layer, name in zip(layers, types, strict=True)}
    folder = runnable(hidden_size=256, intermediate_size=256)
    model = quantize(folder, export_format="gguf", overrides=overrides, int8_activations=False)
    assert difference_in_llama_cpp(model, export_gguf(model, tmp_path)) < 0.04


@needs_llama_cpp
@pytest.mark.parametrize("name", [name for name in _SPLITTINGS if name not in ("gpt-2", "smollm")])
def test_each_way_to_split_text_is_named_as_llama_cpp_knows_it(runnable, tmp_path, name):
    (pattern,), takes_whole_words = _SPLITTINGS[name]
    tokenizer = byte_level_tokenizer(pattern, ignore_merges=takes_whole_words)
    path = export_gguf(quantize(runnable("qwen3"), codebook="q8_0"), tmp_path, tokenizer=tokenizer)  # compares the ids
    assert read_header(path).metadata["tokenizer.ggml.pre"] == name


@needs_llama_cpp
def test_a_file_with_wrong_logits_or_token_ids_is_not_kept(runnable, tmp_path, monkeypatch):
    model = quantize(runnable(), codebook="q8_0")
    with monkeypatch.context() as patch:
        patch.setattr(assembly, "describe_rope", lambda *_: ({"rope.freq_base": 2.0}, {}))
        patch.setattr(by_name.Piece, "row_slabs", lambda piece: [piece.rows.sort().values])
        with pytest.raises(ValueError, match="logits differ from the model's by"):
            export_gguf(model, tmp_path / "out")
    describe = assembly.describe_tokenizer
    monkeypatch.setattr(
        assembly, "describe_tokenizer", lambda *all: describe(*all) | {"tokenizer.ggml.add_bos_token": False}
    )
    with pytest.raises(ValueError, match=r"llama\.cpp tokenizes"):
        export_gguf(model, tmp_path / "out", tokenizer=sentencepiece_tokenizer())
    assert not list(tmp_path.iterdir())


@needs("llama-quantize")
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("mistral", {"num_hidden_layers": 16, "num_attention_heads": 4, "intermediate_size": 96}),
        (
            "phi3",
            {"num_hidden_layers": 8, "num_attention_heads": 8, "num_key_value_heads": 8, "intermediate_size": 256},
        ),
        ("mixtral", {"num_hidden_layers": 1, "num_local_experts": 8, "intermediate_size": 256}),
    ],
)
def test_a_mix_has_the_size_that_llama_quantize_gives_it(runnable, tmp_path, name, changes):
    dense = load(runnable(name, hidden_size=256, **changes))
    write_file(assembly.assemble(dense, Sources(), {}), tmp_path / "dense.gguf", "F16")
    for mix in MIXES.keys() - {"q2_k_s"}:  # which it refuses without an importance matrix
        command = ["llama-quantize", tmp_path / "dense.gguf", tmp_path / "theirs.gguf", mix.replace("q2_k_m", "q2_k")]
        subprocess.run(command, check=True, capture_output=True)
        theirs = {name: tensor.bytes for name, tensor in read_header(tmp_path / "theirs.gguf").tensors.items()}
        blanks = make_plan(dense, resolve_options(QuantConfig(codebook=mix))).blanks
        ours = assembly.assemble(dense, Sources(), {group[0]: blank for group, blank in blanks.items()}).tensors
        assert {tensor.name: size_of(tensor) for tensor in ours} == theirs, mix


@pytest.fixture
def ollama(tmp_path):
    """Starts a server with a store of its own. Returns a function that runs the client, and one that posts JSON."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        host = f"127.0.0.1:{free.getsockname()[1]}"
    settings = {"OLLAMA_HOST": host, "OLLAMA_MODELS": str(tmp_path / "models"), "OLLAMA_NO_CLOUD": "1"}
    env = {**os.environ, **settings, "HOME": str(tmp_path), "NO_PROXY": "127.0.0.1"}

    def client(*arguments):
        return subprocess.run(["ollama", *arguments], env=env, capture_output=True, text=True)

    def post(path, body):
        request = Request(f"http://{host}{path}", json.dumps({**body, "stream": False}).encode())
        with build_opener(ProxyHandler({})).open(request) as answer:
            return json.load(answer)

    with subprocess.Popen(["ollama", "serve"], env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while client("list").returncode:
                assert server.poll() is None
                time.sleep(0.2)
            yield client, post
        finally:
            server.terminate()


@needs("ollama")
def test_ollama_builds_the_models_own_prompt_and_answers(runnable, tmp_path, ollama):
    client, post = ollama
    tokenizer = byte_level_tokenizer()
    tokenizer.chat_template = tokenizer.chat_template.replace("<|end|>", '"""{ {\\ é{{ "{{ .Prompt }}" }}<|end|>')
    export_gguf(quantize(runnable("mistral"), export_format="gguf"), tmp_path / "out", tokenizer=tokenizer)
    created = client("create", "tiny", "-f", tmp_path / "out" / "Modelfile")
    assert not created.returncode, created.stderr
    turns = zip(("system", "user", "assistant", "user"), ("Be brief.", "Hi", "Hello", "More"), strict=True)
    messages = [{"role": role, "content": content} for role, content in turns]
    for chat in (messages, messages[1:2]):
        rendered = post("/api/chat", {"model": "tiny", "messages": chat, "_debug_render_only": True})
        expected = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        assert rendered["_debug_info"]["rendered_template"] == expected
    answer = post("/api/chat", {"model": "tiny", "messages": chat, "options": {"num_predict": 4, "temperature": 0}})
    assert answer["prompt_eval_count"] == len(tokenizer.encode(expected)) and answer["eval_count"] > 0
