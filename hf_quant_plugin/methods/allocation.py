"""Spends a budget of bits where each one lowers the loss the most."""

import heapq
from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Option(NamedTuple):
    size: int  # stored bits
    loss: float


def allocate(units: Sequence[Mapping[int, Option]], budget: float) -> list[int]:
    """Chooses a width for each unit. All start at their narrowest, then the best upgrade that fits is taken."""
    chosen = [min(options) for options in units]
    left = budget - sum(options[bits].size for options, bits in zip(units, chosen, strict=True))
    upgrades: list[tuple[float, int]] = []

    def offer(unit: int) -> None:
        if wider := units[unit].get(chosen[unit] + 1):
            now = units[unit][chosen[unit]]
            heapq.heappush(upgrades, ((wider.loss - now.loss) / max(wider.size - now.size, 1), unit))

    for unit in range(len(units)):
        offer(unit)
    while upgrades:
        _, unit = heapq.heappop(upgrades)
        cost = units[unit][chosen[unit] + 1].size - units[unit][chosen[unit]].size
        if cost <= left:
            left -= cost
            chosen[unit] += 1
            offer(unit)
    return chosen
