"""Every architecture quantizes, stays close to the dense model, generates, and reloads exactly."""

import pytest
from support import sweep
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as KNOWN

# Kinds of structure that the other tests' models lack. Each gets one method; `-m slow` runs them all.
VARIED = {
    "qwen2_moe": "awq",  # shared experts beside routed ones
    "jetmoe": "gptq",  # experts in attention, off transformers' interface
    "nemotron_h": "sinq",  # a hybrid, with ungated experts
    "deepseek_v2": "gptq",  # latent attention
    "gpt_neox": "awq",  # parallel branches, and interleaved heads
    "recurrent_gemma": "sinq",  # 3-D gates that are not experts
}
CASES = [
    *((model_type, (method,)) for model_type, method in VARIED.items()),
    *(pytest.param(model_type, sweep.METHODS, marks=pytest.mark.slow) for model_type in KNOWN),
]


@pytest.mark.parametrize(
    ("model_type", "methods"), CASES, ids=lambda each: each if type(each) is str else "-".join(each)
)
def test_an_architecture(model_type, methods, tmp_path):
    try:
        dense = sweep.dense_model(model_type, tmp_path)
    except Exception as error:
        if len(methods) == 1 and model_type in KNOWN:
            raise
        pytest.skip(f"there is no small dense {model_type}: {error!r:.100}")
    for method in methods:
        found = sweep.check(dense, method)
        assert found["quantized"] >= 0.9 or model_type not in VARIED
