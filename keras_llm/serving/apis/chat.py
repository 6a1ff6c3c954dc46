"""OpenAI's `/v1/chat/completions`."""

import json
from collections import Counter
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import Field, WrapValidator, model_validator
from starlette.requests import Request
from starlette.responses import Response

from keras_llm.generation.transcripts import Piece, values_of
from keras_llm.serving import limits
from keras_llm.serving.apis.choices import Answer, Generation
from keras_llm.serving.conversation import chats
from keras_llm.serving.conversation.chats import ChatRequest, DataUrl
from keras_llm.serving.protocol.bodies import Count, Fields, Many, ToolName
from keras_llm.serving.protocol.refusals import Json, at_field
from keras_llm.serving.service import Service
from keras_llm.text.chat.parts import refuse_other_modalities


class ImageUrl(Fields):
    url: str


class Part(Fields):
    type: Literal["text", "image_url"]
    text: str | None = None
    image_url: ImageUrl | str | None = None

    @model_validator(mode="before")
    @classmethod
    def _of_a_known_modality(cls, fields: Any) -> Any:
        refuse_other_modalities(fields if isinstance(fields, dict) else {})
        return fields

    @model_validator(mode="after")
    def _has_its_content(self) -> Self:
        if self.model_fields_set != {"type", self.type}:
            raise ValueError(f"a part of the type {self.type} needs that field, and no other")
        return self

    def value(self, field: str) -> str | DataUrl:
        if (image := self.image_url) is None:
            return self.text or ""
        return DataUrl(image if isinstance(image, str) else image.url, f"{field}.image_url")


class Called(Fields):
    name: str
    arguments: str | dict[str, Any] = "{}"


class ToolCall(Fields):
    id: str | None = None
    type: Literal["function"] = "function"
    function: Called


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Many[Part] = ""
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Many[ToolCall] | None = None
    tool_call_id: str | None = None
    function_call: None = None
    audio: None = None

    def turn(self, index: int) -> Json:
        fields = {k: v for k, v in self.model_dump(exclude_none=True).items() if v != []}
        if not isinstance(self.content, str):
            each = enumerate(self.content)
            parts = [part.value(f"messages.{index}.content.{at}") for at, part in each]
            fields["content"] = chats.content_of(parts)
        return fields | {"role": "system"} if self.role == "developer" else fields


class Function(Fields):
    name: ToolName
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool | None = None


class Tool(Fields):
    type: Literal["function"]
    function: Function


def _as_sent(tool: Any, check: Callable[[Any], Tool]) -> Json:
    """A template prints a tool, so a default or another order would change the prompt."""
    check(tool)
    return {name: value for name, value in tool.items() if name in Tool.model_fields}


class ChatBody(Generation):
    main = "messages"
    messages: Many[Message] = Field(min_length=1)
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=limits.TOP_LOGPROBS)
    tools: Many[Annotated[Tool, WrapValidator(_as_sent)]] = Field([], max_length=limits.TOOLS)
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None
    verbosity: str | None = None
    continue_final_message: bool = False
    modalities: list[Literal["text"]] = []

    def chat(self) -> ChatRequest:
        if self.top_logprobs and not self.logprobs:
            raise at_field("top_logprobs", "It needs logprobs to be true")
        newer, choice, tools = self.max_completion_tokens, self.tool_choice, list[Any](self.tools)
        return ChatRequest(
            [message.turn(index) for index, message in enumerate(self.messages)],
            tools,
            choice if isinstance(choice, str) else choice.model_dump(exclude_none=True),
            self.parallel_tool_calls,
            self.continue_final_message,
            self.options(),
            max_tokens=self.max_tokens if newer is None else newer,
            needs_room=True,
            schema=self.answer_schema(),
            verbosity=self.verbosity,
            variables=self.chat_template_kwargs,
            samples=self.n,
            logprobs=self.top_logprobs if self.logprobs else None,
            **chats.reasoning(self.reasoning_effort, "reasoning_effort"),
        )


async def create(service: Service, request: Request) -> Response:
    body = await ChatBody.read(request, service.chat_bytes)
    target = service.target(body.model, "generate")
    job = await target.start(request, body, lambda own: own.chat(body.chat()), samples=body.n)
    return await ChatAnswer(job, body, target.name).response()


class ChatAnswer(Answer):
    prefix, kinds = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def __init__(self, *given: Any) -> None:
        super().__init__(*given)
        self._opened = Counter[int]()  # each choice's calls

    def opening(self, index: int) -> list[Json]:
        """With no log-probabilities, which OpenAI's SDK would count twice here."""
        delta = {"role": "assistant", "content": ""}
        return [{"index": index, "delta": delta, "logprobs": None, "finish_reason": None}]

    def choice(self, index: int, pieces: list[Piece]) -> Json:
        content, reasoning = ("".join(values_of(pieces, kind)) for kind in ("content", "reasoning"))
        calls = self._deltas(index, pieces) if self.body.stream else _calls(pieces)
        message: Json = (
            {} if self.body.stream else {"role": "assistant", "content": None if calls else ""}
        )
        own = {"content": content, "reasoning_content": reasoning}
        message |= {name: value for name, value in (own | {"tool_calls": calls}).items() if value}
        events = [event for piece in pieces for event in piece.spelling]
        logprobs = {"content": [*map(self.job.logprobs, events)]} if self.job.vocabulary else None
        return {"delta" if self.body.stream else "message": message, "logprobs": logprobs}

    def _deltas(self, index: int, pieces: list[Piece]) -> list[Json]:
        """One for each call that has grown."""
        calls: dict[int, Json] = {}
        for kind, text, id in values_of(pieces, "delta"):
            if kind == "open":
                calls[self._opened[index]] = chats.call(id, text, "")
                self._opened[index] += 1
            elif kind == "arguments":
                own = calls.setdefault(self._opened[index] - 1, {"function": {"arguments": ""}})
                own["function"]["arguments"] += text
        return [{"index": number, **call} for number, call in calls.items()]


def _calls(pieces: list[Piece]) -> list[Json]:
    found = ((call["id"], *call["function"].values()) for call in values_of(pieces, "call"))
    return [chats.call(id, name, json.dumps(own, ensure_ascii=False)) for id, name, own in found]
