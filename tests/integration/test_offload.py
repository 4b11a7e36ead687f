"""accelerate's offloading, during loading and after it. Each result must equal that of the model kept in memory."""

import accelerate
import pytest
import torch
from accelerate.hooks import remove_hook_from_submodules
from support.calibrating import SAMPLES, same_tensors
from support.models import IDS, load, logits, quantize, relative_error

from hf_quant_plugin import QuantConfig
from hf_quant_plugin.compat.loader import HAS_CONVERSIONS
from hf_quant_plugin.nn.layer import QuantLayer

pytestmark = pytest.mark.filterwarnings("ignore:Attempting to save a model with offloaded")
needs_transformers_5 = pytest.mark.skipif(not HAS_CONVERSIONS, reason="loading straight to disk needs transformers 5")

ONE_BLOCK = {"model.embed_tokens": "cpu", "model.layers.0": "cpu", "model.layers.1": "disk", "model.norm": "cpu"}
ONE_BLOCK |= {"model.rotary_emb": "cpu", "lm_head": "cpu"}


def offloaded(model):
    return [layer for layer in model.modules() if isinstance(layer, QuantLayer) and layer.qweight.is_meta]


@needs_transformers_5
@pytest.mark.parametrize(
    ("kind", "placement"),
    [
        pytest.param("llama", {"device_map": ONE_BLOCK}, marks=pytest.mark.slow),
        ("llama", {"device_map": "auto", "max_memory": {"cpu": "60KB"}}),
        ("gpt2", {"device_map": {"": "disk"}}),
        pytest.param("mixtral", {"device_map": ONE_BLOCK}, marks=pytest.mark.slow),
    ],
    ids=["one block", "auto", "all, tied", "experts"],
)
@pytest.mark.parametrize("data", [None, SAMPLES[:4]], ids=["data-free", "calibrated"])
def test_a_model_on_disk_quantizes_runs_saves_and_reloads(tiny, tmp_path, kind, placement, data):
    options = {
        "dtype": torch.bfloat16,
        "quantization_config": QuantConfig(embedding_bits=6, calibration=data, fuse=False),
    }
    whole = load(tiny(kind), **options)
    model = load(tiny(kind), **options, **placement, offload_folder=tmp_path / "offload")
    assert offloaded(model) and model.dtype == torch.bfloat16
    assert torch.equal(logits(model), logits(whole))
    assert torch.equal(*(each.generate(IDS, max_new_tokens=2, do_sample=False) for each in (model, whole)))
    model.save_pretrained(tmp_path / "saved")
    assert same_tensors(load(tmp_path / "saved"), whole)
    again = load(
        tmp_path / "saved", **placement, quantization_config=QuantConfig(fuse=False), offload_folder=tmp_path / "again"
    )
    assert offloaded(again) and torch.equal(logits(again), logits(whole))


def test_an_offload_folder_can_be_used_again(tiny, tmp_path):
    for seed in (0, 1):
        config = QuantConfig(calibration=SAMPLES[seed::8], fuse=False)
        model = load(tiny(), quantization_config=config, device_map=ONE_BLOCK, offload_folder=tmp_path)
    assert torch.equal(logits(model), logits(load(tiny(), quantization_config=config)))


WAYS = {
    "cpu_offload": lambda model, folder: accelerate.cpu_offload(model, "cpu"),
    "disk_offload": lambda model, folder: accelerate.disk_offload(model, folder, "cpu"),
    "dispatch_model": lambda model, folder: accelerate.dispatch_model(model, ONE_BLOCK, offload_dir=folder),
}


@pytest.mark.parametrize(
    ("way", "kind", "changes"),
    [
        ("cpu_offload", "olmo", {}),
        ("disk_offload", "mixtral", {}),
        ("disk_offload", "llama", {"tie_word_embeddings": True}),
        ("dispatch_model", "llama", {"tie_word_embeddings": True}),
    ],
)
def test_a_loaded_model_can_be_offloaded_and_brought_back(tiny, tmp_path, way, kind, changes):
    options = {"method": "rtn", "embedding_bits": 6, "int8_activations": False}
    model, whole = (quantize(tiny(kind, **changes), **options) for _ in range(2))  # fused, until it is offloaded
    WAYS[way](model, tmp_path)
    assert offloaded(model) and model.dtype == torch.float32
    assert all(relative_error(logits(model), logits(whole)) < 1e-5 for _ in range(2))
    remove_hook_from_submodules(model)
    assert same_tensors(model, whole)
    assert model.model.layers[1].self_attn.q_proj.qweight.shape == whole.model.layers[1].self_attn.q_proj.qweight.shape


@needs_transformers_5
def test_an_adapter_runs_and_merges_on_an_offloaded_base(tiny, tmp_path, monkeypatch):
    peft = pytest.importorskip("peft")
    monkeypatch.chdir(tmp_path)  # PEFT writes a renamed copy of the base under the current folder
    quantize(tiny()).save_pretrained(tmp_path / "base")
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    unfused = load(tmp_path / "base", quantization_config=QuantConfig(fuse=False))  # as an offloaded model is
    whole = peft.get_peft_model(unfused, config).eval()
    whole.save_pretrained(tmp_path / "adapter")
    options = {"device_map": "auto", "max_memory": {"cpu": "160KB"}, "offload_folder": tmp_path / "offload"}
    model = peft.PeftModel.from_pretrained(load(tmp_path / "base", **options), tmp_path / "adapter", **options)
    assert offloaded(model) and torch.equal(logits(model), logits(whole))
    model.merge_and_unload().save_pretrained(tmp_path / "saved")
    assert same_tensors(load(tmp_path / "saved"), whole.merge_and_unload())
    assert same_tensors(load(tmp_path / "base"), quantize(tiny()))
