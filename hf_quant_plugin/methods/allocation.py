"""Spends a budget of bits where each one lowers the loss the most."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple


class Option(NamedTuple):
    size: int  # stored bits
    loss: float


def allocate(units: Sequence[Sequence[Option]], budget: float) -> list[int]:
    """Returns the index of an option for each unit. Each unit lists its options from the smallest.

    All start at their first, and then the upgrade that gains the most for its size is taken, while any fits.
    """
    chosen = [0] * len(units)
    left = budget - sum(options[0].size for options in units)
    upgrades: list[tuple[float, int, int]] = []

    def offer(unit: int) -> None:
        now = units[unit][chosen[unit]]
        offers = [
            ((option.loss - now.loss) / max(option.size - now.size, 1), unit, index)
            for index, option in enumerate(units[unit])
            if index > chosen[unit] and option.size - now.size <= left
        ]
        if offers:
            heapq.heappush(upgrades, min(offers))

    for unit in range(len(units)):
        offer(unit)
    while upgrades:
        _, unit, index = heapq.heappop(upgrades)
        cost = units[unit][index].size - units[unit][chosen[unit]].size
        if cost <= left:
            left -= cost
            chosen[unit] = index
        offer(unit)
    return chosen
