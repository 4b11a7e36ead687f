from math import prod
from xml.etree import ElementTree

from safetensors.torch import load_file
from support.models import load, quantize
from torch import nn

from hf_quant_plugin import report
from hf_quant_plugin.kernels import cpu


def test_bytes_are_those_of_the_saved_file(tiny, tmp_path):
    model = quantize(tiny(hidden_size=128, intermediate_size=256), method="rtn")
    model.save_pretrained(tmp_path)
    found = report(model)
    stored = load_file(tmp_path / "model.safetensors")
    assert found.bytes == sum(tensor.nbytes for tensor in stored.values() if tensor.shape != (4,))
    assert found.bits_per_weight == 4 + (16 + 8) / 64
    assert found.layers == report(load(tmp_path)).layers


def test_the_table_folds_repeated_layers_and_gives_reasons(tiny):
    lines = {line.split()[0]: line.split()[1:] for line in str(report(quantize(tiny()))).splitlines()}
    assert lines["model.layers.*.mlp.up_proj"][:6] == ["2", "100x96", "4", "64", "0.0", f"cpu-{cpu.ISAS[0]}"]
    assert lines[lines["lm_head"][-1]][-1] == "embedding_bits"


def test_fusion_is_noted_once_for_the_layers_that_share_it(tiny):
    fused, plain = (report(quantize(tiny(), fuse=fuse)) for fuse in (True, False))
    assert {layer.fusion for layer in fused.layers if layer.bits} == {"block"}
    assert str(fused).count("fused: block") == 1 and "fused" not in str(plain)


def test_a_notebook_gets_a_table_in_which_names_stay_text():
    model = nn.ModuleDict({"<script>&": nn.Linear(8, 16)})
    page = ElementTree.fromstring(f"<div>{report(model)._repr_html_()}</div>")
    assert [cell.text for cell in page.iterfind("table/tbody/tr/td")][:4] == ["<script>&", "1", "16x8", "dense"]


def test_a_dense_model_is_reported_as_such(tiny):
    found = report(load(tiny()))
    assert found.method is None and {layer.reason for layer in found.layers} == {"the model is not quantized"}


def test_experts_and_routers_are_named_for_what_they_are(tiny):
    layers = report(quantize(tiny("mixtral"))).layers
    experts = [layer for layer in layers if ".experts." in layer.name]
    assert {layer.bits for layer in experts} == {4} and not any("packed_" in layer.name for layer in experts)
    assert sum(prod(layer.shape) for layer in experts) == 2 * 8 * 3 * 64 * 96
    assert [layer.reason for layer in layers if layer.shape == (8, 96)] == ["router", "router"]
