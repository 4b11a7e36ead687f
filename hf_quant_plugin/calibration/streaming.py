"""Runs a whole model on a device that may hold neither all its blocks nor all their activations."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..kernels.resident import to_stream
from ..log import warn_once
from ..nn.convert import LINEAR_KINDS
from ..nn.layer import QuantLayer
from ..structure.blocks import candidate_blocks
from ..structure.nested import copy_back, leaves, map_leaves
from .placement import visiting
from .replay import Arguments, Forward, intercepting
from .workspace import Workspace


def _blocks_of(model: nn.Module) -> dict[str, nn.Module]:
    return candidate_blocks(model, {module for module in model.modules() if isinstance(module, LINEAR_KINDS)})


def choose_visitors(model: nn.Module, room: float, bytes_per_float: float) -> set[nn.Module]:
    """Returns the last blocks, as many as must stay on the host for the rest of the model to fit in `room` bytes."""

    def size(module: nn.Module) -> float:
        return sum(p.numel() * bytes_per_float if p.is_floating_point() else p.nbytes for p in module.parameters())

    excess, visitors = size(model) - room, set()
    for block in reversed(_blocks_of(model).values()):
        if excess > 0:
            excess -= size(block)
            visitors.add(block)
    if visitors:
        warn_once(
            "the whole model does not fit on the GPU, so some blocks are copied there for each call, which is slow."
        )
    return visitors


@contextmanager
def streaming(model: nn.Module, visitors: Collection[nn.Module], workspace: Workspace) -> Iterator[None]:
    """Brings each of `visitors` to the device for the length of a call. The rest of the model must be there."""
    blocks = _blocks_of(model) if visitors or workspace.limits.recomputes else {}
    packed = {each for block in visitors for each in block.modules() if isinstance(each, QuantLayer)}
    tiled = [layer for layer in packed if layer.resident().is_tiled]
    for layer in tiled:  # once, and not on every visit
        layer.swap_data(to_stream(layer.stored()).tensors())
    try:
        with intercepting(blocks, partial(_call_block, blocks, visitors, workspace)):
            yield
    finally:
        for layer in tiled:
            layer.store(layer.stored())


def _call_block(
    blocks: Mapping[str, nn.Module],
    visitors: Collection[nn.Module],
    workspace: Workspace,
    name: str,
    forward: Forward,
    /,
    *args: object,
    **kwargs: object,
) -> object:
    def call(arguments: Arguments) -> object:
        with visiting(blocks[name], workspace.device) if blocks[name] in visitors else nullcontext():
            return forward(*arguments.args, **arguments.kwargs)

    arguments = Arguments(args, kwargs)
    return _call_recomputing(call, arguments) if torch.is_grad_enabled() else call(arguments)


def _call_recomputing(call: Callable[[Arguments], object], arguments: Arguments) -> object:
    """Calls a block without gradients, and again with them when the backward pass reaches it.

    Only its arguments are kept in between. It may write to those, so each call gets copies.
    """
    snapshot, tensors = map_leaves(arguments, lambda tensor: tensor), leaves(arguments)
    first_call: list[tuple[object, Arguments, list[Tensor], list[Tensor]]] = []

    def run(*given: Tensor) -> tuple[Tensor, ...]:
        copies = [tensor.clone() for tensor in given]
        remaining = iter(copies)
        copied = map_leaves(snapshot, lambda _: next(remaining))
        result = call(copied)
        # What it leaves in a container for later blocks, such as shared keys, is an output too.
        unchanged = {id(tensor) for tensor in copies if not tensor._version}
        made = list({id(tensor): tensor for tensor in leaves((result, copied)) if id(tensor) not in unchanged}.values())
        if not torch.is_grad_enabled():
            first_call.append((result, copied, copies, made))
        return tuple(made)

    inputs = list(tensors)
    hidden = next(place for place, tensor in enumerate(tensors) if tensor.is_floating_point())
    if not inputs[hidden].requires_grad:  # or no gradient would reach the block's own layers
        inputs[hidden] = inputs[hidden].detach().requires_grad_()
    outputs = checkpoint(run, *inputs, use_reentrant=True, preserve_rng_state=False)
    result, copied, copies, made = first_call.pop()
    # autograd forbids a write to some outputs of a checkpoint, and the model's code may make one.
    for_model = dict(zip(map(id, (*copies, *made)), (*tensors, *map(torch.clone, outputs)), strict=True))
    copy_back(arguments, copied, lambda tensor: for_model[id(tensor)])
    return map_leaves(result, lambda tensor: for_model[id(tensor)])
