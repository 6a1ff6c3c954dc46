"""Errors in the shape that OpenAI's clients read."""

from __future__ import annotations

import json
from typing import Any

from starlette.responses import Response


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
