"""Handles the tables that a block builds for itself as it runs, such as rotary angles or a causal mask.

A table is a tensor that is not a parameter. Calibration runs blocks in fp32, so the tables that they build then
may not suit the model's own dtype, and must not outlast it.
"""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from ..nn.layer import QuantLayer
from .placement import tensor_slots

# What a module keeps beside a table to describe it: a length, a flag, a dtype.
_DESCRIPTIONS = (type(None), int, float, str, torch.dtype, torch.device, torch.Size)
_MODULE_INTERNALS = frozenset(vars(nn.Module()))


def holds_tables(block: nn.Module) -> bool:
    return any(not isinstance(slot.tensor, nn.Parameter) for slot in tensor_slots(block))


def _is_table(value: object) -> bool:
    """Whether `value` is a tensor other than a parameter, or a container of such tensors."""
    if isinstance(value, list | tuple | dict):
        return any(map(_is_table, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Tensor) and not isinstance(value, nn.Parameter)


class _Snapshot:
    """One module's own buffers and plain attributes."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.buffers = dict(module._buffers)
        self.unsaved_buffers = set(module._non_persistent_buffers_set)
        self.attributes = self._read_attributes()
        # The module may fill a list or dict in place, and may share it with others.
        self.contents = {
            name: copy.copy(each) for name, each in self.attributes.items() if isinstance(each, list | dict)
        }

    def _read_attributes(self) -> dict[str, object]:
        return {
            name: value
            for name, value in vars(self.module).items()
            if name not in _MODULE_INTERNALS
            and (isinstance(value, _DESCRIPTIONS) or _is_table(value) or (type(value) in (list, dict) and not value))
        }

    def has_new_tables(self) -> bool:
        before = _table_ids([self.buffers, self.attributes | self.contents])
        return before != _table_ids([self.module._buffers, self._read_attributes()])

    def restore(self) -> None:
        module = self.module
        for name in self._read_attributes():
            del vars(module)[name]
        vars(module).update(self.attributes)
        for name, contents in self.contents.items():
            container = vars(module)[name]
            container.clear()
            if isinstance(container, list):
                container.extend(contents)
            else:
                container.update(contents)
        module._buffers.clear()
        module._buffers.update(self.buffers)
        module._non_persistent_buffers_set = self.unsaved_buffers


def _table_ids(value: object) -> set[int]:
    if isinstance(value, list | tuple | dict):
        return set().union(*map(_table_ids, value.values() if isinstance(value, dict) else value))
    return {id(value)} if isinstance(value, Tensor) else set()


@contextmanager
def restoring_tables(blocks: Iterable[nn.Module]) -> Iterator[None]:
    """On exit, each module that has rebuilt a table gets back the buffers and plain attributes that it had.

    So does its parent, which may keep the table's length. The model then behaves as a freshly loaded one does.
    Other modules are left alone, as a flag of theirs may record a change to the weights.
    """
    snapshots = {module: _Snapshot(module) for block in blocks for module in block.modules()}
    try:
        yield
    finally:
        unpacked = {module: each for module, each in snapshots.items() if not isinstance(module, QuantLayer)}
        rebuilt = {module for module, snapshot in unpacked.items() if snapshot.has_new_tables()}
        for module, snapshot in unpacked.items():
            if module in rebuilt or not rebuilt.isdisjoint(module.children()):
                snapshot.restore()
