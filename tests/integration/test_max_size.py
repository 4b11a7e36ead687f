import re

import pytest
from support.models import IDS, quantize

from hf_quant_plugin import QuantConfig

DATA = {"calibration": IDS.tolist(), "calibration_length": 7, "method": "rtn"}
SIZES = {"hidden_size": 256, "vocab_size": 1000}


def saved_size(model, folder):
    model.save_pretrained(folder)
    return (folder / "model.safetensors").stat().st_size


@pytest.mark.parametrize(("kind", "size"), [("llama", 500_000), ("gpt2", 1_200_000), ("mixtral", 1_000_000)])
def test_the_file_lands_just_under_the_size(tiny, tmp_path, kind, size):
    assert 0.97 * size <= saved_size(quantize(tiny(kind, **SIZES), max_size=size, **DATA), tmp_path) <= size


def test_a_refusal_names_a_size_that_can_be_met(tiny, tmp_path):
    with pytest.raises(ValueError, match="the smallest") as refusal:
        quantize(tiny(**SIZES), max_size="1KB", **DATA)
    smallest = int(re.search(r"options is ([\d,]+)", str(refusal.value))[1].replace(",", ""))
    assert saved_size(quantize(tiny(**SIZES), max_size=smallest, **DATA), tmp_path) <= smallest
    with pytest.raises(ValueError, match="the smallest"):
        quantize(tiny(**SIZES), max_size=smallest - 1, **DATA)


@pytest.mark.parametrize(("text", "size"), [("4GB", 4 * 10**9), ("1.5 GiB", 3 << 29), ("700mb", 7 * 10**8)])
def test_sizes_are_read_as_people_write_them(text, size):
    assert QuantConfig(max_size=text).max_size == size


@pytest.mark.parametrize("options", [{"max_size": "large"}, {"max_size": -1}, {"max_size": "1GB", "target_bits": 4}])
def test_a_bad_size_is_refused(tiny, options):
    with pytest.raises((ValueError, TypeError), match="max_size"):
        quantize(tiny(), **options)
