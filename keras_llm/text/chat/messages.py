"""The shape of a message and of a tool call."""

from collections.abc import Mapping, Sequence
from typing import Any


def checked(messages: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Validate the messages, drop null fields, and copy reasoning to the keys templates read."""
    example = '{"role": "user", "content": "Hi"}'
    if not isinstance(messages, list | tuple) or not messages:
        raise ValueError(f"A conversation is a list of one or more messages such as {example}.")
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or not (
            "role" in message and ("content" in message or "tool_calls" in message)
        ):
            raise ValueError(f"Message {index} needs a role and a content, as in {example}.")
    return [_completed({k: v for k, v in m.items() if v is not None}) for m in messages]


def _completed(message: dict[str, Any]) -> dict[str, Any]:
    for name in ("reasoning_content", "thinking", "reasoning"):
        if name in message:
            return {"thinking": message[name], **message, "reasoning_content": message[name]}
    return message


def function_of(call: Mapping[str, Any]) -> Any:
    """A tool call has its name and arguments under "function", or at its top."""
    return call.get("function") or call


def with_function(call: Mapping[str, Any], **changes: Any) -> dict[str, Any]:
    changed = {**function_of(call), **changes}
    return {**call, "function": changed} if call.get("function") else changed
