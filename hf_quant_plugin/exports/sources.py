"""What an export may need beside the model."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..data.tokenizer import load_tokenizer
from ..formats.gguf.header import read_header
from ..integration.gguf import tokenizer as gguf_tokenizer


@dataclass
class Sources:
    tokenizer: object = None  # one that the user gave, or its name
    template: Path | None = None  # a GGUF file of the dense model
    gguf_file: Path | None = None  # the one that the model was opened from
    hub_options: Mapping[str, object] = field(default_factory=dict)  # these find the model's own files
    _loaded: PreTrainedTokenizerBase | None = None

    def load_tokenizer(self, model: PreTrainedModel) -> PreTrainedTokenizerBase:
        """Raises `ValueError` if there is none."""
        if self._loaded is None and self.tokenizer is None and self.gguf_file:
            self._loaded = gguf_tokenizer.load_tokenizer(read_header(self.gguf_file))
        elif self._loaded is None:
            self._loaded = load_tokenizer(self.tokenizer, model, **self.hub_options)
        return self._loaded
