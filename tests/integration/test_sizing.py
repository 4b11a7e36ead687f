"""`device_map="auto"` on a card that is only a stub. Each load stops once its map is known."""

import pytest
import torch
from support.meta_gpu import rounding_peak
from support.models import IDS, load, quantize

from hf_quant_plugin import QuantConfig
from hf_quant_plugin.integration import placement, sizing
from hf_quant_plugin.integration.quantizer import Quantizer

GB = 10**9


class Mapped(Exception):
    pass


def stop(*_, device_map=None, **__):
    if isinstance(device_map, dict):
        raise Mapped(set(device_map.values()))


@pytest.fixture
def folder(tiny):
    return tiny(num_hidden_layers=8, hidden_size=128, intermediate_size=256)


@pytest.fixture
def devices_for(folder, monkeypatch):
    """`devices_for(free, share)` are those that a load uses, if the card has `free` bytes and may use `share`."""
    monkeypatch.setattr(Quantizer, "validate_environment", stop)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 0)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 0)

    def devices_for(free, share):
        with pytest.raises(Mapped) as found:
            memory = {0: int(min(free, share)), "cpu": GB}
            monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (int(free), 80 * GB))
            monkeypatch.setattr(sizing, "_accelerator", lambda: "cuda")
            load(folder, quantization_config=QuantConfig(), device_map="auto", max_memory=memory)
        return found.value.args[0]

    return devices_for


def test_a_model_is_sized_as_it_will_be_once_packed(folder, devices_for):
    size = sum(each.nbytes for each in quantize(folder).parameters())
    assert devices_for(free=GB, share=1.35 * size) == {0}  # the mapper keeps room for one more block
    assert "cpu" in devices_for(free=GB, share=0.95 * size)


def test_a_card_that_the_weights_would_fill_keeps_room_to_work(folder, devices_for):
    size = 1.35 * sum(each.nbytes for each in quantize(folder).parameters())
    assert "cpu" in devices_for(free=size, share=GB)
    assert devices_for(free=size + sizing.RUNNING_BYTES, share=GB) == {0}


@pytest.mark.parametrize("method", ["rtn", "hqq", "sinq"])
@pytest.mark.parametrize("shape", [(1024, 4096), (14336, 4096), (128256, 4096)])
def test_the_room_covers_what_rounding_takes(method, shape):
    room = sizing.rounding_bytes([torch.empty(shape, dtype=torch.bfloat16, device="meta")])
    assert rounding_peak(method, *shape) <= room


def test_a_calibrated_model_is_placed_by_the_memory_that_calibration_gave_back(folder, monkeypatch):
    free = [0]
    monkeypatch.setattr(placement, "clear_device_cache", lambda: free.append(GB))
    monkeypatch.setattr(placement, "get_max_memory", lambda _: {0: free[-1], "cpu": GB})
    infer = placement._infer_devices
    monkeypatch.setattr(placement, "_infer_devices", lambda *arguments: stop(device_map=infer(*arguments)))
    with pytest.raises(Mapped) as found:
        load(folder, quantization_config=QuantConfig(method="awq", calibration=IDS), device_map="sequential")
    assert found.value.args[0] == {0}
