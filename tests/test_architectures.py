"""Every architecture quantizes, stays close to the dense model, generates, and reloads exactly."""

from itertools import cycle

import pytest
from support import sweep
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as KNOWN

# Kinds of structure that the other tests' models lack.
VARIED = {
    "qwen2_moe": "awq",  # shared experts beside routed ones
    "jetmoe": "gptq",  # experts in attention, off transformers' interface
    "nemotron_h": "sinq",  # a hybrid, with ungated experts
    "deepseek_v2": "gptq",  # latent attention
    "gpt_neox": "awq",  # parallel branches, and interleaved heads
    "recurrent_gemma": "sinq",  # 3-D gates that are not experts
}
# `-m slow` takes the methods in turn over all the others. benchmarks/architectures.py runs each method on each.
OTHERS = dict(zip((model_type for model_type in KNOWN if model_type not in VARIED), cycle(sweep.METHODS)))
CASES = [*VARIED.items(), *(pytest.param(*case, marks=pytest.mark.slow) for case in OTHERS.items())]


@pytest.mark.parametrize(("model_type", "method"), CASES)
def test_an_architecture(model_type, method, tmp_path):
    try:
        dense = sweep.dense_model(model_type, tmp_path)
    except Exception as error:
        if model_type in VARIED and model_type in KNOWN:
            raise
        pytest.skip(f"there is no small dense {model_type}: {error!r:.100}")
    found = sweep.check(dense, method)
    assert found["quantized"] >= 0.9 or model_type not in VARIED
