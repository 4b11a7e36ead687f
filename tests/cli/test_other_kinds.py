"""Encoders, speech and vision. The references are the same figures in plain torch."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from support.commands import as_json, refusal, run
from support.media import save_bert, save_images, save_sounds, save_vit, save_wav2vec2, tone
from support.models import load, quantize
from transformers import AutoModel, AutoModelForImageClassification, AutoModelForSequenceClassification, AutoTokenizer

from hf_quant_plugin import QuantConfig, evaluate
from hf_quant_plugin.cli import data
from hf_quant_plugin.data.media import MediaEncoder, load_processor

TEXTS = [f"Line {i} of a text, with {i**5} words." for i in range(12)]


def pair(auto, folder):
    return auto.from_pretrained(folder, quantization_config=QuantConfig(bits=2)), auto.from_pretrained(folder)


@torch.no_grad()
def outputs(model, folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return [model(torch.tensor([tokenizer(text).input_ids]))[0][0] for text in TEXTS]


def divergence(ours, theirs):
    return (theirs.softmax(-1) * (theirs.log_softmax(-1) - ours.log_softmax(-1))).sum(-1).mean().item()


def test_an_encoder_is_measured_by_the_cosine_of_its_embeddings(tmp_path):
    models = pair(AutoModel, folder := save_bert(tmp_path))
    ours, theirs = (torch.stack([each.mean(0) for each in outputs(model, folder)]) for model in models)
    result = evaluate(*models, TEXTS)
    assert result.cosine == pytest.approx(torch.cosine_similarity(ours, theirs).mean().item(), abs=1e-5)
    assert result.cosine < 0.99 and result.samples == 12 and result.kl is result.label_agreement is None


def test_a_classifier_is_measured_by_its_labels(tmp_path):
    folder = save_bert(tmp_path, "BertForTokenClassification", num_labels=9)
    models = pair(transformers.AutoModelForTokenClassification, folder)
    ours, theirs = (torch.cat(outputs(model, folder)) for model in models)
    result = evaluate(*models, TEXTS)
    assert result.label_agreement == pytest.approx((ours.argmax(1) == theirs.argmax(1)).double().mean().item())
    assert result.kl == pytest.approx(divergence(ours, theirs), rel=1e-3) and result.label_agreement < 1


def test_a_reranker_is_measured_by_the_correlation_of_its_scores(tmp_path):
    folder = save_bert(tmp_path, "BertForSequenceClassification", num_labels=1)
    models = pair(AutoModelForSequenceClassification, folder)
    scores = torch.stack([torch.cat(outputs(model, folder)) for model in models])
    result = evaluate(*models, TEXTS)
    assert result.correlation == pytest.approx(torch.corrcoef(scores)[0, 1].item(), abs=1e-4)
    assert result.label_agreement is None
    with pytest.raises(ValueError, match="at least three"):
        evaluate(*models, TEXTS[:1])


@torch.no_grad()
def test_a_decoder_is_measured_on_the_answer_of_the_reference(tiny):
    folder, ids = tiny("t5", decoder_start_token_id=0), torch.arange(5, 20)[None]
    model, dense = quantize(folder, bits=2), load(folder)
    answer = dense.generate(ids, max_new_tokens=32, do_sample=False)[:, :-1]
    expected = divergence(*(each(ids, decoder_input_ids=answer).logits for each in (model, dense)))
    assert evaluate(model, dense, ids).kl == pytest.approx(expected, rel=1e-2) and expected > 1e-3


def test_the_command_measures_and_times_an_encoder(tmp_path):
    folder = save_bert(tmp_path)
    (result,) = as_json("quantize", folder, "out", "--bits", 3, "--eval-windows", 1)
    measured = result["evaluation"]
    assert 0.5 < measured["cosine"] < 1 and measured["samples"] == 8
    assert f"| Cosine to the original's embeddings |  | {measured['cosine']:.5f} |" in Path("out/README.md").read_text()
    assert as_json("inspect", "out")["evaluation"] == measured
    assert json.loads(Path("out/hf_quant.json").read_text())["evaluation"] is None  # as the first release reads it
    ours, same = as_json("eval", "out", folder, "--reference", folder, "--windows", 8, "--window-length", 64)
    assert ours["cosine"] == pytest.approx(measured["cosine"]) and same["cosine"] == pytest.approx(1)
    assert all(each["milliseconds"] > 0 for each in as_json("bench", folder, "out", "--repeats", 1))


def test_a_model_that_needs_more_than_text_is_quantized_with_no_measure(tmp_path):
    (result,) = as_json("quantize", save_bert(tmp_path, "BertForMultipleChoice"), "out", "--method", "rtn")
    assert result["status"] == "done" and result["evaluation"] is None


def test_a_folder_of_images_calibrates_and_measures(tmp_path):
    folder, images = save_vit(tmp_path / "vit"), save_images(tmp_path / "images")
    (result,) = as_json("quantize", folder, "out", "--calibration", images, "--eval-text", images)
    assert result["evaluation"]["samples"] == 6 and result["evaluation"]["kl"] > 0
    processor, pil = transformers.AutoProcessor.from_pretrained(folder), pytest.importorskip("PIL.Image")
    inputs = [dict(processor(pil.open(f).convert("RGB"), return_tensors="pt")) for f in sorted(images.glob("cats/*"))]
    auto = AutoModelForImageClassification
    expected = auto.from_pretrained(folder, quantization_config=QuantConfig(calibration=inputs)).state_dict()
    torch.testing.assert_close(auto.from_pretrained("out").state_dict(), expected, rtol=0, atol=0)
    assert as_json("bench", "out", "--repeats", 1)[0]["milliseconds"] > 0
    assert "name a folder of them" in refusal("eval", "out", "--reference", folder)
    (images / "broken.png").write_bytes(b"not a picture")
    assert "broken.png cannot be read as an image" in refusal("quantize", folder, "other", "--calibration", images)


def test_sound_is_mixed_down_and_resampled(tmp_path):
    folder, sounds = save_wav2vec2(tmp_path / "wav2vec2"), save_sounds(tmp_path / "sounds")
    model = AutoModel.from_pretrained(folder)
    processor = load_processor(None, model)
    expected = processor(tone(440, 16_000), sampling_rate=16_000, return_tensors="pt")["input_values"]
    found = MediaEncoder(model, processor).read(sounds / "0.wav")["input_values"]
    torch.testing.assert_close(found[:, 200:-200], expected[:, 200:-200], atol=0.01, rtol=0)
    (result,) = as_json("quantize", folder, "out", "--calibration", sounds, "--eval-text", sounds)
    assert result["evaluation"]["samples"] == 2 and 0.9 < result["evaluation"]["cosine"] < 1


def test_a_language_model_reads_the_text_of_a_folder_that_has_images(model, tmp_path):
    folder = save_images(tmp_path / "notes")
    (folder / "metadata.csv").unlink()
    (folder / "notes.md").write_text("\n".join(TEXTS))
    assert as_json("eval", model, "--reference", model, "--text", folder)[0]["tokens"] > 100


def test_a_data_set_with_a_picture_beside_it_is_still_read_by_its_card(tmp_path, monkeypatch):
    (tmp_path / "README.md").write_text("---\nconfigs:\n- config_name: default\n---\n")
    (tmp_path / "logo.png").write_bytes(b"")
    monkeypatch.setattr(data, "_stream_rows", lambda *_: TEXTS)
    assert data.text(str(tmp_path)).value == TEXTS


def test_a_sentence_transformers_card_loads_it_with_that_library(tmp_path, monkeypatch):
    library = pytest.importorskip("sentence_transformers")
    folder = save_bert(tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(folder, pad_token="\0")
    tokenizer.save_pretrained(folder)
    library.SentenceTransformer(str(folder)).save(dense := str(tmp_path / "dense"))
    original = library.SentenceTransformer(dense)
    ours = library.SentenceTransformer(dense, model_kwargs={"quantization_config": QuantConfig(bits=8)})
    assert 0.999 < evaluate(ours, original, TEXTS).cosine < 1
    ours.save("saved")
    run("quantize", dense, "out", "--bits", 8, "--eval-windows", 0)
    for name, start in (("saved", tmp_path / "saved"), ("out", tmp_path)):
        section = Path(tmp_path, name, "README.md").read_text().partition("## Loading this model")[2]
        monkeypatch.chdir(start)
        exec(section.partition("```python")[2].partition("```")[0], names := {})
        assert "pip install" in section
        assert (names["model"].encode(TEXTS) == ours.encode(TEXTS)).all()
