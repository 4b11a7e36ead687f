"""Explains the Hub's errors, and tries a request again where the Hub's client has not."""

import errno
import json
import re
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from huggingface_hub.errors import OfflineModeIsEnabled

from .console import say

T = TypeVar("T")

LOG_IN = "`hf auth login` with a token that can write, or set HF_TOKEN."
_WAITS = (1, 4, 15, 60)  # seconds before each further try
_LONGEST_WAIT = 600
# A timeout, a branch that has moved since it was read, and the rate limit.
_TRANSIENT_STATUSES = (408, 412, 429)
# As in `RateLimit: "api";r=0;t=55`: no requests remain for 55 seconds.
_LIMIT_RESET = re.compile(r"\br\s*=\s*0\s*;\s*t\s*=\s*(\d+)")
_QUOTA = re.compile("quota|storage", re.IGNORECASE)
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.EROFS)
_LOCAL_ERRORS = (
    *(ValueError, TypeError, LookupError, AttributeError, ImportError, MemoryError),
    *(FileNotFoundError, FileExistsError, PermissionError, OfflineModeIsEnabled),
)


@dataclass(frozen=True)
class _Fault:
    """What went wrong with a request. Its HTTP library, and so the class of its error, depends on the release."""

    description: str
    status: int | None = None
    headers: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def from_error(cls, error: Exception) -> "_Fault":
        if isinstance(error, json.JSONDecodeError):  # the client parses some answers before it reads their status
            page = " ".join(re.sub(r"<[^<>]*>", " ", error.doc[:2000]).split())
            return cls(f"an answer that is not JSON: {page:.100}")
        responses = (getattr(each, "response", None) for each in _walk_causes(error))
        response = next((each for each in responses if each is not None), None)
        if response is None:
            return cls(f"the connection failed: {error}")
        status = response.status_code
        description = "its rate limit" if status == 429 else f"error {status}"
        if text := next(filter(None, (getattr(each, "server_message", None) for each in _walk_causes(error))), None):
            description += f": {' '.join(text.split()):.500}"
        return cls(description, status, response.headers)

    @property
    def is_transient(self) -> bool:
        return self.status is None or self.status >= 500 or self.status in _TRANSIENT_STATUSES

    @property
    def asked_wait(self) -> int | None:
        """The seconds that the server says to wait, if it does."""
        if self.status == 429 and (reset := _LIMIT_RESET.search(self.headers.get("RateLimit", ""))):
            return int(reset[1]) + 1  # it is rounded down
        seconds = self.headers.get("Retry-After", "")
        return int(seconds) if seconds.isdecimal() else None


def call_hub(request: Callable[[], T], repository: str) -> T:
    """Makes a request, and waits out a rate limit, a fault of the server's or a lost connection.

    The client does that itself for some requests, but not for a commit, and older releases do it for few.
    Where it has tried and given up, so does this.
    """
    waits = iter(_WAITS)
    while True:
        try:
            return request()
        except Exception as error:
            if _is_local(error):
                raise
            fault = _Fault.from_error(error)
            if fault.status in (401, 403):
                raise PermissionError(_explain_refusal(fault, repository)) from error
            if not fault.is_transient:
                raise
            usual_wait = next(waits, None)
            wait = fault.asked_wait or usual_wait or 0
            if usual_wait is None or wait > _LONGEST_WAIT or _was_retried_by_client(error):
                when = f"in {wait} s" if fault.asked_wait else "later"
                raise ConnectionError(
                    f"Gave up on the Hub ({fault.description}). Run the same command {when}."
                ) from error
            say(f"The Hub did not take the request ({fault.description}). Trying again in {wait} s.")
            time.sleep(wait)


def _is_local(error: Exception) -> bool:
    """Whether an error comes from this machine, a check of ours or a bug, so that waiting would not help."""
    if isinstance(error, OSError) and error.errno in _DISK_ERRORS:
        return True
    return isinstance(error, _LOCAL_ERRORS) and not isinstance(error, json.JSONDecodeError)


def _explain_refusal(fault: _Fault, repository: str) -> str:
    if fault.status == 401:
        return f"The Hub refused your token for {repository} ({fault.description}). Run {LOG_IN}"
    if _QUOTA.search(fault.description):
        advice = "Free some storage on the Hub, and run the same command."
    else:
        advice = f"If it has refused your token, run {LOG_IN}"
    return f"The Hub refused a request for {repository} ({fault.description}). {advice}"


def _was_retried_by_client(error: Exception) -> bool:
    frames = (frame for each in _walk_causes(error) for frame, _ in traceback.walk_tb(each.__traceback__))
    return any(frame.f_code.co_name == "http_backoff" for frame in frames)


def _walk_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
