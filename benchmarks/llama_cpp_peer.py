"""llama.cpp, on the same weights as a transformers Llama model."""

import ctypes
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
import torch
from measure import CACHE


def _interleave_rotary(weight: torch.Tensor, heads: int) -> torch.Tensor:
    """transformers rotates the two halves of a head; llama.cpp rotates neighbours."""
    return weight.view(heads, 2, -1, weight.shape[1]).transpose(1, 2).reshape(weight.shape)


def _write_fp16(model: Any, path: Path) -> None:
    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(getattr(config, "rope_theta", None) or config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")  # the benchmark feeds token ids
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
    for name, tensor in model.named_parameters():
        tensor = tensor.detach()
        if (kind := name.split(".")[-2]) in heads:
            tensor = _interleave_rotary(tensor, heads[kind])
        values = tensor.float() if tensor.dim() == 1 else tensor.half()
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), values.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def gguf_of(dense: Any, kind: str) -> Path:
    """Returns a file that llama.cpp's own quantizer made, of a kind such as "Q4_K_M"."""
    path = CACHE / f"{Path(dense.name_or_path).name}-{kind}.gguf"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        source, partial = path.with_suffix(".f16"), path.with_suffix(".partial")
        _write_fp16(dense, source)
        options = llama_cpp.llama_model_quantize_default_params()
        options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
        if llama_cpp.llama_model_quantize(bytes(source), bytes(partial), ctypes.byref(options)):
            raise RuntimeError(f"llama.cpp could not quantize {source}")
        source.unlink()
        partial.rename(path)
    return path


class LlamaCpp:
    def __init__(self, path: Path, flash_attention: bool = False) -> None:
        threads = torch.get_num_threads()
        self.model = llama_cpp.Llama(
            str(path), n_ctx=2048, n_threads=threads, n_threads_batch=threads, flash_attn=flash_attention, verbose=False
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
