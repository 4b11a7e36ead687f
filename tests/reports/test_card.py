import os
import re

import pytest
from safetensors.torch import save_file
from support.mock_hub import TOKEN, mock_hub
from support.models import IDS, logits, quantize, run_python

PUSH = """
import sys
from transformers import AutoModelForCausalLM
from hf_quant_plugin import QuantConfig
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], quantization_config=QuantConfig(embedding_bits=8))
model.push_to_hub("someone/new", max_shard_size="50KB")
model.push_to_hub("someone/described")
model.save_pretrained("local", push_to_hub=True, repo_id="someone/described")
"""
COMPARE = """
import torch
from safetensors.torch import load_file
expected = load_file("expected")
with torch.no_grad():
    print("equal", model(expected["ids"]).logits.equal(expected["logits"]))
"""


@pytest.mark.slow
def test_a_pushed_model_loads_back_by_the_code_on_its_card(tiny, tmp_path):
    save_file({"ids": IDS, "logits": logits(quantize(tiny(), embedding_bits=8))}, tmp_path / "expected")
    with mock_hub() as hub:
        hub.repos["someone/described"] = {"README.md": b"---\nlicense: mit\n---\nMy own {words} \\1.\n"}
        settings = {
            "HF_ENDPOINT": hub.url,
            "HF_TOKEN": TOKEN,
            "HF_HOME": str(tmp_path / "home"),
            "HF_HUB_DISABLE_XET": "1",
        }
        options = {"env": {**os.environ, **settings, "HF_HUB_OFFLINE": "0", "NO_PROXY": "127.0.0.1"}, "cwd": tmp_path}
        run_python("-c", PUSH, tiny(), **options)

        assert sum(name.endswith(".safetensors") for name in hub.repos["someone/new"]) > 1
        new, described = (hub.repos[f"someone/{name}"]["README.md"].decode() for name in ("new", "described"))
        assert "license: mit" in described and "My own {words} \\1." in described
        assert described.count("import hf_quant_plugin") == 1
        snippets = [re.search("```python\n(.*?)```", card, re.DOTALL)[1] + COMPARE for card in (new, described)]
        assert run_python("-c", "".join(snippets), **options).count("equal True") == 2
