"""What the server takes at most, and how it refuses."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

from starlette.responses import Response

BODY_BYTES, BODY_SECONDS = 4 * 2**20, 30
NESTING = 64
CHOICES = 16
TOP_LOGPROBS = 20
STOPS, STOP_LENGTH = 16, 256
TOOLS = 128
EMBEDDED_TEXTS = 2048
DRAIN_SECONDS = 120


@dataclass(frozen=True)
class Limits:
    """Those that the operator chooses.

    Attributes:
        context: Tokens of a prompt and its reply.
        slots: Rows in one step.
        queue: Rows that may wait besides.
    """

    context: int
    slots: int
    queue: int


class Refusal(Exception):
    def __init__(
        self, message: str, status: int = 400, param: str | None = None, code: str | None = None
    ) -> None:
        self.message, self.status, self.param, self.code = message, status, param, code

    def body(self) -> dict[str, Any]:
        kinds = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}
        kind = kinds.get(self.status, "invalid_request_error")
        own = {"message": self.message[:1000], "param": self.param, "code": self.code}
        return {"error": own | {"type": kind}}

    def response(self) -> Response:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
        return as_json(self.body(), self.status, headers.get(self.status))


def too_long(size: str, context: int) -> Refusal:
    # LangChain knows an overflow by the first four words.
    message = f"The prompt is too long: {size}, and the context holds {context} tokens in all."
    return Refusal(message, code="context_length_exceeded")


def as_json(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """In ASCII, because an error may quote half of a surrogate pair."""
    return Response(json.dumps(value), status, headers, "application/json")
