"""What a plan becomes once it is bound to a module."""

from collections.abc import Callable

from ...log import warn_once
from ..calls import Slots

# Takes a call's arguments, and returns the module's result or `DECLINED`.
Runner = Callable[[Slots], object]
# A runner returns this, before it has changed anything, when the call must go to the original forward after all.
DECLINED = object()


def decline(reason: object) -> object:
    """Returns `DECLINED`, and tells users once why a call that they may expect to be fast is not."""
    warn_once(f"some calls run unfused, which is slower, as {reason}.")
    return DECLINED
