"""Libraries that call `from_pretrained` for the user: `pipeline` and sentence-transformers."""

import json

import pytest
import torch
from support.commands import publishable
from support.foreign import PEERS
from support.models import IDS, logits, quantize, read_config, relative_error
from transformers import PreTrainedModel, pipeline

from hf_quant_plugin import QuantConfig

SENTENCES = ["a short one", "and one that is a little longer"]


def generator(folder, **options):
    model_kwargs = {"quantization_config": QuantConfig(**options)} if options else {}
    return pipeline("text-generation", str(folder), model_kwargs=model_kwargs, dtype=torch.float32)


@pytest.mark.parametrize("options", [{"bits": 3}, {"calibration": IDS}], ids=["no data", "calibrated"])
def test_a_pipeline_saves_and_loads_again(tiny, tmp_path, options):
    source = publishable(tiny(), tmp_path / "source")
    first = generator(source, **options)
    first.save_pretrained(tmp_path / "saved")
    assert "quantization_config" not in json.loads((tmp_path / "saved" / "tokenizer_config.json").read_text())
    expected = logits(quantize(source, **options))
    assert torch.equal(logits(first.model), expected)
    assert torch.equal(logits(generator(tmp_path / "saved").model), expected)


def test_a_pipeline_keeps_a_checkpoints_own_settings(tiny, tmp_path):
    quantize(tiny(), bits=3).save_pretrained(tmp_path / "bare")
    for name, folder in {"ours": tmp_path / "bare", "imported": PEERS["awq-gemm-g64"]}.items():
        found = generator(publishable(folder, tmp_path / name), int8_activations=False)
        assert torch.equal(found.model(IDS % 32).logits, quantize(folder, int8_activations=False)(IDS % 32).logits)
    with pytest.raises(ValueError, match=r"bits=8 was passed.*bits=3"):
        generator(tmp_path / "ours", bits=8)


@pytest.mark.parametrize("kind", ["bert", "t5", "gpt2"])
def test_the_first_parameter_has_the_models_dtype(tiny, kind):
    model = quantize(tiny(kind), torch.bfloat16, method="rtn", embedding_bits=8, fuse=False)
    parts = [part for part in model.modules() if isinstance(part, PreTrainedModel)]
    assert {next(part.parameters()).dtype for part in parts} == {torch.bfloat16}
    model.to(torch.float32)
    assert {next(part.parameters()).dtype for part in parts} == {torch.float32}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bert", "llama", "t5"])
def test_a_sentence_transformer_takes_a_packed_embedding(tiny, tmp_path, kind):
    library = pytest.importorskip("sentence_transformers")
    source = publishable(tiny(kind), tmp_path / "source")
    padding = {"processor_kwargs": {"pad_token": "\0"}}
    library.SentenceTransformer(str(source), **padding).save(str(tmp_path / "dense"), create_model_card=False)

    def embeddings(folder, **model_kwargs):
        model = library.SentenceTransformer(str(folder), model_kwargs=model_kwargs)
        assert model.dtype == torch.float32
        return model, model.encode(SENTENCES, convert_to_tensor=True)

    model, found = embeddings(tmp_path / "dense", quantization_config=QuantConfig(bits=8, embedding_bits=8))
    assert 0 < relative_error(found, embeddings(tmp_path / "dense")[1]) < 0.03
    model.save(str(tmp_path / "saved"), create_model_card=False)
    assert read_config(tmp_path / "saved")["quantization_config"]["embedding_bits"] == 8
    assert torch.equal(embeddings(tmp_path / "saved")[1], found)
