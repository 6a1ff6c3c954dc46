"""One conversation on its way through a chat template, to text and to token ids."""

import contextlib
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from keras_llm.text import chat_template
from keras_llm.text.chat import parts
from keras_llm.text.chat.messages import checked, function_of, with_function
from keras_llm.text.codec import Codec
from keras_llm.text.control import BREAK, Tokens
from keras_llm.utils.fields import Config

# Keywords that are not variables of the template.
OPTIONS = (
    "add_generation_prompt",
    "chat_template",
    "continue_final_message",
    "sanitize_control_tokens",
)
_MARK = "KerasLlmContinues"


class Chat:
    """`given` holds the options above, and the template's variables.

    Attributes:
        template: The one that the options choose.
        messages: With typed tokens broken up, unless `sanitize_control_tokens` is false.
        variables: The template's, treated alike.
        images: Those of the messages that have been prepared. Each is written out in full.
        continues: The text ends inside the last message.
    """

    def __init__(
        self, codec: Codec, messages: Sequence[Mapping[str, Any]], given: dict[str, Any]
    ) -> None:
        options = Config({k: v for k, v in given.items() if v is not None})
        self.codec = codec
        self.template = codec.template_for(given.get("chat_template"), given.get("tools"))
        self.continues = options.flag("continue_final_message")
        self._prompting = not self.continues
        if "add_generation_prompt" in options:
            self._prompting = bool(given["add_generation_prompt"])
        if self.continues and self._prompting:
            raise ValueError("Choose one of continue_final_message and add_generation_prompt.")
        self.messages = checked(messages)
        self.variables = {k: v for k, v in given.items() if k not in OPTIONS}
        if any(map(callable, self.variables.get("tools") or ())):
            raise TypeError(
                "tools takes JSON schemas, not functions. transformers.utils.get_json_schema "
                "makes one from a function."
            )
        guarded = self.messages, self.variables
        if "sanitize_control_tokens" not in options or options.flag("sanitize_control_tokens"):
            guarded = codec.controls(self.template).guard(*guarded)
        self.images = parts.images_in(self.messages)
        for processor in {image.processor for image in self.images}:  # no role may type these
            own = (parts.spelt(token, codec) for token in (processor.marker, processor.image_token))
            guarded = Tokens({*own}).broken(guarded)
        self._broken = guarded != (self.messages, self.variables)
        self.messages, self.variables = guarded

    def unread(self) -> list[str]:
        """The variables that have no effect."""
        names = self.variables.keys()
        return sorted(names - chat_template.variables_of(self.template)) if names else []

    def text(self) -> str:
        if not self.continues:
            return self.render(self.messages, self._prompting)
        *earlier, last = self.messages
        content = last.get("content")
        if not isinstance(content, str):
            raise ValueError("continue_final_message needs a string as the last content.")
        marked = self.render([*earlier, last | {"content": f"{content}{_MARK} "}], False)
        text, found, after = marked.rpartition(_MARK)
        if not found:
            raise ValueError("continue_final_message is set, but the template drops that message.")
        return text if after.startswith(" ") else text.rstrip()  # as the template trims

    def ids(self) -> list[int]:
        return self.encode(self.text())[0]

    def render(self, messages: list[Any], prompting: bool, **changes: Any) -> str:
        variables = self.codec.named_tokens() | self.variables | changes
        variables |= {"add_generation_prompt": prompting}
        shown = parts.for_template(messages, self.template)
        text = chat_template.render(self.template, shown, variables)
        if images := parts.images_in(messages):
            text = parts.expanded(text, images, self.codec)
        return text.replace("\\ufdd0", BREAK) if self._broken else text  # JSON may escape it

    def encode(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """The ids of a rendered text, and where each lies in it."""
        pipeline = self.codec.without_breaks if self._broken else self.codec.pipeline
        return self.codec.encode(text, False, pipeline)


def with_fitting_arguments(
    codec: Codec, messages: Sequence[Mapping[str, Any]], given: dict[str, Any], decode: bool = True
) -> Chat:
    """OpenAI's format holds a call's arguments as JSON text. Most templates want the value.

    One that wants the text fails on the value, or prints it as Python does.
    """
    messages = checked(messages)
    values = with_arguments(messages, json.loads) if decode else messages
    texts = with_arguments(messages, _as_json)
    if values != texts:
        with contextlib.suppress(ValueError):
            chat = Chat(codec, values, given)
            text = chat.render(chat.messages, False)
            calls = [call for message in chat.messages for call in message.get("tool_calls", ())]
            arguments = [function_of(call).get("arguments") for call in calls]
            if not any(isinstance(a, dict) and a and repr(a) in text for a in arguments):
                return chat
    return Chat(codec, texts, given)


def _as_json(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def with_arguments(messages: Sequence[Any], change: Callable[[Any], Any]) -> list[Any]:
    """The arguments of each call go through `change`, if that takes them."""

    def changed(call: Any) -> Any:
        with contextlib.suppress(AttributeError, KeyError, TypeError, ValueError, RecursionError):
            return with_function(call, arguments=change(function_of(call)["arguments"]))
        return call

    return [
        {**m, "tool_calls": list(map(changed, m["tool_calls"]))} if m.get("tool_calls") else m
        for m in messages
    ]
