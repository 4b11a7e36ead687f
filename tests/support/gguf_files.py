"""The saved GGUF files, and ways to make changed copies of them.

Each architecture's file is a small random model as llama.cpp's converter writes it in Q8_0. Its weights are multiples
of one step, so that Q8_0 holds them exactly. `EXPECTED` has the original model's last two outputs for `TOKENS`.

`every-type.gguf` is a Llama whose tensors llama-quantize rounded, each to another type. Its expected logits are
llama.cpp's, once llama-quantize had expanded the file to F32, so that no activation was rounded.
"""

from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from hf_quant_plugin import QuantConfig

gguf = pytest.importorskip("gguf")

SAVED = Path(__file__).parents[1] / "saved" / "gguf"
EVERY_TYPE = SAVED / "every-type.gguf"
EXPECTED = load_file(SAVED / "expected.safetensors")
TOKENS = torch.tensor([[5, 17, 99, 3, 42, 8, 61]])
Type = gguf.GGMLQuantizationType

_CLASSES = {"t5": "AutoModelForSeq2SeqLM", "flan-t5": "AutoModelForSeq2SeqLM", "umt5-encoder": "UMT5EncoderModel"}


def class_for(path):
    return getattr(transformers, _CLASSES.get(path.stem, "AutoModelForCausalLM"))


def open_packed(path, **options):
    """Opens a file with exact activations."""
    options = {"dtype": torch.float32, "quantization_config": QuantConfig(int8_activations=False), **options}
    return class_for(path).from_pretrained(path.parent, gguf_file=path.name, **options)


@torch.no_grad()
def outputs(model, spacing=300):
    """The last two outputs. Positions lie far apart, so that the scaling of slow rotary frequencies shows."""
    inputs = {"input_ids": TOKENS, "attention_mask": torch.ones_like(TOKENS)}
    if hasattr(model, "decoder"):
        inputs["decoder_input_ids"] = TOKENS
    if any("rotary" in name for name, _ in model.named_modules()):
        inputs["position_ids"] = torch.arange(TOKENS.shape[1])[None] * spacing
    return model(**inputs)[0][0, -2:]


def edited(source, target, tensors=None, metadata=None, **writer_options):
    """Writes a copy of a file, after the two functions have changed its tensors and its metadata in place.

    A tensor is `(type, array)`, with bytes for a quantized type. A value is `(value, types)`.
    """
    reader = gguf.GGUFReader(source)
    values = {key: (field.contents(), field.types) for key, field in reader.fields.items() if key[:5] != "GGUF."}
    arrays = {tensor.name: (tensor.tensor_type, tensor.data.copy()) for tensor in reader.tensors}
    for change, contents in ((tensors, arrays), (metadata, values)):
        if change:
            change(contents)
    writer = gguf.GGUFWriter(target, values.pop("general.architecture")[0], **writer_options)
    for key, (value, types) in values.items():
        writer.add_key_value(key, value, *types)
    for name, (kind, array) in arrays.items():
        writer.add_tensor(name, array, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def converted(tensor, kind):
    """One of `edited`'s tensors in another type."""
    return kind, gguf.quantize(gguf.dequantize(tensor[1], tensor[0]), kind)


def to_floats(tensors, kind=Type.F32):
    tensors.update({name: converted(each, kind) for name, each in tensors.items() if each[0] != Type.F32})
