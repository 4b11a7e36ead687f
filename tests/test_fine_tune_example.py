import os
from pathlib import Path

import pytest
from support.mock_hub import TOKEN, mock_hub
from support.models import edited_copy, run_python
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

EXAMPLE = Path(__file__).parents[1] / "examples" / "fine_tune.py"
RUN_THEN_DOWNLOAD = """
import runpy, sys, torch
sys.argv = sys.argv[1:]
trained = runpy.run_path(sys.argv[0])["trainer"].model.eval()
from peft import AutoPeftModelForCausalLM
again, ids = AutoPeftModelForCausalLM.from_pretrained("someone/tuned").to(trained.device), torch.arange(4, 12)[None]
with torch.no_grad():
    ids = ids.to(trained.device)
    print("equal", again(ids).logits.equal(trained(ids).logits))
    loss = again(ids, labels=ids).loss
    with again.disable_adapter():
        print("learned", bool(loss < again(ids, labels=ids).loss - 1e-3))
"""


@pytest.mark.slow
def test_the_example_uploads_an_adapter_that_loads_onto_its_uploaded_base(tiny, tmp_path):
    pytest.importorskip("trl")
    folder = edited_copy(tiny(), tmp_path / "dense")
    words = Tokenizer(models.WordLevel({str(i): i for i in range(123)}, unk_token="3"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", bos_token="1", eos_token="2").save_pretrained(folder)
    (tmp_path / "texts.txt").write_bytes(b"\xef\xbb\xbf" + b"4 5 6 7 8 9 10 11\r\n\r\n" * 4)
    with mock_hub() as hub:
        settings = {"HF_ENDPOINT": hub.url, "HF_TOKEN": TOKEN, "HF_HOME": str(tmp_path / "home"), "HF_HUB_OFFLINE": "0"}
        settings |= {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "NO_PROXY": "127.0.0.1"}
        arguments = (EXAMPLE, "texts.txt", "someone/tuned", "--model", folder, "--steps", 6)
        output = run_python("-c", RUN_THEN_DOWNLOAD, *arguments, env={**os.environ, **settings}, cwd=tmp_path)
    assert "equal True" in output and "learned True" in output and "trained on a base" not in output
    assert b"hf_quant_plugin" in hub.repos["someone/tuned-base"]["config.json"]
    assert {"adapter_model.safetensors", "tokenizer.json"} <= hub.repos["someone/tuned"].keys()
