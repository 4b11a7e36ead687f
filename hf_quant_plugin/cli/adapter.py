"""A PEFT adapter that the user named as a model."""

from collections.abc import Mapping
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from transformers import PreTrainedTokenizerBase

from ..config import QuantConfig
from ..formats.foreign import read_settings
from ..integration.peft.base_record import BASE_KEY, config_from_record
from . import gguf_file
from .flags import LoadFlags
from .gguf_source import open_source
from .source import ADAPTER_SETTINGS, Source


def open_adapter(name: str, flags: LoadFlags, base: str | None = None) -> "Adapter | None":
    """Returns None if `name` is a whole model."""
    if gguf_file.is_named(name):
        return None
    files = Source(name, flags)
    settings = None if (files.folder / "config.json").exists() else read_settings(files.folder / ADAPTER_SETTINGS)
    return None if settings is None else Adapter(files, settings, base)


class Adapter:
    """`base` is the model that its config names, unless another is given."""

    def __init__(self, files: Source, settings: Mapping[str, Any], base: str | None) -> None:
        if not find_spec("peft"):
            raise ImportError(f"{files.name} is an adapter, which needs PEFT. Run: pip install peft")
        name = base or settings.get("base_model_name_or_path")
        if not isinstance(name, str) or not name:
            raise ValueError(
                f"{files.name} does not name its base. Set base_model_name_or_path in its {ADAPTER_SETTINGS}."
            )
        self.files, self._record = files, settings.get(BASE_KEY)
        self.base = open_source(name, replace(files.flags, revision=None if base else settings.get("revision")))

    @property
    def tokenizer_source(self) -> Source:
        """Training may have changed the tokenizer, or its chat template."""
        return self.files if (self.files.folder / "tokenizer_config.json").exists() else self.base

    def load_tokenizer(self) -> PreTrainedTokenizerBase:
        return self.tokenizer_source.load_tokenizer()

    def load_with_peft(self, config: QuantConfig | None = None) -> Any:
        """Loads the base as it was in training, or quantizes it with `config`, and adds the adapter."""
        from peft import PeftModel

        if config is None and self.base.format == "dense":
            config = config_from_record(self._record, **self.base.flags.run_time_options)
        return PeftModel.from_pretrained(self.base.load(config), self.files.name, revision=self.files.commit).eval()

    def load(self, config: QuantConfig | None = None) -> Any:
        """Returns the transformers model with the adapter's layers in it. A learned prompt needs PEFT's wrapper."""
        model = self.load_with_peft(config)
        return model if model.active_peft_config.is_prompt_learning else model.get_base_model()
