"""Traces a decoder with a placeholder for each packed layer, and finds the lengths that the trace holds for."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import product
from typing import Any

import sympy
import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from ...compat.tracing import traceable
from ...log import warn_once
from ...nn.layer import QuantLayer
from .decoder import Decoder

DOMAIN = "hf_quant_plugin"
_BATCH, _NEW, _PAST = 2, 3, 5  # all different, and not 0 or 1, or the tracer takes them for constants


def _multiply(name: str, out_features: int, x: Tensor, bias: Tensor | None) -> Tensor:
    shape = (*x.shape[:-1], out_features)
    y = torch.onnx.ops.symbolic(f"{DOMAIN}::multiply", [x], {"layer": name}, dtype=x.dtype, shape=shape, version=1)
    return y if bias is None else y + bias


def _look_up(name: str, width: int, ids: Tensor) -> Tensor:
    shape = (*ids.shape, width)
    op = f"{DOMAIN}::look_up"
    return torch.onnx.ops.symbolic(op, [ids], {"layer": name}, dtype=torch.float32, shape=shape, version=1)


@contextmanager
def _placeholders(model: nn.Module) -> Iterator[None]:
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, QuantLayer)}
    for name, layer in layers.items():
        vars(layer)["multiply"] = partial(_multiply, name, layer.quant.out_features)
        vars(layer)["look_up"] = partial(_look_up, name, layer.quant.in_features)
    yield
    for layer in layers.values():
        del vars(layer)["multiply"], vars(layer)["look_up"]


def first_line(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}"


def trace(decoder: Decoder) -> ExportedProgram:
    tokens = decoder.tokens(torch.ones((_BATCH, _PAST + _NEW), dtype=torch.int64), _NEW)
    past = decoder.past(_BATCH, _PAST)
    shapes = [{0: Dim.AUTO, 1: Dim.AUTO} for _ in tokens], [{0: Dim.AUTO, 2: Dim.AUTO} for _ in past]
    try:
        with _placeholders(decoder.model), traceable(decoder.model):
            program = torch.export.export(decoder, (tokens, past), dynamic_shapes=shapes, strict=False)
    except Exception as error:  # a model's own code can raise anything
        raise ValueError(f"torch.export cannot trace its forward pass ({first_line(error)}).") from error
    _check_lengths(program, decoder.context)
    return program


def _broken(guard: Any, sizes: dict[Any, str], context: int) -> Iterator[tuple[int, int, int]]:
    """Each `(batch, new, past)` that fails `guard`, of those near a number in it or near the end of the context."""
    marks = {abs(int(number)) for number in guard.atoms(sympy.Integer)} | {context, _PAST}
    lengths = {max(2, mark + step) for mark in marks for step in (-2, -1, 0, 1)}
    batches = lengths if any(sizes.get(symbol) == "batch" for symbol in guard.free_symbols) else {_BATCH}
    for batch, new, past in product(batches, lengths, lengths):
        values = {"batch": batch, "new": new, "past": past, "total": past + new}
        if guard.xreplace({size: sympy.Integer(values[role]) for size, role in sizes.items()}) == sympy.false:
            yield batch, new, past


def _check_lengths(program: ExportedProgram, context: int) -> None:
    """A trace follows one side of each `if` on a length, and ONNX drops the guards that note this.

    So they are evaluated here. Sizes of 0 and 1 leave no guard; the comparison with torch runs those.
    """
    inputs = [node.meta["val"] for node in program.graph.nodes if node.name in program.graph_signature.user_inputs]
    sizes: dict[Any, str] = {}
    for index, tensor in enumerate(inputs):
        length = (tensor.shape[2], "past") if tensor.dim() == 4 else (tensor.shape[1], "total" if index == 1 else "new")
        for size, role in ((tensor.shape[0], "batch"), length):
            if not isinstance(size, torch.SymInt) or size.node.expr.is_number:
                raise ValueError("its forward pass fixes the batch size or a length when it is traced.")
            sizes[size.node.expr] = role
    shape_env = inputs[0].fake_mode.shape_env
    guards = {sympy.sympify(shape_env.replace(guard.expr)) for guard in shape_env.guards}
    if broken := [case for guard in guards for case in _broken(guard, sizes, context)]:
        batch, new, past = min(broken, key=lambda case: (case[1] + case[2], case))
        if past + new <= context:
            raise ValueError(
                f"its code takes another path for {new} new tokens after {past} in a batch of {batch}, "
                "and a traced graph holds only one path."
            )
        warn_once(f"the ONNX graph is not valid past this model's context of {context} tokens.")
