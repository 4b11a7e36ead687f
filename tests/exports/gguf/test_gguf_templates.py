"""Exports with a template. The saved files, which llama.cpp's converter wrote, serve as templates."""

import numpy as np
import pytest
import torch
from support.gguf_files import SAVED, Type, converted, edited, open_packed, outputs
from support.models import quantize, relative_error
from support.runnable import export_gguf

from hf_quant_plugin.calibration.run import Calibration
from hf_quant_plugin.formats.gguf.header import read_header

SAMPLES = torch.randint(100, (4, 32), generator=torch.Generator().manual_seed(0))


def to_half(tensors):
    tensors.update({name: converted(each, Type.F16) for name, each in tensors.items() if each[0] == Type.Q8_0})


def dense_model(name, folder):
    """Saves the model of a saved file as an ordinary checkpoint, which knows nothing of that file."""
    try:
        model = open_packed(SAVED / f"{name}.gguf")
    except ValueError as error:
        assert "Upgrade transformers" in str(error)
        pytest.skip(str(error))
    model.dequantize().save_pretrained(folder / "dense")
    return folder / "dense"


def template_of(name, folder, change=lambda tensors: None):
    return edited(SAVED / f"{name}.gguf", folder / "f16.gguf", lambda tensors: (to_half(tensors), change(tensors)))


# Between them, their converters reorder rows by head, interleave them, join layers, and cut and stack experts.
@pytest.mark.parametrize("name", ["llama", "bloom", "falcon-40b", "qwen2moe", "gpt-oss", "mamba", "mixtral-joined"])
def test_every_matrix_is_found_in_its_order(tmp_path, name, caplog):
    template = template_of(name, tmp_path)
    options = {"export_format": "gguf", "export_template": template, "int8_activations": False, "fuse": False}
    model = quantize(dense_model(name, tmp_path), **options)
    path = export_gguf(model, tmp_path / "out")
    assert relative_error(outputs(open_packed(path)), outputs(model)) < 2e-5
    assert path.stat().st_size < template.stat().st_size and "template" not in caplog.text
    assert (
        read_header(path).metadata.items()
        >= {key: value for key, value in read_header(template).metadata.items() if key != "general.file_type"}.items()
    )


def test_rows_are_found_at_two_bits_after_gptq(runnable, tmp_path):
    folder = runnable(hidden_size=256, intermediate_size=256, num_hidden_layers=1)
    template = export_gguf(quantize(folder, codebook="q8_0"), tmp_path / "template")
    model = quantize(folder, codebook="q2_k", calibration=SAMPLES, int8_activations=False)
    by_table, by_template = export_gguf(model, tmp_path / "a"), export_gguf(model, tmp_path / "b", template=template)
    assert by_template.read_bytes() == by_table.read_bytes()


def test_columns_move_in_whole_blocks_or_are_refused(runnable, tmp_path):
    model = quantize(runnable(), codebook="q8_0")
    source = export_gguf(model, tmp_path / "source")

    def export_with(order):
        def reorder(tensors):
            to_half(tensors)
            kind, values = tensors["blk.0.ffn_down.weight"]
            tensors["blk.0.ffn_down.weight"] = kind, np.ascontiguousarray(values[:, order])

        template = edited(source, tmp_path / f"{order[1]}.gguf", reorder)
        return export_gguf(model, tmp_path / str(order[1]), template=template)

    order = np.roll(np.arange(96), 32)
    found = open_packed(export_with(order)).model.layers[0].mlp.down_proj.dense()
    assert torch.equal(found, model.model.layers[0].mlp.down_proj.dense()[:, order])
    with pytest.raises(ValueError, match="order that breaks up Q8_0 blocks"):
        export_with(np.arange(96)[::-1].copy())


def test_a_matrix_that_the_converter_computed_stays_as_it_is(tmp_path, caplog):
    def replace(tensors):
        kind, values = tensors["blk.0.attn_v.weight"]
        tensors["blk.0.attn_v.weight"] = (
            kind,
            np.random.default_rng(0).normal(0, 0.1, values.shape).astype(values.dtype),
        )

    model = quantize(dense_model("llama", tmp_path), codebook="q8_0")
    path = export_gguf(model, tmp_path / "out", template=template_of("llama", tmp_path, replace))
    assert read_header(path).tensors["blk.0.attn_v.weight"].type.name == "F16"
    assert "such as blk.0.attn_v.weight, are not rows of this model's weights" in caplog.text


def shuffle(dimensions):
    def change(tensors):
        for name, (kind, values) in tensors.items():
            if values.ndim == dimensions:
                tensors[name] = kind, np.random.default_rng(0).normal(0, 0.1, values.shape).astype(values.dtype)

    return change


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (shuffle(2), {}, "match no weight of this model"),
        (shuffle(1), {}, "has other values than this model"),
        (lambda tensors: tensors.pop("token_embd.weight"), {}, "does not have this model's sizes"),
        (lambda tensors: None, {"method": "awq"}, "changes norms, which a template would keep"),
        (lambda tensors: None, {"export_format": "mlx"}, "goes with the gguf format"),
    ],
)
def test_a_template_that_does_not_fit_is_refused_before_calibration(tmp_path, monkeypatch, change, options, message):
    monkeypatch.setattr(Calibration, "run", lambda self: pytest.fail("The work had begun."))
    options = {"export_format": "gguf", "export_template": template_of("llama", tmp_path, change), **options}
    with pytest.raises(ValueError, match=message):
        quantize(dense_model("llama", tmp_path), calibration=SAMPLES, **options)
