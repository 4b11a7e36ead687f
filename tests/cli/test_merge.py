from pathlib import Path

import pytest
import torch
from support.commands import as_json, refusal
from support.models import load, quantize, read_config
from transformers import AutoTokenizer

from hf_quant_plugin import evaluate

peft = pytest.importorskip("peft")
TEXT = "the quick brown fox jumps over the lazy dog. " * 8


def test_a_merged_model_keeps_what_the_adapter_learnt(model):
    ids = AutoTokenizer.from_pretrained(model)(TEXT, return_tensors="pt").input_ids
    config = peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")
    adapted = peft.get_peft_model(quantize(model, bits=3, group_size=32), config).train()
    optimiser = torch.optim.AdamW(adapted.parameters(), lr=2e-3)
    for _ in range(10):
        adapted(input_ids=ids, labels=ids).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    adapted.save_pretrained("adapter")
    Path("data.txt").write_text(TEXT)
    (result,) = as_json("merge", "adapter", "merged", "--calibration", "data.txt", "--eval-text", "data.txt")
    settings = read_config(Path("merged"))["quantization_config"]
    assert (settings["bits"], settings["group_size"], settings["method"]) == (3, 32, "gptq")
    merged, bare = (evaluate(each, adapted, ids).kl for each in (load(Path("merged")), quantize(model, bits=3)))
    assert merged < bare / 3 and result["evaluation"]["kl"] == pytest.approx(merged, rel=0.3)
    assert {path.name for path in Path().iterdir()} == {"adapter", "data.txt", "merged"}
    assert "holds the adapter" in refusal("merge", "adapter", "adapter", "--overwrite")


def test_a_whole_model_is_refused(model):
    assert "is not an adapter" in refusal("merge", model, "merged")
