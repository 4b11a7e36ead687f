"""Holds activations in memory up to a budget, and the rest in one file that vanishes with the process."""

import tempfile
from collections import defaultdict
from pathlib import Path

import torch
from torch import Tensor


class Store:
    """The budget and the file that `Stored` tensors share. The file is in `folder`, or the temporary folder."""

    def __init__(self, folder: Path | None, budget: int) -> None:
        self.budget = budget
        self.file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 (see `close`)
        self.in_memory = 0
        self.file_size = 0
        # The offsets of freed room, by its size. Each block needs the same sizes, so exact matches are enough.
        self.free: dict[int, list[int]] = defaultdict(list)

    def close(self) -> None:
        self.file.close()


class Stored:
    """A copy of a tensor. Its room is given back when the last reference to it goes."""

    # With no `__dict__`, `map_leaves` does not look inside it.
    __slots__ = ("dtype", "offset", "shape", "size", "store", "tensor")

    def __init__(self, store: Store, tensor: Tensor) -> None:
        self.store, self.shape, self.dtype, self.size = store, tensor.shape, tensor.dtype, tensor.nbytes
        self.offset = -1
        self.tensor: Tensor | None = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        store.in_memory += self.size
        if store.in_memory > store.budget and self.size:
            self._spill(self.tensor)

    def _spill(self, tensor: Tensor) -> None:
        store = self.store
        self.offset = store.free[self.size].pop() if store.free[self.size] else store.file_size
        store.file_size = max(store.file_size, self.offset + self.size)
        try:
            store.file.seek(self.offset)
            store.file.write(_bytes_of(tensor))
        except OSError as error:
            raise OSError(f"Could not spill activations to disk ({error}). Set work_dir to a larger disk.") from error
        self.tensor = None
        store.in_memory -= self.size

    def load(self, device: torch.device) -> Tensor:
        """Returns a new tensor each time, as a block may write to its arguments."""
        if self.tensor is not None:
            return self.tensor.to(device, copy=True)
        tensor = torch.empty(self.shape, dtype=self.dtype)
        self.store.file.seek(self.offset)
        self.store.file.readinto(_bytes_of(tensor))
        return tensor.to(device)

    def __del__(self) -> None:
        if self.tensor is None:
            self.store.free[self.size].append(self.offset)
        else:
            self.store.in_memory -= self.size


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data
