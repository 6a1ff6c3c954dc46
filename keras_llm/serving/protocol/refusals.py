"""Errors, in the shapes that OpenAI's and Anthropic's clients read."""

import json
from typing import Any

from starlette.responses import Response

Json = dict[str, Any]
OVERFLOW = "context_length_exceeded"
_KINDS = {401: "authentication_error", 429: "rate_limit_error"}
_OPENAIS = _KINDS | {500: "server_error"}
_ANTHROPICS = _KINDS | {403: "permission_error", 404: "not_found_error", 500: "api_error"}
_ANTHROPICS |= {413: "request_too_large"}


class Refusal(Exception):
    def __init__(
        self, message: str, status: int = 400, param: str | None = None, code: str | None = None
    ) -> None:
        self.message, self.status, self.param, self.code = message[:1000], status, param, code

    def for_openai(self) -> Json:
        own = {"message": self.message, "param": self.param, "code": self.code}
        return {"error": own | {"type": _OPENAIS.get(self.status, "invalid_request_error")}}

    def for_anthropic(self) -> Json:
        kind = _ANTHROPICS.get(self.status, "invalid_request_error")
        error: Json = {"type": kind, "message": self.message}
        if self.param == "thread":  # its SDK then sends the whole conversation
            error["details"] = {"error_code": "thread_unsupported_request"}
        return {"type": "error", "error": error}

    def response(self, path: str) -> Response:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
        body = self.for_anthropic() if path.startswith("/v1/messages") else self.for_openai()
        return as_json(body, self.status, headers.get(self.status))


class TooLong(Refusal):
    """Clients know it by its code or its very words, and then shorten the conversation.

    `size` is a number, and then its unit.
    """

    def __init__(self, size: str, context: int, param: str | None = None) -> None:
        message = f"The prompt is too long: {size}, which exceeds the context window of {context}."
        super().__init__(message, param=param, code=OVERFLOW)
        self.size, self.context = size, context

    def for_anthropic(self) -> Json:
        count = next(int(word) for word in self.size.split() if word.isdecimal())
        tokens = max(count // 4, self.context) if "characters" in self.size else count
        said = f"prompt is too long: {tokens} tokens > {self.context - 1} maximum"
        return Refusal(f"{said}, by its {self.size}." if tokens != count else said).for_anthropic()


def at_field(name: str, problem: str) -> Refusal:
    ending = "" if problem.endswith((".", "?")) else "."
    return Refusal(f"{name[:200] or 'The body'}: {problem}{ending}", param=name[:200] or None)


def as_json(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """In ASCII, because an error may quote half of a surrogate pair."""
    return Response(json.dumps(value), status, headers, "application/json")
