"""Runs all the blocks of a model in one native call, while the model's own loop still calls them one by one.

In one pass, a block that is given the last block's output and the same other arguments is linked to it. In later
passes, the first block runs the whole chain ahead. Each later block then only checks that its call is the expected one,
commits its keys to the cache, and returns its output. If the call is another, the work ahead is dropped.
"""

import threading
import weakref
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter, is_
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...kernels.cpu.program import AttentionInputs, Program
from ..calls import Slots
from ..dependencies import Dependencies
from .attention import Reservation
from .guard import Guard
from .operands import Operands
from .program import BoundProgram
from .runner import DECLINED

# With more rows, Python's share of the time is small, and the outputs of all the blocks would take much memory.
MOST_ROWS = 64
_MOST_MISSES = 2
_get_version = attrgetter("_version")


class Link:
    """A block's place in a chain, for one kind of call. It is dropped with the block's guard."""

    def __init__(self, module: nn.Module, program: BoundProgram, guard: Guard, dependencies: Dependencies) -> None:
        self.module, self.program, self.guard, self.dependencies = weakref.ref(module), program, guard, dependencies
        self.next: weakref.ref[Link] | None = None
        self.misses = 0  # how often the next block was run ahead in vain
        self.chain: _Chain | None = None


def _is_watched(module: nn.Module) -> bool:
    """Whether other code than the model's runs around this block, and might change the next."""
    return bool(module._forward_hooks or module._forward_pre_hooks) or module.training or "forward" in vars(module)


class _Chain:
    """Linked blocks as one program with one guard. It refers to them weakly, so that a deleted block is freed."""

    def __init__(self, members: Sequence[tuple[nn.Module, Link]]) -> None:
        modules, links = zip(*members, strict=True)
        head = weakref.ref(links[0])

        def drop(_: object) -> None:
            if link := head():
                link.chain = None

        self.modules = [weakref.ref(each, drop) for each in modules]
        self.links = [weakref.ref(each, drop) for each in links]
        self.programs = [link.program for link in links]
        self.program = Program(step for each in self.programs if each.whole for step in each.whole.steps)
        self.guard = Guard(modules, watches_own_hooks=True)
        self.dependencies = list({id(link.dependencies): link.dependencies for link in links}.values())

    def holds(self, modules: Sequence[Any]) -> bool:
        return None not in modules and self.guard.holds(modules) and all(each.hold() for each in self.dependencies)


def _make_chain(head: Link) -> _Chain | None:
    members: dict[nn.Module, Link] = {}
    link: Link | None = head
    while link and (module := link.module()) is not None and module not in members:
        if _is_watched(module) or not link.guard.holds([module]) or not link.dependencies.hold():
            break
        members[module] = link
        link = link.next() if link.next else None
    return _Chain(list(members.items())) if len(members) > 1 else None


class _Ahead(NamedTuple):
    """A block that has run, and has yet to be called."""

    module: nn.Module
    program: BoundProgram
    link: "weakref.ref[Link]"
    output: Tensor
    reservations: list[Reservation]


class _Untouched:
    """Tells whether some tensors were changed in place. Those of inference mode do not count their changes."""

    def __init__(self, values: Iterable[object]) -> None:
        flat = [each for value in values for each in (value if type(value) is tuple else (value,))]
        tensors = [each for each in flat if type(each) is Tensor]
        self._counted = [each for each in tensors if not each.is_inference()]
        self._versions = list(map(_get_version, self._counted))
        self._uncounted = [each for each in tensors if each.is_inference()]
        self._copies = [each.clone() for each in self._uncounted]

    def holds(self) -> bool:
        is_same = list(map(_get_version, self._counted)) == self._versions
        return is_same and all(map(torch.equal, self._uncounted, self._copies))


@dataclass
class Pass:
    """One forward pass of the module that loops over the blocks."""

    last: Link | None = None  # the block that returned last, and the call that the next must get to follow it
    expected: Slots = field(default_factory=dict)
    positional: int = 0
    keywords: list[str] = field(default_factory=list)
    head: Link | None = None  # the first of the blocks that have followed one another
    ahead: deque[_Ahead] = field(default_factory=deque)
    untouched: _Untouched | None = None

    def take(self, module: nn.Module, args: tuple[object, ...], kwargs: Slots) -> object:
        """Returns the result of a block that has run ahead, or `DECLINED`."""
        block, expected = self.ahead[0], self.expected
        is_expected = (
            module is block.module
            and len(args) == self.positional
            and list(kwargs) == self.keywords
            and all(map(is_, (*args, *kwargs.values()), expected.values()))
            and self.untouched is not None
            and self.untouched.holds()
        )
        tokens = block.output.shape[1]
        if not is_expected or not all(layer.can_commit(window, tokens) for layer, window in block.reservations):
            self.drop_work_ahead()
            return DECLINED
        return self._hand_out()

    def drop_work_ahead(self) -> None:
        """The chain is cut after the last block that was called as expected."""
        if self.ahead and self.last and self.head:
            self.last.next, self.head.chain = None, None
            self.last.misses += 1
        self.ahead.clear()
        self.last = self.head = None

    def run(self, link: Link, call: Slots, positional: int) -> object:
        """Runs a block that has not run ahead, together with those that are linked after it."""
        hidden_name, module = link.program.hidden_name, link.module()
        x = call[hidden_name]
        if module is None or not 0 < x.shape[0] * x.shape[1] <= MOST_ROWS or _is_watched(module):
            self.last = None
            return link.program({**call, "<self>": module})
        self._learn(link, call, positional)
        self.expected, self.positional, self.keywords = call, positional, list(call)[positional:]
        if link.next and self._run_chain(link, x):
            self.head = link
            return self._hand_out()
        slots = {**call, "<self>": module}
        result = link.program(slots)
        self.last, call[hidden_name] = None if result is DECLINED else link, slots.get("<output>")
        return result

    def _learn(self, link: Link, call: Slots, positional: int) -> None:
        last, expected = self.last, self.expected
        is_same_call = positional == self.positional and list(call) == list(expected)
        if not (last and self.head and is_same_call and all(map(is_, call.values(), expected.values()))):
            self.head = link
        elif last.misses < _MOST_MISSES and not (last.next and last.next() is link):
            last.next, self.head.chain = weakref.ref(link), None

    def _run_chain(self, head: Link, x: Tensor) -> bool:
        chain = head.chain
        modules = [each() for each in chain.modules] if chain else []
        if chain is None or not chain.holds(modules):
            if (chain := _make_chain(head)) is not None:
                modules = [each() for each in chain.modules]
            head.chain = chain
        if chain is None:
            return False
        try:
            if (found := _find_rows(chain.programs, x, dict(self.expected))) is None:
                return False
            with torch.inference_mode(False):  # so that the outputs count their changes
                stacked = torch.empty((len(modules), *x.shape), dtype=x.dtype, device="cpu")
                outputs = list(stacked.unbind())
            chain.program.run(x, stacked, found[0])
        except ValueError:  # each block by itself says why
            return False
        outputs[-1] = outputs[-1].clone()  # it may be kept for long, and should not keep the others
        self.untouched = _Untouched([stacked, *(each for each in self.expected.values() if each is not x)])
        self.ahead.extend(map(_Ahead, modules, chain.programs, chain.links, outputs, found[1]))  # type: ignore[arg-type]
        return True

    def _hand_out(self) -> object:
        _, program, link, output, reservations = self.ahead.popleft()
        for layer, window in reservations:
            layer.commit(window, output.shape[1])
        self.last, self.expected[program.hidden_name] = link(), output
        return program.fill_result({**self.expected, "<output>": output})


def _find_rows(
    programs: Sequence[BoundProgram], x: Tensor, slots: Slots
) -> tuple[tuple[AttentionInputs, ...], list[list[Reservation]]] | None:
    """Returns the inputs of all the attention steps, and each block's reservations."""
    inputs: list[AttentionInputs] = []
    reservations = []
    operands: dict[int, list[Operands]] = {}  # blocks that share a plan share these
    for program in programs:
        if (key := id(program.plan)) not in operands:
            operands[key] = [each.operands.read(x, slots) for each in program.attentions]
        if (found := program.find_rows(x, operands[key], slots)) is None:
            return None
        inputs += found[0]
        reservations.append(found[1])
    layers = [id(each.layer) for own in reservations for each in own]
    return (tuple(inputs), reservations) if len(set(layers)) == len(layers) else None


class _Current(threading.local):
    forward_pass: Pass | None = None


current = _Current()


def begin_pass(*_: object) -> None:
    """A forward pre-hook of the module that loops over the blocks. Outside its forward, no block runs ahead."""
    if not torch.compiler.is_compiling():
        current.forward_pass = Pass()


def end_pass(*_: object) -> None:
    if not torch.compiler.is_compiling() and (finished := current.forward_pass):
        finished.drop_work_ahead()
        current.forward_pass = None
