"""A conversation that awaits a reply: its prompt, its tools, and how the reply will be marked."""

import itertools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from keras_llm.text.chat.conversation import with_arguments, with_fitting_arguments
from keras_llm.text.chat.messages import checked, function_of
from keras_llm.text.chat.parts import Message, joined
from keras_llm.text.chat.replies import ReplyReader
from keras_llm.text.chat.reply_formats import ReplyFormat, format_of
from keras_llm.text.chat.schemas import Schema
from keras_llm.text.chat_template import variables_of
from keras_llm.text.codec import Codec
from keras_llm.utils.fields import Config

OPTIONS = ("tool_choice", "parallel_tool_calls")


class Dialogue:
    """`given` holds the options above, `Chat`'s, and the template's variables.

    Attributes:
        tools: The parameters of each that may be called, by its name.
        must_call: The reply has to be calls.
        strict: The tools whose calls have to satisfy their schemas. Where a call is a must, that
            includes those that do not say, if `strict_unless_told`.
        continues: The reply goes on from the last message.
        unread: The variables that have no effect.
        images: As `Chat` has them.
        is_thinking: The prompt has opened the reasoning.
        may_think: Or the reply may open it.
    """

    def __init__(
        self,
        codec: Codec,
        messages: Sequence[Message],
        given: dict[str, Any],
        strict_unless_told: bool = True,
    ) -> None:
        self._codec = codec
        choice, tools = given.get("tool_choice"), given.get("tools")
        template = codec.template_for(given.get("chat_template"), tools)
        self.format, read = format_of(template), variables_of(template)
        variables = {k: v for k, v in given.items() if k in read or k not in OPTIONS}
        is_one = given.get("parallel_tool_calls") is False or isinstance(choice, Mapping)
        self.is_parallel = not is_one
        self._choose(tools, choice, strict_unless_told)
        messages = checked(messages)
        if choice is not None and not (self.tools and "tools" in read):
            variables.pop("tools", None)
        has_calls = any(m.get("tool_calls") or m["role"] == "tool" for m in messages)
        if choice is not None and has_calls and not _shows_calls(codec, variables):
            messages = _all_as_text(with_arguments(messages, json.loads), self.format)
        if choice is not None and self.tools and "tools" not in read:
            messages = _with_tools(messages, tools, self.format)
        chat = with_fitting_arguments(codec, messages, variables, decode=choice is not None)
        self.unread, self.images, text = chat.unread(), chat.images, chat.text()
        self.ids = np.array(chat.encode(text)[0], "int32")
        thought, end = self.format.thought, text.rstrip()
        self.continues = chat.continues
        begun = messages[-1]["content"].rpartition(thought.closing)[2] if chat.continues else ""
        self.is_thinking = end.endswith(thought.opening) or thought.opening in begun
        self.may_think = thought.closing in template and not end.endswith(thought.closing)

    def _choose(self, tools: Any, choice: Any, strict_unless_told: bool) -> None:
        functions = [function_of(tool) for tool in tools or () if isinstance(tool, Mapping)]
        self.tools: dict[str, Schema] = {
            each["name"]: each.get("parameters") or {} for each in functions if "name" in each
        }
        if isinstance(choice, Mapping):
            name = Config(function_of(choice), {}, "tool_choice's ").choice("name", self.tools)
            self.tools = {name: self.tools[name]}
        else:
            choices = [None, "auto", "none"] + (["required"] if self.tools else [])
            Config({"tool_choice": choice}).choice("tool_choice", choices)
        self.tools = {} if choice == "none" else self.tools
        self.must_call = choice not in (None, "auto", "none")
        usual = self.must_call and strict_unless_told
        marked = {each.get("name") for each in functions if each.get("strict", usual) and choice}
        self.strict = marked & self.tools.keys()

    def parted(self, stop: tuple[str, ...]) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The stop strings that hold a marker, which count anywhere, and those for the content."""
        markers = (*self.format.markers(), *self._codec.special_tokens.values()) if stop else ()
        anywhere = tuple(each for each in stop if any(marker in each for marker in markers))
        return anywhere, tuple(each for each in stop if each not in anywhere)

    def reader(self, is_enforced: bool, stop: Sequence[str]) -> ReplyReader:
        most_calls = None if self.is_parallel else 1
        return ReplyReader(self.format, self.tools, self.is_thinking, most_calls, is_enforced, stop)


def _shows_calls(codec: Codec, variables: dict[str, Any]) -> bool:
    """Whether the template writes a call and its result. Some drop them, and some fail."""
    function = {"name": "KerasLlmCall", "arguments": {}}
    call = {"id": "a23456789", "type": "function", "function": function}
    probe: list[Message] = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "KerasLlmResult", "tool_call_id": call["id"]},
    ]
    try:
        chat = with_fitting_arguments(codec, probe, variables)
        text = chat.render(chat.messages, True)
    except ValueError:
        return False
    return "KerasLlmCall" in text and "KerasLlmResult" in text


def _written(calls: Sequence[tuple[str, str]], format: ReplyFormat) -> str:
    def one(name: str, arguments: str) -> str:
        return re.sub(
            "NAME|ARGUMENTS", lambda m: name if m[0] == "NAME" else arguments, format.usual
        )

    opening, closing = format.around
    return opening + (format.between or "").join(one(*call) for call in calls) + closing


def _with_tools(messages: Sequence[Any], tools: Any, format: ReplyFormat) -> list[Message]:
    """Describe the tools in the first user message, for a template that does not read them."""
    listed = "\n".join(json.dumps(function_of(tool), ensure_ascii=False) for tool in tools)
    call = _written([("its_name", '{"its_parameter": "a value"}')], format)
    told = f"You can call these functions:\n{listed}\n\nTo call one, write:\n{call}\n\n"
    first = next((message for message in messages if message["role"] == "user"), messages[0])
    content = joined(told, first.get("content", ""))
    return [message | {"content": content} if message is first else message for message in messages]


def _all_as_text(messages: list[dict[str, Any]], format: ReplyFormat) -> list[Message]:
    """For a template that would drop calls and their results. Some need the roles to alternate."""
    turns: list[Message] = []
    for before, message in itertools.pairwise([{"role": None}, *messages]):
        turn = _as_text(message, format)
        if before["role"] == "tool" and turn["role"] == "user":
            turn = {
                **turn,
                "content": joined(turns.pop()["content"], "\n", turn.get("content", "")),
            }
        turns.append(turn)
    return turns


def _as_text(message: dict[str, Any], format: ReplyFormat) -> Message:
    content = message.get("content", "")
    if message["role"] == "tool":
        content = joined("<tool_response>\n", content, "\n</tool_response>")
        return {"role": "user", "content": content}
    if not (functions := list(map(function_of, message.get("tool_calls", ())))):
        return message
    calls = [(f["name"], json.dumps(f["arguments"], ensure_ascii=False)) for f in functions]
    return {"role": message["role"], "content": f"{content}\n{_written(calls, format)}".lstrip()}
