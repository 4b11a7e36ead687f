"""Runs a new file in llama.cpp, if that is installed, and compares its token ids and logits with the model's."""

from importlib.util import find_spec
from pathlib import Path

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ...log import warn_once
from ..other_runtime import check_logits, probe_tokens, run_script
from .vocabulary import PROBES

SCRIPT = Path(__file__).with_name("run_llama_cpp.py")
_NOT_CHECKED = "the GGUF file was not checked in llama.cpp"


def verify_file(
    path: Path, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None, wrote_tokenizer: bool
) -> None:
    """Raises if the results differ. For a tokenizer that came from another file, that is only a warning."""
    if not model.can_generate() or model.config.is_encoder_decoder:
        warn_once(f"{_NOT_CHECKED}, as only causal language models can be.")
        return
    if find_spec("llama_cpp") is None:
        warn_once(f"{_NOT_CHECKED}. To have that done, run: pip install llama-cpp-python")
        return
    tokens, texts = probe_tokens(model, tokenizer), PROBES if tokenizer else ()
    run = run_script(SCRIPT, path, {"tokens": tokens, "texts": texts})
    if (found := run.arrays) is None:
        if "unknown model architecture" not in run.log:
            raise ValueError(f"llama.cpp cannot run the file, so it was not kept: {run.faults}")
        warn_once(f"{_NOT_CHECKED}, as the installed llama-cpp-python lacks its architecture. Upgrade that.")
        return
    for number, text in enumerate(texts):
        assert tokenizer
        if (theirs := found[f"ids_{number}"].tolist()) != (ours := tokenizer.encode(text)):
            fault = f"llama.cpp tokenizes {text!r} as {theirs}, and transformers as {ours}."
            if wrote_tokenizer:
                raise ValueError(f"{fault} The file was not kept. Export with a template, which has its own tokenizer.")
            warn_once(f"{fault} Its tokenizer is that of the file that this one was made from.")
            break
    check_logits(model, tokens, found["logits"], "llama.cpp")
