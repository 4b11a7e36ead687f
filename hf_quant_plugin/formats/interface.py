"""What a format declares about itself. Every part is optional, so a format can be read-only or write-only."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from .contents import Contents, LayerKind
from .headers import Sizes, StoredLayer
from .settings import Foreign, Settings

if TYPE_CHECKING:
    from torch import Tensor

    from ..tensor.weight import QuantWeight

_Entry = TypeVar("_Entry")


def split_at_last_dot(key: str) -> tuple[str, str]:
    """Splits a tensor's name into that of its layer and its own, as torch joins them."""
    layer, _, leaf = key.rpartition(".")
    return layer, leaf


@dataclass(frozen=True, kw_only=True)
class Layout:
    """How a packed layer lies in a safetensors file. Its tensors go by their leaf names, such as "qweight"."""

    # A layer that has any of these is packed. They need not hold its codes, which some formats call "weight".
    markers: tuple[str, ...]
    # Checks a layer's headers and works out its sizes. Both loading and `inspect` rely on this one function.
    measure: Callable[[StoredLayer], Sizes]
    # Codes called "weight" have one of these. They show that a layer is packed even if its markers are lost.
    code_dtypes: tuple[str, ...] = ()
    measures_by_name: bool = False  # layers with the same headers may differ, as the config has settings for each
    # Small tensors that hold settings. `measure` gets their values too.
    setting_tensors: tuple[str, ...] = ()
    # Tensors that do not count towards the size of the weight.
    uncounted_tensors: tuple[str, ...] = ("bias",)
    split_key: Callable[[str], tuple[str, str]] = split_at_last_dot

    def is_packed(self, leaves: Mapping[str, _Entry], dtype_of: Callable[[_Entry], str]) -> bool:
        if not leaves.keys().isdisjoint(self.markers):
            return True
        return any(leaf in leaves and dtype_of(leaves[leaf]) in self.code_dtypes for leaf in ("weight", ""))


class DecodedLayer(NamedTuple):
    """What is known of a layer once it has been read."""

    stored: StoredLayer
    sizes: Sizes
    has_order: bool  # act-order
    module_name: str | None  # in the model, unless the layer was joined to others or cut


@dataclass(frozen=True, kw_only=True)
class Importer:
    """How another library's checkpoint is opened."""

    tensors: tuple[str, ...]  # all that a packed layer may have, beside a bias
    parse_config: Callable[[Settings], Foreign]
    # Builds the weight from a layer's tensors, once `Layout.measure` has accepted them.
    decode: Callable[[StoredLayer, Sizes, Mapping[str, Tensor]], QuantWeight]
    # Raises if a layer lacks a tensor that is optional, but that the config or the other layers show it had.
    check_complete: Callable[[Sequence[DecodedLayer], Foreign], None] = lambda layers, foreign: None
    # Tells whether settings that name no `quant_method` are this format's.
    recognizes: Callable[[Settings], bool] = lambda settings: False
    other_names: tuple[str, ...] = ()  # further values of `quant_method`
    config_key: str | None = None  # a key of config.json that holds its settings, if not `quantization_config`
    side_files: tuple[str, ...] = ()  # files beside config.json that may hold the settings
    ignored_tensors: tuple[str, ...] = ()  # leaf names, in any module, that are not part of a weight
    packs_conv1d: bool = False  # its writers transpose a Conv1D before they pack it
    activation_scale: str | None = None  # the leaf name of a tensor that divides an activation's output


@dataclass(frozen=True, kw_only=True)
class Encoder:
    """How a format stores layers in safetensors files, and describes them in config.json."""

    encode: Callable[[QuantWeight, Contents], dict[str, Tensor]]
    make_config: Callable[[Contents], dict[str, object]]
    # Gives a warning, with the fix, for each reader that may reject this model.
    reader_warnings: Callable[[Contents], Iterable[str]]
    side_file: str | None = None  # gets a copy of the quantization config


@dataclass(frozen=True, kw_only=True)
class Exporter:
    """What a format can hold without loss, and what writes it."""

    codebooks: tuple[str, ...]
    # Raises `Unfit` if the format cannot hold this weight. The weight may be a blank.
    check_layer: Callable[[QuantWeight, LayerKind], None]
    default_method: str = "rtn"  # the best method that needs no data, of those whose weights it holds
    default_codebook: Callable[[int], str] | None = None  # takes the bits; None where that is the uniform one
    holds_input_scales: bool = False
    holds_fractional_zero_points: bool = False
    writer: str = "writing"  # the module in exports/ that writes the files
    encoder: Encoder | None = None  # for the default writer
    holds_tokenizer: bool = False  # its own file does, so the folder needs no others
    checks_itself: bool = False  # the writer runs its result, so the command does not load it again
    progress_note: str = ""  # what the command says as it starts a slow export


class StoredMatrix(NamedTuple):
    """A weight as `inspect` lists it. `bits` and `group_size` are None when it is dense."""

    name: str
    shape: tuple[int, ...]
    bytes: int
    bits: int | None = None
    group_size: int | None = None
    codebook: str | None = None


@dataclass(frozen=True, kw_only=True)
class Container:
    """A format that has a kind of file of its own, in place of safetensors."""

    find_files: Callable[[Path], list[Path]]  # those of a folder; none if it is in another format
    list_matrices: Callable[[Path], Iterable[StoredMatrix]]


@dataclass(frozen=True)
class Format:
    name: str  # what `--format` takes, and the `quant_method` of its config
    layout: Layout | None = None
    container: Container | None = None
    importer: Importer | None = None
    exporter: Exporter | None = None
