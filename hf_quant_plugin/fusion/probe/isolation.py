"""Runs a model's code on made-up values in a thread of its own.

There it is free of the caller's autocast, default device, torch modes and profiler, and its warnings can be told
apart from those of the caller's own calls.
"""

import threading
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import TypeVar

import torch

_THREAD_NAME = "hf_quant_plugin probe"
_Result = TypeVar("_Result")


class _MatchesInProbe(type):
    def __subclasscheck__(cls, subclass: type) -> bool:
        return threading.current_thread().name == _THREAD_NAME


class _ProbeWarning(Warning, metaclass=_MatchesInProbe):
    """Matches every warning of a probe's thread. `warnings.catch_warnings` would silence other threads too."""


_IGNORE_PROBES = ("ignore", None, _ProbeWarning, None, 0)


def run_isolated(function: Callable[[], _Result]) -> _Result:
    """Returns what `function` returns, or raises what it raises. Gradients are off, and warnings are dropped."""
    result: Future[_Result] = Future()

    def run() -> None:
        try:
            with torch.no_grad():
                result.set_result(function())
        except BaseException as error:
            result.set_exception(error)

    thread = threading.Thread(target=run, name=_THREAD_NAME, daemon=True)
    filters: list[object] = warnings.filters  # type: ignore[assignment]
    filters.insert(0, _IGNORE_PROBES)
    try:
        thread.start()
        thread.join()
    finally:
        with suppress(ValueError):  # another thread has reset the filters
            filters.remove(_IGNORE_PROBES)
    return result.result()
