"""The items of a conversation, and the messages that they become."""

import json
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from keras_llm.serving.conversation import chats
from keras_llm.serving.conversation.blocks import decode_reasoning
from keras_llm.serving.conversation.chats import DataUrl
from keras_llm.serving.protocol.bodies import BY_TYPE, Fields, Many
from keras_llm.serving.protocol.refusals import Json


class Text(Fields):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str


class Declined(Fields):
    type: Literal["refusal"]
    refusal: str


class Image(Fields):
    type: Literal["input_image"]
    image_url: str


Content = str | Many[Annotated[Text | Declined | Image, BY_TYPE]]


def _content(given: Content, field: str) -> str | list[Json]:
    def value(index: int, part: Text | Declined | Image) -> str | DataUrl:
        if isinstance(part, Image):
            return DataUrl(part.image_url, f"{field}.{index}.image_url")
        return part.text if isinstance(part, Text) else part.refusal

    return (
        given if isinstance(given, str) else chats.content_of([value(*p) for p in enumerate(given)])
    )


class Message(Fields):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class Reasoning(Fields):
    type: Literal["reasoning"]
    content: Many[Text] = []
    summary: Many[Text] = []
    encrypted_content: str = ""

    def text(self) -> str:
        whole, summary = ("\n".join(p.text for p in own) for own in (self.content, self.summary))
        return whole or decode_reasoning(self.encrypted_content) or summary


class FunctionCall(Fields):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str = ""
    arguments: str


class CustomCall(Fields):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: str = ""
    input: str

    @property
    def arguments(self) -> str:
        return json.dumps({"input": self.input})


class Output(Fields):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Content


class Reference(Fields):
    type: Literal["item_reference"]
    id: str


def _with_type(item: Any) -> Any:
    if not isinstance(item, dict) or item.get("type") is not None:
        return item
    return item | {"type": "item_reference" if item.keys() == {"id"} else "message"}


Item = Annotated[
    Message | Reasoning | FunctionCall | CustomCall | Output | Reference,
    BY_TYPE,
    BeforeValidator(_with_type),
]


def full_name(namespace: str, name: str) -> str:
    """A model knows no namespaces."""
    return f"{namespace}.{name}" if namespace else name


def messages_of(items: Iterable[tuple[str, Any]]) -> list[Json]:
    """Each item comes with its field. A reply's reasoning, text and calls become one message."""
    messages = list[Json]()

    def reply() -> Json:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for field, item in items:
        if isinstance(item, Output):
            content = _content(item.output, f"{field}.output")
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": content})
        elif isinstance(item, FunctionCall | CustomCall):
            call = chats.call(item.call_id, full_name(item.namespace, item.name), item.arguments)
            reply().setdefault("tool_calls", []).append(call)
        elif isinstance(item, Reasoning):
            if text := item.text():
                reply()["reasoning_content"] = reply().get("reasoning_content", "") + text
        elif isinstance(content := _content(item.content, f"{field}.content"), str) and (
            item.role == "assistant" and not reply()["content"]
        ):
            reply()["content"] = content
        else:
            messages.append({"role": item.role.replace("developer", "system"), "content": content})
    return messages
