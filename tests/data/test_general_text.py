"""The general text that joins the samples of `gptq` and `tuned`."""

import inspect
import string

import pytest
import torch
import transformers
from support.calibrating import calibrate, same_tensors
from support.models import load
from tokenizers import Tokenizer, models

from hf_quant_plugin import evaluate
from hf_quant_plugin.data.general_text import general_samples


def tokenizer_of(letters, first_id=1):
    vocabulary = {"<unk>": 0} | {letter: first_id + i for i, letter in enumerate(letters)}
    core = Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, unk_token="<unk>")


ASCII = tokenizer_of(string.printable)
DIGITS = torch.randint(1, 11, (16, 64), generator=torch.Generator().manual_seed(0))


def added(model, rows, length=64, tokenizer=ASCII, **other_inputs):
    samples = [{"input_ids": torch.ones(1, length, dtype=torch.long), **other_inputs}] * rows
    return [sample["input_ids"][0] for sample in general_samples(samples, model, lambda: tokenizer, length)]


def test_narrow_samples_do_less_harm_to_other_text(tiny):
    code = ASCII(inspect.getsource(string), return_tensors="pt").input_ids[0, :512]
    narrow, mixed = (calibrate(tiny(), "gptq", bits=3, calibration=DIGITS, tokenizer=each) for each in (None, ASCII))
    dense = load(tiny())
    assert evaluate(mixed, dense, code).kl < 0.8 * evaluate(narrow, dense, code).kl


def test_awq_takes_the_samples_alone(tiny):
    assert same_tensors(*(calibrate(tiny(), "awq", calibration=DIGITS, tokenizer=each) for each in (None, ASCII)))


@pytest.mark.parametrize("rows", [1, 16, 400, 4000])
def test_its_size_follows_that_of_the_samples(tiny, rows):
    windows = added(load(tiny()), rows)
    assert 0.08 < sum(map(len, windows)) / (rows * 64) <= 0.5
    assert max(map(len, windows)) <= 64


def test_none_joins_where_the_model_could_not_read_it(tiny):
    model = load(tiny())
    assert added(model, 16, attention_mask=torch.ones(1, 64))
    assert not added(model, 16, pixel_values=torch.ones(1, 3, 4, 4))
    assert not added(model, 16, tokenizer=tokenizer_of("ACGT"))
    assert not added(model, 16, tokenizer=tokenizer_of(string.printable, first_id=200))


def test_a_missing_tokenizer_is_said(tiny, caplog):
    calibrate(tiny(), "gptq")
    assert "no general text joins the calibration data" in caplog.text
