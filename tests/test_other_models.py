"""Models that are not causal language models, through their Auto classes and `pipeline()`."""

import runpy
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from support.models import IDS, load, logits, relative_error
from transformers import AutoModelForImageTextToText, AutoTokenizer, LlavaConfig, pipeline

from hf_quant_plugin import QuantConfig, report

_SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
_IMAGE_TOKEN = 1


def picture_and_question(rows):
    ids = torch.randint(3, 100, (rows, 24))
    ids[:, 2:18] = _IMAGE_TOKEN
    return {"input_ids": ids, "pixel_values": torch.randn(rows, 3, 16, 16)}


@pytest.fixture(scope="module")
def vision_language(tmp_path_factory):
    config = LlavaConfig(
        vision_config={"model_type": "clip_vision_model", "image_size": 16, "patch_size": 4, **_SIZES},
        text_config={"model_type": "llama", "vocab_size": 100, **_SIZES},
        image_token_index=_IMAGE_TOKEN,
        vision_feature_layer=-1,
    )
    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder := tmp_path_factory.mktemp("llava"))
    return folder


@torch.no_grad()
@pytest.mark.parametrize("method", ["sinq", "awq", "gptq"])
def test_a_vision_language_model_packs_both_towers(vision_language, method, tmp_path):
    data = {} if method == "sinq" else {"calibration": picture_and_question(8)}
    dense, inputs = AutoModelForImageTextToText.from_pretrained(vision_language), picture_and_question(2)
    config = QuantConfig(method=method, bits=8, **data)
    model = AutoModelForImageTextToText.from_pretrained(vision_language, quantization_config=config)
    for tower in ("vision_tower", "language_model"):
        layers = [layer for layer in report(model).layers if tower in layer.name and ".layers." in layer.name]
        assert layers and all(layer.bits == 8 and "without data" not in (layer.reason or "") for layer in layers)
    assert relative_error(model(**inputs).logits, dense(**inputs).logits) < 0.03
    model.save_pretrained(tmp_path)
    reloaded = AutoModelForImageTextToText.from_pretrained(tmp_path)
    assert torch.equal(reloaded(**inputs).logits, model(**inputs).logits)
    assert torch.equal(*(each.generate(**inputs, max_new_tokens=3) for each in (reloaded, model)))


def test_text_alone_leaves_the_vision_tower_to_rounding_and_says_so(vision_language):
    config = QuantConfig(calibration=torch.randint(3, 100, (4, 24)))
    model = AutoModelForImageTextToText.from_pretrained(vision_language, quantization_config=config)
    layers = [layer for layer in report(model).layers if layer.bits and ".layers." in layer.name]
    assert {("vision_tower" in layer.name, "without data" in (layer.reason or "")) for layer in layers} == {
        (True, True),
        (False, False),
    }


def test_a_new_task_head_learns_on_a_packed_encoder(tiny):
    model = transformers.AutoModelForTokenClassification.from_pretrained(
        tiny("bert"), num_labels=16, quantization_config=QuantConfig()
    )
    optimiser, losses = torch.optim.Adam(model.classifier.parameters(), 0.02), []
    for _ in range(10):
        optimiser.zero_grad()
        losses.append(model(IDS, labels=IDS % 16).loss)
        losses[-1].backward()
        optimiser.step()
    assert type(model.classifier) is torch.nn.Linear and losses[-1] < 0.2 * losses[0]


class Capped(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).clamp(max=0.01)


class CappedLlama(transformers.LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        for block in self.model.layers:
            block.mlp.up_proj.__class__ = block.self_attn.v_proj.__class__ = Capped


@pytest.mark.parametrize("method", ["sinq", "awq"])
def test_a_linear_subclass_keeps_its_own_forward(tiny, method):
    data = {} if method == "sinq" else {"calibration": IDS}
    model = CappedLlama.from_pretrained(tiny(), quantization_config=QuantConfig(method=method, bits=8, **data))
    layer, expected = model.model.layers[0].mlp.up_proj, logits(CappedLlama.from_pretrained(tiny()))
    assert isinstance(layer, Capped) and layer.quant.bits == 8
    assert relative_error(logits(model), expected) < 0.03 < relative_error(logits(load(tiny())), expected)


def quantized_pipeline(task, name):
    made = pipeline(task, model=name, model_kwargs={"quantization_config": QuantConfig()})
    assert report(made.model).bits_per_weight < 4.6
    return made


@pytest.mark.slow
@pytest.mark.download
class TestWithRealWeights:
    def test_gpt2_continues_a_sequence(self):
        write = quantized_pipeline("text-generation", "openai-community/gpt2")
        text = write("Monday, Tuesday, Wednesday,", max_new_tokens=1, do_sample=False)[0]["generated_text"]
        assert text.endswith("Thursday")

    def test_t5_translates(self):
        name = "google-t5/t5-small"
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, quantization_config=QuantConfig())
        tokenizer = AutoTokenizer.from_pretrained(name)
        tokens = model.generate(**tokenizer("translate English to German: The house is small.", return_tensors="pt"))
        assert tokenizer.decode(tokens[0], skip_special_tokens=True) == "Das Haus ist klein."

    def test_bert_fills_a_gap(self):
        fill = quantized_pipeline("fill-mask", "google-bert/bert-base-uncased")
        assert fill("Paris is the capital of [MASK].")[0]["token_str"] == "france"

    @pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng")
    def test_whisper_transcribes(self, monkeypatch):
        monkeypatch.syspath_prepend(benchmarks := Path(__file__).parents[1] / "benchmarks")
        sound = runpy.run_path(benchmarks / "tasks.py")["speech"](["Please open the door for me"])
        listen = quantized_pipeline("automatic-speech-recognition", "openai/whisper-tiny")
        assert "please open the door for me" in listen(sound, generate_kwargs={"language": "en"})["text"].lower()

    def test_vit_sees_a_cat(self):
        picture = pytest.importorskip("PIL.Image").fromarray(pytest.importorskip("skimage.data").chelsea())
        classify = quantized_pipeline("image-classification", "google/vit-base-patch16-224")
        assert "cat" in classify(picture)[0]["label"]
