"""Builds the tokenizer that a GGUF file holds, with transformers' own converters."""

from transformers import PreTrainedTokenizerBase

from ...formats.gguf.header import Header


def load_tokenizer(header: Header) -> PreTrainedTokenizerBase:
    """`AutoTokenizer` would first build transformers' own config for the file, which fails for some architectures."""
    from transformers import PreTrainedTokenizerFast  # slow to import

    path = header.paths[0]
    try:
        return PreTrainedTokenizerFast.from_pretrained(str(path.parent), gguf_file=path.name)
    except Exception as error:  # each kind of tokenizer fails in its own way
        raise ValueError(f"transformers cannot build the tokenizer in {path} ({error!r:.200}).") from error
