"""What a plan becomes once it is bound to a module."""

from collections.abc import Callable

from ..calls import Slots

# Takes a call's arguments, and returns the module's result or `DECLINED`.
Runner = Callable[[Slots], object]
# A runner returns this, before it has changed anything, when the call must go to the original forward after all.
DECLINED = object()
