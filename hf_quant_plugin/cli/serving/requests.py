"""transformers checks the names of a request's fields. A value of the wrong kind would be a server error."""

import json
from collections.abc import Callable
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, Json, ValidationError


class _Part(BaseModel):
    type: str


class _Message(BaseModel):
    role: str
    content: str | list[_Part] | None = None


class _Request(BaseModel):
    model_config = ConfigDict(strict=True)

    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: str | list[str] | None = None
    generation_config: Json[dict[str, Any]] | None = None


class _Chat(_Request):
    messages: list[_Message] = Field(min_length=1)


def validate(original: Callable[..., None], handler: Any, body: dict[str, Any]) -> None:
    """Checks a request, and completes it in place. The server answers a `ValueError` with status 400."""
    original(handler, body)
    is_chat = "messages" in getattr(handler._valid_params_class, "__annotations__", ())
    try:
        request = (_Chat if is_chat else _Request).model_validate(body)
    except ValidationError as error:
        faults = (f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors()[:3])
        raise ValueError("; ".join(faults)) from error
    if request.temperature:  # transformers would ignore it for a model that is greedy by default
        body["generation_config"] = json.dumps({"do_sample": True, **(request.generation_config or {})})
