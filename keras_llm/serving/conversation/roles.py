"""Agents put instructions anywhere, and several in a row. Many chat templates take neither."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from keras_llm.serving.protocol.refusals import Json
from keras_llm.text.chat.parts import as_parts, for_template
from keras_llm.text.chat_template import render
from keras_llm.text.codec import Codec

_MARK = "KerasLlmSystem"


def fitted(messages: Sequence[Json], codec: Codec, template: str) -> list[Json]:
    """A system message that the template would drop or refuse is said by the user instead."""
    turns, names, has_begun = list[Json](), dict[str, str](), False
    for message in messages:
        has_begun = has_begun or message["role"] != "system"
        if message["role"] == "system" and not _shows_system(codec, template, has_begun):
            message = message | {"role": "user"}
        names |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ())}
        if name := names.get(message.get("tool_call_id", "")):  # some templates write it
            message = message | {"name": name}
        turns.append(message)
    merged = list[Json]()
    for role, run in itertools.groupby(turns, key=lambda message: message["role"]):
        if role in ("system", "user"):
            merged.append({"role": role, "content": _joined([turn["content"] for turn in run])})
        else:
            merged += run
    return merged


def _joined(contents: list[Any]) -> Any:
    if all(isinstance(content, str) for content in contents):
        return "\n\n".join(contents)
    return [part for content in contents for part in as_parts("\n\n") + as_parts(content)][1:]


@functools.lru_cache(maxsize=64)
def _shows_system(codec: Codec, template: str, is_late: bool) -> bool:
    user, system = {"role": "user", "content": "Hi"}, {"role": "system", "content": _MARK}
    probe = for_template([user, system] if is_late else [system, user], template)
    try:
        return _MARK in render(
            template, probe, codec.named_tokens() | {"add_generation_prompt": True}
        )
    except ValueError:
        return False
