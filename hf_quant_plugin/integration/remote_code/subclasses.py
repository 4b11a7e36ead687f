"""Makes the subclasses that carry the repairs, so that a model's own class is never changed."""

from collections.abc import Callable, Mapping, Sequence


def make_subclass(
    original: type,
    repair: Callable[[type], type],
    *,
    before: Sequence[type],
    after: Sequence[type],
    members: Mapping[str, object],
) -> type:
    """A subclass under the same name and module, so that saving still finds the original's source.

    Args:
        repair: The function that makes this subclass from `original`. Unpickling calls it.
        before: Mixins whose methods run ahead of the original's.
        after: Classes that the original's `super()` reaches, or that only fill gaps.
        members: Attributes of the subclass itself.
    """

    def reduce(self: object, protocol: int) -> tuple[object, ...]:
        state = self.__getstate__() if hasattr(self, "__getstate__") else vars(self)
        return _make_blank, (repair, original), state  # pickle cannot find this class by its name

    identity = {"__module__": original.__module__, "__doc__": original.__doc__, "_original_class": original}
    return type(original.__name__, (*before, original, *after), {**identity, "__reduce_ex__": reduce, **members})


def original_class(cls: type) -> type:
    """The class that a repaired class was made from. Any other class is its own original."""
    return vars(cls).get("_original_class", cls)


def _make_blank(repair: Callable[[type], type], original: type) -> object:
    return object.__new__(repair(original))
