"""Stands Triton's interpreter in for a GPU: CPU tensors take the GPU's path, and every access is checked."""

import weakref
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import torch
import triton.language as tl
from torch.utils._pytree import tree_leaves, tree_map
from triton.runtime import interpreter

from hf_quant_plugin.kernels import cpu
from hf_quant_plugin.kernels.triton import arguments, loading
from hf_quant_plugin.kernels.triton import backend as gpu
from hf_quant_plugin.kernels.triton.binary import Binary

CUDA = SimpleNamespace(
    current_device=lambda: -1,  # what get_device() says of a CPU tensor
    device=lambda index: nullcontext(),
    is_current_stream_capturing=lambda: False,
    get_device_properties=lambda index: SimpleNamespace(multi_processor_count=4, major=9, minor=0),
)


class Address(int):
    """Remembers its tensor, but does not keep it alive, as the address that a GPU is given would not."""

    def __new__(cls, tensor):
        address = super().__new__(cls, tensor.data_ptr())
        address.tensor = weakref.ref(tensor)
        return address


def tensor_at(argument):
    if not isinstance(argument, Address):
        return argument
    assert argument.tensor() is not None, "a tensor was freed before its kernel was launched"
    return argument.tensor()


def install(monkeypatch):
    builder = interpreter.InterpreterBuilder
    load, store, dot = builder.create_masked_load, builder.create_masked_store, builder.create_dot
    spans = []
    # The interpreter prepares Triton's language again for every call of a helper. Once in a launch is enough.
    prepare, prepared = interpreter._patch_lang, set()

    def prepare_once(function):
        if (owner := function.__module__.partition(".")[0]) not in prepared:
            prepared.add(owner)
            return prepare(function)

    def launch(binary, grid, *given):
        assert binary.compiled is not None or not any(isinstance(each, Address) for each in tree_leaves(given))
        values = tree_map(tensor_at, given)
        # A binary keeps the types that it was compiled for, whatever it is given later.
        if binary.compiled is None:
            binary.compiled = tree_map(lambda each: getattr(each, "dtype", None), values)
        tensors = [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]
        assert all(each.is_contiguous() and each.data_ptr() % 16 == 0 for each in tensors)
        spans[:] = [(each.data_ptr(), each.data_ptr() + each.nbytes) for each in tensors]
        typed = tree_map(
            lambda each, dtype: each if dtype is None else each.detach().view(-1).view(dtype),
            values,
            binary.compiled,
        )
        prepared.clear()
        with np.errstate(all="ignore"):
            binary.kernel[grid](*typed, *binary.constants)

    def check(pointers, mask):
        used = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)]
        if used.size:
            assert any(start <= used.min() and used.max() < end for start, end in spans), "out of bounds"

    def checked_load(self, pointers, mask, *args, **kwargs):
        check(pointers, mask)
        return load(self, pointers, mask, *args, **kwargs)

    def checked_store(self, pointers, values, mask, *args, **kwargs):
        check(pointers, mask)
        return store(self, pointers, values, mask, *args, **kwargs)

    def widened(operand):
        """The interpreter holds bf16 as integers, and would multiply those."""
        if operand.dtype.scalar != tl.bfloat16:
            return operand
        return interpreter.TensorHandle((operand.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    monkeypatch.setattr(builder, "create_masked_load", checked_load)
    monkeypatch.setattr(builder, "create_masked_store", checked_store)
    monkeypatch.setattr(builder, "create_dot", lambda self, a, b, *rest: dot(self, widened(a), widened(b), *rest))
    monkeypatch.setattr(interpreter, "_patch_lang", prepare_once)
    monkeypatch.setattr(Binary, "__call__", launch)
    monkeypatch.setattr(arguments, "address_of", Address)
    monkeypatch.setattr(gpu, "cuda", CUDA)
    monkeypatch.setattr(loading, "cuda", CUDA)
    monkeypatch.setattr(loading, "start_triton", lambda: None)
    monkeypatch.setattr(gpu, "is_on_gpu", lambda tensor: tensor.is_cpu)
    monkeypatch.setattr(cpu, "ISAS", ())
