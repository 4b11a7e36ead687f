"""Gives the names that a GGUF file has for a model's tensors."""

import re
from collections.abc import Collection
from typing import NamedTuple

from transformers import PreTrainedModel

from .architectures import ARCHITECTURES
from .block_types import import_gguf

# The model's name for a projection of its experts -> the file's tensors that hold it.
EXPERT_PARTS = {
    **dict.fromkeys(("gate_up_proj", "input_linear"), ("ffn_gate_exps", "ffn_up_exps")),
    **dict.fromkeys(("gate_proj", "w1"), ("ffn_gate_exps",)),
    **dict.fromkeys(("up_proj", "w3"), ("ffn_up_exps",)),
    **dict.fromkeys(("down_proj", "output_linear", "w2"), ("ffn_down_exps",)),
}
EXPERT_NAME = re.compile(
    rf".*\.(?:experts|block_sparse_moe)\.(?:(?P<index>\d+)\.)?(?P<part>{'|'.join(EXPERT_PARTS)})(?:\.weight|(?P<bias>_bias))?"
)
_NORM_OF_ONE_HEAD = re.compile(r"(?P<norm>.*)\.norms\.(?P<index>\d+)\.weight")


class Source(NamedTuple):
    names: list[str]  # in the file
    matrix: int | None = None  # the model's tensor is this one of those that the file has stacked
    is_stack: bool = False


def find_sources(architecture: str, model: PreTrainedModel, in_file: Collection[str] = ()) -> dict[str, Source | None]:
    """Returns where a file keeps each tensor of an empty model. `in_file` has the file's names, if they are known."""
    finder = _Finder(architecture, model, in_file)
    return {name: finder.find_source(name) for name in model.state_dict()}


class _Finder:
    def __init__(self, architecture: str, model: PreTrainedModel, in_file: Collection[str]) -> None:
        self.architecture, self.model, self.in_file = ARCHITECTURES[architecture], model, in_file
        blocks = 1 + max((int(number) for name in model.state_dict() for number in numbers_in(name)[:1]), default=0)
        gguf = import_gguf()
        by_name = {name: each for each, name in gguf.MODEL_ARCH_NAMES.items()}
        self.name_map = gguf.get_tensor_name_map(by_name[architecture], blocks)

    def find_source(self, name: str) -> Source | None:
        block = "".join(f"blk.{number}" for number in numbers_in(name)[:1])
        for ending, own_name in self.architecture.names.items():
            if name.endswith(f".{ending}"):
                return Source([f"{block}.{own_name}"])
        if match := EXPERT_NAME.fullmatch(name):
            leaf = "bias" if match["bias"] else "weight"
            index = None if match["index"] is None else int(match["index"])
            return Source([f"{block}.{part}.{leaf}" for part in EXPERT_PARTS[match["part"]]], index, index is None)
        if (match := _NORM_OF_ONE_HEAD.fullmatch(name)) and (mapped := self._map_name(f"{match['norm']}.weight")):
            return Source([mapped], int(match["index"]))
        return Source([mapped]) if (mapped := self._map_name(name)) else None

    def _map_name(self, name: str) -> str | None:
        """Looks a name up in the gguf package's map, which has some with the base model's prefix and some without."""
        prefix = f"{self.model.base_model_prefix}."
        bare = name.removeprefix(prefix)
        found = (self.name_map.get_name(each, try_suffixes=(".weight", ".bias")) for each in (prefix + bare, bare))
        mapped: str | None = next(filter(None, found), None)
        # Converters add this ending to most parameters that have none.
        return f"{mapped}.weight" if f"{mapped}.weight" in self.in_file else mapped


def numbers_in(name: str) -> list[str]:
    return [part for part in name.split(".") if part.isdecimal()]
