"""A model that the user named: where its files are, and how to load it."""

import shutil
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from pickle import UnpicklingError
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError, RevisionNotFoundError

from ..compat.loader import is_custom_code
from ..config import QuantConfig
from ..data.tokenizer import load_tokenizer
from ..formats.foreign import read_settings
from ..integration.checks import check_limits
from ..integration.plan import EVERYTHING
from ..integration.registration import remove_notice
from ..structure.roles import context_length
from . import record
from .checkpoint import stored_format, weight_files
from .data import digest

# What goes with the weights. It is a list of what to take, as a training folder may hold private files.
_TOKENIZER = (
    *("tokenizer*.json", "tokenizer.model*", "*vocab*.json", "*vocab*.txt", "merges.txt", "bpe.codes", "tekken.json"),
    *("*.model", "*.spm", "*.tiktoken", "special_tokens_map.json", "added_tokens.json", "normalizer.json"),
    *("chat_template.*", "additional_chat_templates/*.jinja"),
)
_PROCESSOR = (
    "*processor_config.json",
    "modules.json",
    "*sentence*.json",
    "[0-9]_*/config.json",
    "[0-9]_*/model.safetensors",
)
_LICENCE = ("LICEN[SC]E*", "NOTICE*", "Notice*", "USE_POLICY*")
_CODE = ("*.py",)
_READ_ONLY = ("README.md", "config.json", "quant*_config.json", record.NAME)


@dataclass(frozen=True)
class Loader:
    """The flags that say how to load any model."""

    revision: str | None
    trust_remote_code: bool
    dtype: str
    device_map: str | None
    fuse: bool | None = None
    int8_activations: bool | None = None

    @property
    def run_time(self) -> dict[str, Any]:
        return {name: value for name in ("fuse", "int8_activations") if (value := getattr(self, name)) is not None}


class Source:
    """Opening one fetches its small files. The weights come when it is loaded, from the same commit."""

    def __init__(self, name: str, loader: Loader) -> None:
        self.loader, self.commit = loader, None
        if (path := Path(name).expanduser()).is_dir():
            self.name, self.folder = str(path), path
        else:
            self.name, self.folder = name, self._fetch(name)
            self.commit = self.folder.name
        self._options = {"revision": self.commit, "trust_remote_code": loader.trust_remote_code}

    def _fetch(self, name: str) -> Path:
        patterns = [*_READ_ONLY, *_TOKENIZER, *_PROCESSOR, *_LICENCE, *_CODE]
        if Path(name).exists():
            raise NotADirectoryError(f"{name} is a file. Name the folder that holds it and its config.json.")
        try:
            return Path(snapshot_download(name, revision=self.loader.revision, allow_patterns=patterns))
        except HFValidationError as error:
            raise FileNotFoundError(f"There is no folder {name}.") from error
        except GatedRepoError as error:
            raise PermissionError(f"{name} is gated. Accept its terms on the Hub, and run `hf auth login`.") from error
        except RevisionNotFoundError as error:
            raise FileNotFoundError(f"{name} has no branch, tag or commit {self.loader.revision!r}.") from error
        except RepositoryNotFoundError as error:
            raise FileNotFoundError(
                f"{name} is neither a folder nor a model on the Hub. If it is private, run `hf auth login`."
            ) from error
        except OSError as error:
            raise OSError(f"{name} is not a folder, and could not be fetched from the Hub. {error}") from error

    @property
    def label(self) -> str:
        """Its name for the public: never a path on this machine."""
        return self.name if self.commit else self.folder.resolve().name

    @property
    def version(self) -> str:
        if self.commit:
            return self.commit
        stats = [(path.name, path.stat()) for path in (*weight_files(self.folder), self.folder / "config.json")]
        return digest([(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats])

    @property
    def is_downloaded(self) -> bool:
        files = weight_files(self.folder)
        return bool(files) and all(path.exists() for path in files)

    @cached_property
    def format(self) -> str:
        return stored_format(self.folder)

    @cached_property
    def config(self) -> Any:
        if self.format == "onnx":
            raise ValueError(f"{self.name} is an ONNX export, for ONNX Runtime. Use the model that it was made from.")
        config = transformers.AutoConfig.from_pretrained(self.name, **self._options)
        remove_notice(config)
        vars(config).pop("quantization_config", None)
        return config

    @cached_property
    def model_class(self) -> Any:
        """The class that the checkpoint was saved from, so that no head is lost."""
        saved_as = (self.config.architectures or [""])[0]
        remote = getattr(self.config, "auto_map", {}) if self.loader.trust_remote_code else {}
        autos = {name: path for name, path in remote.items() if name.startswith("AutoModel")}
        names = [name for name, path in autos.items() if path.endswith(f".{saved_as}")]
        names = sorted(names or autos, key=lambda name: name != "AutoModelForCausalLM") or [saved_as]
        is_causal = type(self.config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        default = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModel
        return getattr(transformers, names[0], default)

    @property
    def _is_auto(self) -> bool:
        return not issubclass(self.model_class, torch.nn.Module)

    @cached_property
    def skeleton(self) -> Any:
        """The dense model with no memory behind it."""
        check_limits(self.config)
        options = {} if self.loader.dtype == "auto" else {"dtype": getattr(torch, self.loader.dtype)}
        with torch.device("meta"):
            if self._is_auto:
                options |= {"trust_remote_code": self.loader.trust_remote_code, "code_revision": self._code_revision}
                return self.model_class.from_config(deepcopy(self.config), **options)
            return self.model_class._from_config(deepcopy(self.config), **options)

    @property
    def _code_revision(self) -> str | None:
        """Code that lives in another repository does not have this one's commits."""
        return None if "--" in str(getattr(self.config, "auto_map", "")) else self.commit

    @property
    def is_language_model(self) -> bool:
        model = self.skeleton
        generates = self.model_class is transformers.AutoModelForCausalLM or model.can_generate()
        return generates and model.main_input_name == "input_ids" and not model.config.is_encoder_decoder

    @property
    def context(self) -> int:
        return context_length(self.config)

    def require_language_model(self, command: str) -> None:
        if not self.is_language_model:
            raise ValueError(f"{command} needs a causal language model; {self.name} is {type(self.skeleton).__name__}.")

    def tokenizer(self) -> Any:
        return load_tokenizer(None, SimpleNamespace(name_or_path=self.name), **self._options)

    def load(self, config: QuantConfig | None = None) -> Any:
        options: dict[str, Any] = {**self._options, "dtype": self.loader.dtype}
        if config is None and self.format == "dense" and is_custom_code(self.skeleton):
            config = QuantConfig(skip=EVERYTHING, fuse=False)  # transformers alone may fail, or overwrite its weights
        if config is not None or self.format != "dense":
            options["quantization_config"] = config or QuantConfig(**self.loader.run_time)
        if not self._is_auto:
            del options["trust_remote_code"]
        device_map = self.loader.device_map or ("auto" if torch.cuda.is_available() else None)
        try:
            return self.model_class.from_pretrained(self.name, device_map=device_map, weights_only=True, **options)
        except (UnpicklingError, OSError) as error:
            cause: BaseException | None = error
            while cause and not isinstance(cause, UnpicklingError):  # transformers 4 wraps it
                cause = cause.__context__
            if cause is None:
                raise
            raise ValueError(
                f"{self.name} has a .bin file that is damaged, or holds more than tensors. It was not run or loaded."
            ) from error

    def copy_companions(self, into: Path, tokenizer: "Source") -> None:
        """Byte for byte: saving a tokenizer again could make it unreadable to older releases."""
        for pattern in () if tokenizer is self else _TOKENIZER:  # an export has written the model's own
            for path in into.glob(pattern):
                path.unlink()
        for source, patterns in ((self, (*_PROCESSOR, *_LICENCE)), (tokenizer, _TOKENIZER)):
            for pattern in (*patterns, *(_CODE if source._has_code else ())):
                for path in filter(Path.is_file, source.folder.glob(pattern)):
                    (copy := into / path.relative_to(source.folder)).parent.mkdir(exist_ok=True)
                    shutil.copyfile(path, copy)

    @property
    def _has_code(self) -> bool:
        return any("auto_map" in (read_settings(path) or {}) for path in self.folder.glob("*config.json"))
