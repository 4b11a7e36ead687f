"""Where a long run keeps its progress, so that it can resume after a kill."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from safetensors.torch import load_file, save
from torch import Tensor

from .. import atomic
from ..log import warn_once
from ..nn.state_dict import describe
from ..tensor.descriptor import parse_descriptor
from ..tensor.scheme import Scheme
from ..tensor.weight import QuantWeight, blank_weight
from . import ranks

_VERSION = 3
_SETTINGS = "settings.json"


def digest(tensors: Iterable[tuple[str, Tensor]]) -> str:
    """Hashes named tensors on the CPU: their names, dtypes, shapes and values."""
    total = hashlib.sha256()
    for name, tensor in tensors:
        total.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        total.update(tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().data)
    return total.hexdigest()


class WorkDir:
    """A folder of finished blocks. The constructor refuses one that another run filled, and leaves it as it is.

    Each file has a checksum beside it, of its own bytes and of all that came before it in the run: the settings,
    what `depend_on` was given, and the earlier files. So a file that is damaged or out of date is made again.
    """

    def __init__(self, path: Path, settings: Mapping[str, object]) -> None:
        self.path = path
        text = json.dumps({"work_dir_version": _VERSION, **settings}, indent=2)
        self._checksum = _extend_checksum("", text.encode())
        if (path / _SETTINGS).exists():
            _check_same_settings(path, json.loads(text))
        elif path.is_file():
            raise ValueError(f"work_dir {path} is a file. Use a new or empty folder.")
        elif path.exists() and any(entry.suffix != ".partial" for entry in path.iterdir()):
            raise ValueError(f"work_dir {path} holds other files. Use a new or empty folder.")
        else:
            path.mkdir(parents=True, exist_ok=True)
            atomic.write_bytes(path / _SETTINGS, text.encode())

    def depend_on(self, description: str) -> None:
        """Makes every later file depend on something that the run has worked out."""
        self._checksum = _extend_checksum(self._checksum, description.encode())

    def write(self, name: str, data: bytes) -> None:
        """Saves the run's next file. It counts as finished once its checksum is written."""
        self._checksum = _extend_checksum(self._checksum, data)
        atomic.write_bytes(self.path / name, data)
        atomic.write_bytes(self._checksum_file(name), self._checksum.encode())

    def find(self, name: str) -> Path | None:
        """Returns the run's next file if it can be reused. Otherwise the caller must `write` it."""
        path, checksum_file = self.path / name, self._checksum_file(name)
        checksum = None
        if path.exists() and checksum_file.exists():
            checksum = _extend_checksum(self._checksum, path.read_bytes())
            if checksum.encode() != checksum_file.read_bytes():
                warn_once(f"work_dir {self.path} has blocks that are damaged or out of date. They are done again.")
                checksum = None
        # A kill may have come between two ranks' writes.
        if not ranks.true_on_all(checksum is not None) or checksum is None:
            return None
        self._checksum = checksum
        return path

    def _checksum_file(self, name: str) -> Path:
        return self.path / f"{name}.checksum"


def _extend_checksum(checksum: str, data: bytes) -> str:
    total = hashlib.sha256(checksum.encode())
    total.update(data)
    return total.hexdigest()


def _check_same_settings(folder: Path, settings: Mapping[str, object]) -> None:
    try:
        earlier = json.loads((folder / _SETTINGS).read_bytes())
        version = earlier["work_dir_version"]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(
            f"work_dir {folder} has a {_SETTINGS} that is damaged, or is another program's. Use a new or empty folder."
        ) from error
    if version != _VERSION:
        raise ValueError(
            f"work_dir {folder} was written by another release of hf_quant_plugin. "
            "Finish the run with that release, or use another folder."
        )
    if differing := [key for key in {**settings, **earlier} if settings.get(key) != earlier.get(key)]:
        raise ValueError(
            f"work_dir {folder} holds a run with another {', '.join(differing)}. "
            "Use the same settings to resume it. To start again, delete it or use another folder."
        )


def weights_to_bytes(weights: Mapping[str, QuantWeight]) -> bytes:
    """Saves each weight as a checkpoint of format 2 would, with its descriptor."""
    tensors = {f"{name}.{leaf}": t.cpu() for name, weight in weights.items() for leaf, t in weight.tensors().items()}
    descriptors = {f"{name}.weight": describe(weight, weight.tensors(), version=2) for name, weight in weights.items()}
    return save(tensors | descriptors)


def read_weights(path: Path) -> dict[str, QuantWeight]:
    """The inverse of `weights_to_bytes`."""
    tensors = load_file(path)
    weights = {}
    for name in (key.removesuffix(".weight") for key in tensors if key.endswith(".weight")):
        found = parse_descriptor(f"{name}.weight", "uint8", tensors[f"{name}.weight"].tolist())
        scheme = Scheme(found.bits, found.group_size, symmetric=True, codebook=found.codebook)
        blank = blank_weight(found.out_features, found.in_features, scheme, has_input_scale=False)
        weights[name] = blank.with_tensors({leaf: tensors[f"{name}.{leaf}"].clone() for leaf in found.tensors or ()})
    return weights
