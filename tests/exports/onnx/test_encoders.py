"""The reference is the dequantized model in plain torch."""

import logging

import pytest
import torch
import transformers
from support.media import save_bert, save_vit
from support.models import relative_error
from support.onnx_runtime import session

from hf_quant_plugin import QuantConfig, export

MASK = (torch.arange(11) < torch.tensor([[11], [4]])).long()
TEXT = {"input_ids": torch.arange(22).view(2, 11) * 5, "attention_mask": MASK, "token_type_ids": 1 - MASK.flip(1)}


@pytest.mark.parametrize(
    ("save", "auto", "inputs", "output"),
    [
        (save_bert, "AutoModel", TEXT, "last_hidden_state"),
        pytest.param(
            save_vit,
            "AutoModelForImageClassification",
            {"pixel_values": torch.linspace(-9, 9, 5 * 3 * 32 * 32).sin().view(5, 3, 32, 32)},
            "logits",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_onnx_runtime_gives_an_encoders_output(tmp_path, save, auto, inputs, output):
    logging.getLogger("torch.__trace").handlers.clear()
    config = QuantConfig(int8_activations=False)
    model = getattr(transformers, auto).from_pretrained(save(tmp_path / "dense"), quantization_config=config)
    export(model, tmp_path / "onnx", format="onnx")
    graph = session(str(tmp_path / "onnx" / "model.onnx"))
    (found,) = graph.run([output], {name: tensor.numpy() for name, tensor in inputs.items()})
    assert graph.get_inputs()[0].shape[0] == "batch_size"
    assert relative_error(torch.from_numpy(found), model.dequantize()(**inputs)[output]) < 1e-4
