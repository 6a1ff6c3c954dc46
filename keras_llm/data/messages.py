"""Checks the messages of a row, and gives them the form that chat templates take."""

import contextlib
import json
from collections.abc import Mapping
from typing import Any

from keras_llm.text.chat.conversation import OPTIONS
from keras_llm.text.chat.messages import function_of
from keras_llm.text.chat.parts import as_text, is_image, is_text, refuse_other_modalities

_SPEAKERS = {"human": "user", "observation": "tool", "function_response": "tool"}  # ShareGPT's
_SPEAKERS |= dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model"), "assistant")


def _normalized(message: Any) -> Any:
    """Normalise a message: drop nulls, convert ShareGPT's `from` and `value`, and join text."""
    if not isinstance(message, Mapping):
        return message
    found = {name: value for name, value in message.items() if value is not None}
    if "from" in found and "role" not in found:
        speaker, found["content"] = str(found.pop("from")), found.pop("value", None)
        found["role"] = _SPEAKERS.get(speaker, speaker)
        with contextlib.suppress(json.JSONDecodeError, RecursionError, TypeError):
            if speaker == "function_call":
                calls = (
                    parsed if isinstance(parsed := json.loads(found["content"]), list) else [parsed]
                )
                listed = [{"type": "function", "function": call} for call in calls]
                found |= {"role": "assistant", "content": "", "tool_calls": listed}
    if "content" in found:
        found["content"] = as_text(found["content"])
    return found


def as_messages(where: str, name: str, messages: Any) -> list[Any]:
    if not isinstance(messages, list | tuple) or not messages:
        raise ValueError(f"{where}: {name} must be a list of one or more messages.")
    messages = list(map(_normalized, messages))
    roles = ("system", "developer", "user", "assistant", "tool")
    for index, message in enumerate(messages):
        if (role := message.get("role") if isinstance(message, Mapping) else None) not in roles:
            found = "" if role is None else f" It has {role!r:.40}."
            raise ValueError(
                f"{where}: {name}[{index}] needs a role, one of {', '.join(roles)}.{found}"
            )
        content, calls = message.get("content"), message.get("tool_calls")
        if message.get("function_call") and not calls:
            raise ValueError(
                f"{where}: {name}[{index}] has a function_call. Give it in tool_calls."
            )
        if isinstance(content, list):
            _check_parts(f"{where}: {name}[{index}]", content, message["role"])
        elif not isinstance(content, str) and not calls:
            raise ValueError(f"{where}: {name}[{index}] needs a string as its content.")
        if calls and not (isinstance(calls, list | tuple) and all(map(_is_call, calls))):
            raise ValueError(f"{where}: {name}[{index}] needs tool_calls to list named functions.")
        if message.get("weight") not in (None, 0, 1):
            raise ValueError(f"{where}: {name}[{index}] needs a weight of 0 or 1.")
    return messages


def _check_parts(where: str, content: list[Any], role: str) -> None:
    for part in content:
        try:
            refuse_other_modalities(part if isinstance(part, Mapping) else {})
        except ValueError as error:
            raise ValueError(f"{where}: {error}") from None
        if not (is_text(part) or (isinstance(part, Mapping) and is_image(part))):
            raise ValueError(f"{where} needs a string as its content, or parts of text and images.")
    if role == "assistant":
        raise ValueError(f"{where} is a reply with an image, which a model cannot learn to give.")


def _is_call(call: Any) -> bool:
    function = function_of(call) if isinstance(call, Mapping) else None
    return isinstance(function, Mapping) and isinstance(function.get("name"), str)


def template_variables(where: str, row: Mapping[str, Any]) -> dict[str, Any]:
    """A row's `tools`, `documents` and `chat_template_kwargs`. Each may be JSON text."""
    found: dict[str, Any] = {}
    for name, kind in (("tools", list), ("documents", list), ("chat_template_kwargs", dict)):
        value = row.get(name) or kind()
        with contextlib.suppress(json.JSONDecodeError, RecursionError):
            value = json.loads(value) if isinstance(value, str) else value
        if not isinstance(value, kind):
            if name == "documents":  # a column of that name may be anything
                continue
            raise ValueError(f"{where}: {name} must be a {kind.__name__}, or one as JSON text.")
        found |= value if isinstance(value, dict) else {name: value} if value else {}
    if options := found.keys() & OPTIONS:
        raise ValueError(f"{where}: {options.pop()} cannot be set by a row.")
    return {name: value for name, value in found.items() if value is not None}
