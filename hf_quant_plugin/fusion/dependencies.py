"""The functions and constants on which the outcome of a probe rests."""

from dataclasses import dataclass, field
from itertools import repeat

ABSENT = object()
_ALWAYS_ABSENT = repeat(ABSENT)


@dataclass(frozen=True)
class Dependencies:
    """Names that a module's code looked up when it was probed, and the values that they had then.

    A name is either an attribute of an owner, such as a class, or a key of a namespace, such as a file's globals.
    They are kept as parallel lists, since they are checked in C for each block and token.
    """

    owners: list[object] = field(default_factory=list)
    attributes: list[str] = field(default_factory=list)
    namespaces: list[dict[str, object]] = field(default_factory=list)
    keys: list[str] = field(default_factory=list)
    values: list[object] = field(default_factory=list)  # of the attributes, and then of the keys

    def hold(self) -> bool:
        """Whether every name still has the value that it had."""
        try:
            return [
                *map(getattr, self.owners, self.attributes, _ALWAYS_ABSENT),
                *map(dict.get, self.namespaces, self.keys, _ALWAYS_ABSENT),
            ] == self.values
        except (RuntimeError, TypeError, ValueError):  # == met a new tensor or array
            return False
