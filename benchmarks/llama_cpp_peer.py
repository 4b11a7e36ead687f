"""llama.cpp, on the same weights as a transformers model."""

import ctypes
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
import torch
from measure import CACHE, write_dense_gguf


def gguf_of(dense: Any, kind: str) -> Path:
    """Returns a file that llama.cpp's own quantizer made, of a kind such as "Q4_K_M"."""
    path = CACHE / f"{Path(dense.name_or_path).name}-{kind}.gguf"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        source, partial = path.with_suffix(".f16"), path.with_suffix(".partial")
        write_dense_gguf(dense, source)
        options = llama_cpp.llama_model_quantize_default_params()
        options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
        if llama_cpp.llama_model_quantize(bytes(source), bytes(partial), ctypes.byref(options)):
            raise RuntimeError(f"llama.cpp could not quantize {source}")
        source.unlink()
        partial.rename(path)
    return path


class LlamaCpp:
    def __init__(self, path: Path, flash_attention: bool = False, context: int = 2048) -> None:
        threads = torch.get_num_threads()
        self.model = llama_cpp.Llama(
            str(path),
            n_ctx=context,
            n_threads=threads,
            n_threads_batch=threads,
            flash_attn=flash_attention,
            verbose=False,
        )
        self.vocabulary = self.model.n_vocab()

    def generate(self, prompt: list[int], count: int, each: Any = lambda: None) -> list[int]:
        """Greedy tokens, from an empty cache. `each` is called once for each."""
        self.model.reset()
        tokens: list[int] = []
        for _ in range(count):
            self.model.eval(tokens[-1:] or prompt)
            logits = llama_cpp.llama_get_logits_ith(self.model.ctx, -1)
            tokens.append(int(np.ctypeslib.as_array(logits, (self.vocabulary,)).argmax()))
            each()
        return tokens
