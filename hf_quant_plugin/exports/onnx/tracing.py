"""Traces a model with a placeholder for each packed layer, and finds the lengths that the trace holds for."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from ...compat.tracing import traceable
from ...log import warn_once
from ...nn.layer import QuantLayer
from .decoder import Decoder
from .encoder import Encoder

DOMAIN = "hf_quant_plugin"
_BATCH, _NEW, _PAST = 2, 3, 5  # all different, and not 0 or 1, or the tracer takes them for constants
_LONGEST_TEXT = 1 << 15  # for an encoder whose config states no limit


class _Call(NamedTuple):
    """The sizes of one call of the graph."""

    batch: int
    new: int
    past: int


def _multiply(name: str, out_features: int, x: Tensor, bias: Tensor | None) -> Tensor:
    shape = (*x.shape[:-1], out_features)
    y = torch.onnx.ops.symbolic(f"{DOMAIN}::multiply", [x], {"layer": name}, dtype=x.dtype, shape=shape, version=1)
    return y if bias is None else y + bias


def _look_up(name: str, width: int, ids: Tensor) -> Tensor:
    shape = (*ids.shape, width)
    op = f"{DOMAIN}::look_up"
    return torch.onnx.ops.symbolic(op, [ids], {"layer": name}, dtype=torch.float32, shape=shape, version=1)


@contextmanager
def _using_placeholders(model: nn.Module) -> Iterator[None]:
    """Makes each packed layer record one node that holds its name. graph.py replaces these with real operators."""
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, QuantLayer)}
    for name, layer in layers.items():
        vars(layer)["multiply"] = partial(_multiply, name, layer.quant.out_features)
        vars(layer)["look_up"] = partial(_look_up, name, layer.quant.in_features)
    yield
    for layer in layers.values():
        del vars(layer)["multiply"], vars(layer)["look_up"]


def summarize_error(error: BaseException) -> str:
    """Returns the first line of the error that started a chain of them."""
    while error.__cause__:
        error = error.__cause__
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}"


def trace(decoder: Decoder) -> ExportedProgram:
    """Raises unless the trace holds for every batch size and every length within the model's context."""
    tokens = decoder.make_tokens(torch.ones((_BATCH, _PAST + _NEW), dtype=torch.int64), _NEW)
    past = decoder.make_past(_BATCH, _PAST)
    shapes = [{0: Dim.AUTO, 1: Dim.AUTO} for _ in tokens], [{0: Dim.AUTO, 2: Dim.AUTO} for _ in past]
    program = _export(decoder, (tokens, past), shapes)
    _check_lengths(program, decoder.context_length)
    return program


def trace_encoder(encoder: Encoder) -> ExportedProgram:
    """The same for an encoder. Images keep their size."""
    inputs = encoder.make_inputs(_BATCH, _NEW + _PAST - 1)
    roles = ("batch", "new")[: 1 + encoder.reads_text]
    program = _export(encoder, (inputs,), ([dict.fromkeys(range(len(roles)), Dim.AUTO) for _ in inputs],))
    traced = _list_inputs(program)
    sizes = {_as_symbol(size): role for tensor in traced for size, role in zip(tensor.shape, roles, strict=False)}
    limit = min(encoder.context_length, _LONGEST_TEXT)
    calls = (call for guard in _list_guards(traced) for call in _find_violations(guard, sizes, limit))
    if call := min((call for call in calls if call.new < limit - 2 or not encoder.reads_text), default=None):
        raise ValueError(
            f"its code takes another path for a batch of {call.batch} with {call.new} tokens each, and a traced "
            "graph holds only one path."
        )
    return program


def _export(wrapper: Decoder | Encoder, inputs: tuple[object, ...], shapes: tuple[object, ...]) -> ExportedProgram:
    try:
        with _using_placeholders(wrapper.model), traceable(wrapper.model):
            return torch.export.export(wrapper, inputs, dynamic_shapes=shapes, strict=False)
    except Exception as error:  # a model's own code can raise anything
        raise ValueError(f"torch.export cannot trace its forward pass ({summarize_error(error)}).") from error


def _list_inputs(program: ExportedProgram) -> list[Any]:
    return [node.meta["val"] for node in program.graph.nodes if node.name in program.graph_signature.user_inputs]


def _list_guards(inputs: Sequence[Any]) -> set[sympy.Basic]:
    shape_env = inputs[0].fake_mode.shape_env
    return {sympy.sympify(shape_env.replace(guard.expr)) for guard in shape_env.guards}


def _as_symbol(size: object) -> sympy.Expr:
    if not isinstance(size, torch.SymInt) or size.node.expr.is_number:
        raise ValueError("its forward pass fixes the batch size or a length when it is traced.")
    return size.node.expr


def _find_violations(guard: sympy.Basic, roles: Mapping[sympy.Expr, str], context_length: int) -> Iterator[_Call]:
    """Gives the calls that fail `guard`. It tries sizes near each number in the guard, and near the context's end."""
    landmarks = {abs(int(number)) for number in guard.atoms(sympy.Integer)} | {context_length, _PAST}
    lengths = {max(2, landmark + step) for landmark in landmarks for step in (-2, -1, 0, 1)}
    batches = lengths if any(roles.get(symbol) == "batch" for symbol in guard.free_symbols) else {_BATCH}
    for batch, new, past in product(batches, lengths, lengths):
        values = {"batch": batch, "new": new, "past": past, "total": past + new}
        if guard.xreplace({size: sympy.Integer(values[role]) for size, role in roles.items()}) == sympy.false:
            yield _Call(batch, new, past)


def _find_roles(inputs: Sequence[Tensor]) -> dict[sympy.Expr, str]:
    """Says what each symbolic size of the traced inputs stands for: "batch", "new", "past" or "total"."""
    roles: dict[sympy.Expr, str] = {}
    for index, tensor in enumerate(inputs):
        is_cache, is_mask = tensor.dim() == 4, index == 1
        length = (tensor.shape[2], "past") if is_cache else (tensor.shape[1], "total" if is_mask else "new")
        for size, role in ((tensor.shape[0], "batch"), length):
            roles[_as_symbol(size)] = role
    return roles


def _check_lengths(program: ExportedProgram, context_length: int) -> None:
    """A trace follows one side of each `if` on a length, and ONNX drops the guards that note this.

    So they are evaluated here. Sizes of 0 and 1 leave no guard; the comparison with torch runs those.
    """
    inputs = _list_inputs(program)
    roles, guards = _find_roles(inputs), _list_guards(inputs)
    violations = [call for guard in guards for call in _find_violations(guard, roles, context_length)]
    if not violations:
        return
    shortest = min(violations, key=lambda call: (call.past + call.new, call))
    if shortest.past + shortest.new <= context_length:
        raise ValueError(
            f"its code takes another path for {shortest.new} new tokens after {shortest.past} in a batch of "
            f"{shortest.batch}, and a traced graph holds only one path."
        )
    warn_once(f"the ONNX graph is not valid past this model's context of {context_length} tokens.")
