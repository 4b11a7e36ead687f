"""A model that the user named: where its files are, and how to load it."""

import inspect
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from pickle import UnpicklingError
from types import SimpleNamespace

import torch
import transformers
from huggingface_hub import HfApi, snapshot_download
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError, RevisionNotFoundError
from huggingface_hub.hf_api import RepoFile
from transformers import PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from ..compat.loader import is_custom_code
from ..config import QuantConfig
from ..data.media import load_processor
from ..data.tokenizer import load_tokenizer
from ..integration import remote_code
from ..integration.limits import check_limits
from ..integration.plan import EVERYTHING
from ..integration.registration import remove_notice
from ..reports import card, record
from ..structure.roles import context_length
from . import companions
from .checkpoint import read_config, read_options, stored_format, weight_files
from .data import digest
from .flags import LoadFlags

# Small files that are read, but not copied to a result.
_SETTINGS = (card.NAME, "config.json", "generation_config.json", "*quant*_config.json", record.NAME)
ADAPTER_SETTINGS = "adapter_config.json"
# Loading a folder reads these too, if they are there.
_READ_WITH_WEIGHTS = ("*.index.json", ADAPTER_SETTINGS, "adapter_model.*", "custom_generate/*.py")
# The names that transformers gives to weights files, in the order that it prefers them.
_USUAL_WEIGHTS = (r"model\.safetensors", r"model-\d+-of-\d+\.safetensors", r"pytorch_model(-\d+-of-\d+)?\.bin")


class Source:
    """A model in a folder or on the Hub.

    Creating one fetches only its small files. The weights are fetched when it is loaded, from the same commit.
    """

    gguf_file: Path | None = None

    def __init__(self, name: str, flags: LoadFlags) -> None:
        self.flags = flags
        self.commit: str | None = None  # None for a folder
        self.repository: str | None = None  # the same
        if (path := Path(name).expanduser()).is_dir():
            self.name, self.folder = str(path), path
        else:
            self.name, self.folder = name, self._fetch(name)
            self.commit, self.repository = self.folder.name, name

    def _fetch(self, name: str) -> Path:
        """Downloads all but the weights, and returns their folder in the cache."""
        patterns = [*_SETTINGS, ADAPTER_SETTINGS, *companions.PATTERNS]
        if Path(name).exists():
            raise NotADirectoryError(f"{name} is a file. Name the folder that holds it and its config.json.")
        with explaining_hub_errors(name, self.flags.revision):
            return Path(snapshot_download(name, revision=self.flags.revision, allow_patterns=patterns))

    @property
    def hub_options(self) -> dict[str, object]:
        return {"revision": self.commit, "trust_remote_code": self.flags.trust_remote_code}

    @property
    def label(self) -> str:
        """Its name for the card, which is never a path on this machine."""
        return self.name if self.commit else self.folder.resolve().name

    @property
    def card_path(self) -> Path:
        return self.folder / card.NAME

    @property
    def tokenizer_folder(self) -> Path:
        """Where the files of its tokenizer are."""
        return self.folder

    @property
    def version(self) -> str:
        """Its commit, or for a folder a digest of the sizes and times of its weights and config."""
        if self.commit:
            return self.commit
        stats = [(path.name, path.stat()) for path in (*weight_files(self.folder), self.folder / "config.json")]
        return digest([(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats])

    @cached_property
    def checksums(self) -> dict[str, str]:
        """The SHA-256 of each file that loading reads, by name. For a model on the Hub, the commit stands for them."""
        files = {}
        if self.commit is None:
            files = companions.find_files(self.folder, (*_SETTINGS, *_READ_WITH_WEIGHTS))
            files |= {path.name: path for path in weight_files(self.folder) if path.exists()}
        if self.flags.trust_remote_code and self._has_code_elsewhere:
            cached_code = Path(inspect.getfile(type(self.skeleton))).parent
            files |= companions.find_files(cached_code, ["*.py"])
        return {name: record.hash_file(path) for name, path in files.items()}

    def list_paths(self) -> list[Path]:
        """Returns its folder and the links in it, which may lead to files elsewhere."""
        return [self.folder, *filter(Path.is_symlink, self.folder.iterdir())]

    def measure_weights(self) -> int | None:
        """Returns the bytes of its tensors as they are stored, or None if that cannot be known without a download."""
        if self.is_downloaded:
            return sum(path.stat().st_size - _measure_header(path) for path in weight_files(self.folder))
        if self.commit:
            with suppress(Exception):  # the Hub may be out of reach, and its client's errors differ by release
                entries = HfApi().list_repo_tree(self.name, revision=self.commit)
                files = [entry for entry in entries if isinstance(entry, RepoFile)]
                for pattern in _USUAL_WEIGHTS:
                    if size := sum(file.size for file in files if re.fullmatch(pattern, file.path)):
                        return size
        return None

    @property
    def is_downloaded(self) -> bool:
        files = weight_files(self.folder)
        return bool(files) and all(path.exists() for path in files)

    @cached_property
    def format(self) -> str:
        return stored_format(self.folder)

    def read_options(self) -> dict[str, object]:
        """Returns how it was quantized, as far as it says."""
        return read_options(self.folder, self.format)

    @property
    def _config_source(self) -> str:
        return self.name

    @cached_property
    def config(self) -> PretrainedConfig:
        """The config of the dense model."""
        if self.format == "onnx":
            raise ValueError(f"{self.name} is an ONNX export, for ONNX Runtime. Use the model that it was made from.")
        check_limits(read_config(self.folder))  # before the config's class builds a list for each layer
        with remote_code.repairing():
            config = transformers.AutoConfig.from_pretrained(self._config_source, **self.hub_options)
        remove_notice(config)
        vars(config).pop("quantization_config", None)
        return config

    @cached_property
    def model_class(self) -> type[PreTrainedModel]:
        """The class that the checkpoint was saved from, so that no head is lost. It may be an auto class."""
        saved_as = (self.config.architectures or [""])[0]
        is_causal = type(self.config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        default = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModel
        return getattr(transformers, self._find_remote_auto_class(saved_as) or saved_as, default)

    def _find_remote_auto_class(self, saved_as: str) -> str | None:
        """Names the auto class that loads the model's own code. It prefers `saved_as`, and then a causal model."""
        auto_map = getattr(self.config, "auto_map", {}) if self.flags.trust_remote_code else {}
        names = [name for name in auto_map if name.startswith("AutoModel")]
        matching = [name for name in names if auto_map[name].endswith(f".{saved_as}")]
        return min(matching or names, key=lambda name: name != "AutoModelForCausalLM", default=None)

    @property
    def _is_auto_class(self) -> bool:
        return not issubclass(self.model_class, torch.nn.Module)

    @cached_property
    def skeleton(self) -> PreTrainedModel:
        """The dense model on the meta device, where it takes no memory."""
        options = {} if self.flags.dtype == "auto" else {"dtype": getattr(torch, self.flags.dtype)}
        config = deepcopy(self.config)
        if self._find_remote_auto_class(""):
            with remote_code.building_empty():
                options |= {"trust_remote_code": True, "code_revision": self._code_revision}
                return self.model_class.from_config(config, **options)
        with torch.device("meta"):
            if self._is_auto_class:
                return self.model_class.from_config(config, trust_remote_code=self.flags.trust_remote_code, **options)
            return self.model_class._from_config(config, **options)

    @property
    def _has_code_elsewhere(self) -> bool:
        """Whether its config names code in another repository, as `owner/name--module.Class`."""
        return "--" in str(read_config(self.folder).get("auto_map", ""))

    @property
    def _code_revision(self) -> str | None:
        """The commit of its code, or None if that is in another repository, which does not have this one's commits."""
        return None if self._has_code_elsewhere else self.commit

    @property
    def is_language_model(self) -> bool:
        model = self.skeleton
        generates = self.model_class is transformers.AutoModelForCausalLM or model.can_generate()
        return generates and model.main_input_name == "input_ids" and not model.config.is_encoder_decoder

    @property
    def context_length(self) -> int:
        return context_length(self.config)

    def require_language_model(self, command: str) -> None:
        if not self.is_language_model:
            raise ValueError(f"{command} needs a causal language model; {self.name} is {type(self.skeleton).__name__}.")

    def load_tokenizer(self) -> PreTrainedTokenizerBase:
        return load_tokenizer(None, SimpleNamespace(name_or_path=self.name), **self.hub_options)

    def load_processor(self) -> object:
        return load_processor(None, self.skeleton, **self.hub_options)

    @property
    def _needs_our_loader(self) -> bool:
        """Whether transformers alone may fail to load the dense model, or get its weights wrong."""
        return is_custom_code(self.skeleton)

    def load(self, config: QuantConfig | None = None) -> PreTrainedModel:
        """Loads the model as it is stored, or quantizes it with `config`."""
        options: dict[str, object] = {**self.hub_options, "dtype": self.flags.dtype}
        if config is None and self.format == "dense" and self._needs_our_loader:
            config = QuantConfig(skip=EVERYTHING, fuse=False)
        if config is not None or self.format != "dense":
            options["quantization_config"] = config or QuantConfig(**self.flags.run_time_options)
        if not self._is_auto_class:
            del options["trust_remote_code"]
        device_map = self.flags.device_map or ("auto" if torch.cuda.is_available() else None)
        try:
            return self._from_pretrained(device_map=device_map, weights_only=True, **options)
        except (UnpicklingError, OSError) as error:
            if not _is_unpickling_error(error):
                raise
            raise ValueError(
                f"{self.name} has a .bin file that is damaged, or holds more than tensors. It was not run or loaded."
            ) from error

    def _from_pretrained(self, **options: object) -> PreTrainedModel:
        return self.model_class.from_pretrained(self.name, **options)


@contextmanager
def explaining_hub_errors(name: str, revision: str | None) -> Iterator[None]:
    """Surrounds a download from the repository `name`."""
    try:
        yield
    except HFValidationError as error:
        raise FileNotFoundError(f"There is no folder {name}.") from error
    except GatedRepoError as error:
        raise PermissionError(f"{name} is gated. Accept its terms on the Hub, and run `hf auth login`.") from error
    except RevisionNotFoundError as error:
        raise FileNotFoundError(f"{name} has no branch, tag or commit {revision!r}.") from error
    except RepositoryNotFoundError as error:
        raise FileNotFoundError(
            f"{name} is neither a folder nor a model on the Hub. If it is private, run `hf auth login`."
        ) from error
    except OSError as error:
        raise OSError(f"{name} is not a folder, and could not be fetched from the Hub. {error}") from error


def _measure_header(path: Path) -> int:
    """Returns the bytes that come before the tensors in a safetensors file, and 0 for any other file."""
    if path.suffix != ".safetensors":
        return 0
    with open(path, "rb") as file:
        return min(8 + int.from_bytes(file.read(8), "little"), path.stat().st_size)


def _is_unpickling_error(error: BaseException | None) -> bool:
    """Looks through the chain of errors, because transformers 4 wraps this one."""
    while error and not isinstance(error, UnpicklingError):
        error = error.__context__
    return error is not None
