"""The server runs as a process of its own, and the real `openai` client talks to it."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from support.commands import publishable, refusal, run
from support.models import load, quantize
from support.server import running_server
from transformers import AutoTokenizer

from hf_quant_plugin import QuantConfig
from hf_quant_plugin.compat import patches

openai = pytest.importorskip("openai")
pytest.importorskip("uvicorn")
pytestmark = pytest.mark.skipif(not patches.PATCHES["serve_loader"].applies, reason="needs a newer transformers")
slow = pytest.mark.slow
EXACT = "--no-int8-activations"


@contextmanager
def serving(name, *flags):
    with running_server(name, *flags) as port:
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0, timeout=120)
        yield lambda text, **options: client.chat.completions.create(
            **{"model": str(name), "messages": chat(text), "temperature": 0, "max_tokens": 24, **options}
        )


def chat(text):
    return [{"role": "user", "content": text}]


def generated(model, folder, text, tokens=24):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.apply_chat_template(chat(text), add_generation_prompt=True, return_dict=True, return_tensors="pt")
    output = model.generate(ids["input_ids"], max_new_tokens=tokens, do_sample=False)
    return tokenizer.decode(output[0, ids["input_ids"].shape[1] :], skip_special_tokens=True)


def text_of(completion):
    return completion.choices[0].message.content


@pytest.fixture(scope="module")
def dense(tiny, tmp_path_factory):
    """Its weights are large enough that each token depends on the ones before."""
    return publishable(tiny(initializer_range=0.3, max_position_embeddings=256), tmp_path_factory.mktemp("dense"))


@slow
def test_clients_get_what_generate_gives(dense, tmp_path):
    run("quantize", dense, folder := tmp_path / "ours", "--eval-windows", 0)
    model = load(folder, quantization_config=QuantConfig(int8_activations=False))
    requests = [("hello " * (i + 1), 10 + 9 * i) for i in range(8)]
    expected = [generated(model, dense, *each) for each in requests]
    with serving(folder, EXACT) as ask, ThreadPoolExecutor(8) as clients:
        assert list(clients.map(lambda each: text_of(ask(each[0], max_tokens=each[1])), requests)) == expected
        chunks = [each.choices[0].delta.content for each in ask("hello ", max_tokens=10, stream=True) if each.choices]
        assert "".join(filter(None, chunks)) == expected[0] and len(chunks) > 3

        with ask("a dropped connection", max_tokens=200, stream=True) as stream:
            next(iter(stream))
        for name, value in (("messages", "not a list"), ("messages", [{}]), ("max_tokens", "9"), ("temperature", -1)):
            with pytest.raises(openai.BadRequestError) as error:
                ask("hello", **{name: value})
            assert name in error.value.response.text
        with pytest.raises(openai.BadRequestError) as error:
            ask("past the context " * 20)
        assert "256" in error.value.response.text
        sampled = [text_of(ask("hello ", temperature=1.5, seed=seed)) for seed in (1, 1, 2)]
        assert sampled[0] == sampled[1] != sampled[2]
        assert text_of(ask("hello ", max_tokens=10)) == expected[0]


@slow
def test_a_dense_model_is_quantized_by_flags(dense):
    with serving(dense, "--bits", "3", EXACT) as ask:
        assert text_of(ask("hello")) == generated(quantize(dense, bits=3, int8_activations=False), dense, "hello")


@slow
def test_an_adapter_is_served_on_the_base_that_it_was_trained_on(dense, tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    model = peft.get_peft_model(quantize(dense, bits=3, int8_activations=False), config).eval()
    model.save_pretrained(tmp_path / "adapter")
    with serving(tmp_path / "adapter", EXACT) as ask:
        assert text_of(ask("hello")) == generated(model.get_base_model(), dense, "hello")


def test_faults_are_found_before_the_model_loads(quantized, model):
    assert "already quantized" in refusal("serve", quantized, "--bits", 3)
    assert "the smallest" in refusal("serve", model, "--max-size", "1KB")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Choose another with --port" in refusal("serve", quantized, "--port", taken.getsockname()[1])
