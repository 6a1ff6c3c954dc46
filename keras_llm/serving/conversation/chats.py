"""The one request that every chat API is translated to."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pydantic import Field

from keras_llm.generation.structured.grammar import enforceable_part
from keras_llm.serving.protocol.bodies import Fields
from keras_llm.serving.protocol.refusals import Json


class DataUrl(NamedTuple):
    """An image as it was sent, and the field that held it. It is not yet known to be one."""

    url: str
    field: str


@dataclass(frozen=True)
class ChatRequest:
    """Messages, tools and `tool_choice` are as `model.chat` takes them.

    Attributes:
        options: Of generation, less the length.
        max_tokens: None may fill the context.
        needs_room: It is refused if a chosen KV cache could not hold `max_tokens`.
        schema: That the answer has to satisfy.
        effort: Of reasoning, for the template.
        thinks: Turns reasoning on or off, where the template can.
        must_not_think: The field to blame if it cannot.
        thinking_budget: The tokens after which reasoning is ended.
        variables: Further ones for the template.
        fits_roles: The messages are made into turns that the template takes.
    """

    messages: Sequence[Json]
    tools: Sequence[Json] = ()
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    continue_final_message: bool = False
    options: Json = field(default_factory=dict)
    max_tokens: int | None = None
    needs_room: bool = False
    schema: Json | None = None
    effort: str | None = None
    verbosity: str | None = None
    thinks: bool | None = None
    must_not_think: str | None = None
    thinking_budget: int | None = None
    variables: Json = field(default_factory=dict)
    fits_roles: bool = False
    samples: int = 1
    logprobs: int | None = None


class Schema(Fields):
    name: str = ""
    strict: bool = False
    value: dict[str, Any] = Field(default={"type": "object"}, alias="schema")


def enforced(schema: Schema) -> Json:
    """The JSON schema to enforce: all of a strict one, or else its enforceable part."""
    return schema.value if schema.strict else dict(enforceable_part(schema.value))


def reasoning(effort: str | None, field: str) -> Json:
    """The arguments of a `ChatRequest`, for OpenAI's effort."""
    is_off = effort == "none"
    thinks = not is_off if effort else None
    return {"effort": effort, "thinks": thinks, "must_not_think": field if is_off else None}


def content_of(parts: Sequence[str | DataUrl]) -> str | list[Json]:
    """A message's content: one string if every part is text, or else a list of parts."""
    if len(texts := [part for part in parts if isinstance(part, str)]) == len(parts):
        return "\n".join(texts)
    return [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image", "image": part}
        for part in parts
    ]


def tool(name: str, description: str | None, parameters: Json, strict: bool | None) -> Json:
    own = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": {k: v for k, v in own.items() if v is not None}}


def call(id: str, name: str, arguments: Any) -> Json:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
