"""The fields of a request, and the chat that they ask for."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from keras_llm.serving import limits
from keras_llm.serving.conversation import chats
from keras_llm.serving.conversation.blocks import decode_reasoning
from keras_llm.serving.conversation.chats import ChatRequest, DataUrl
from keras_llm.serving.protocol.bodies import (
    BY_TYPE,
    Count,
    Fields,
    Many,
    SamplingBody,
    Stops,
    ToolName,
)
from keras_llm.serving.protocol.refusals import Json, at_field

_ONLY_FOR = {"tool_use": "assistant", "thinking": "assistant", "tool_result": "user"}
# Claude Code begins its system prompt so. It is for Anthropic, and would spoil the prefix cache.
_BILLING = "x-anthropic-billing-header:"


class Text(Fields):
    type: Literal["text"]
    text: str


class Base64(Fields):
    type: Literal["base64"]
    data: str


class Image(Fields):
    type: Literal["image"]
    source: Base64


class ToolReference(Fields):
    type: Literal["tool_reference"]
    tool_name: str


class ToolResult(Fields):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Many[Annotated[Text | Image | ToolReference, BY_TYPE]] = ""
    is_error: bool = False

    def turn(self, field: str) -> Json:
        parts = _parts(self.content, field)
        parts = ["Error:", *parts] if self.is_error else parts
        return {
            "role": "tool",
            "tool_call_id": self.tool_use_id,
            "content": chats.content_of(parts),
        }


class ToolUse(Fields):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class Thinking(Fields):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: str = ""


def _parts(content: Any, field: str) -> list[Any]:
    """The texts and the images."""
    if isinstance(content, str):
        return [content]
    parts = list[str | DataUrl]()
    for index, block in enumerate(content):
        if isinstance(block, Image):
            url = f"data:;base64,{block.source.data}"
            parts.append(DataUrl(url, f"{field}.content.{index}.source.data"))
        elif isinstance(block, Text | ToolReference):
            parts.append(block.text if isinstance(block, Text) else block.tool_name)
    return parts


class Message(Fields):
    role: Literal["user", "assistant", "system"]
    content: str | Many[Annotated[Text | Image | ToolUse | ToolResult | Thinking, BY_TYPE]]

    def blocks(self) -> list[Any]:
        return [] if isinstance(self.content, str) else self.content

    def turns(self, field: str, keeps_thinking: bool) -> Iterator[Json]:
        """A tool's result is a turn of its own."""
        own: Json = {}
        for index, block in enumerate(self.blocks()):
            role = _ONLY_FOR.get(block.type)
            if role not in (None, self.role):
                raise at_field(f"{field}.content.{index}", f"Only the {role} has a {block.type}")
            if isinstance(block, ToolResult):
                yield block.turn(f"{field}.content.{index}")
            elif isinstance(block, ToolUse):
                own.setdefault("tool_calls", []).append(
                    chats.call(block.id, block.name, block.input)
                )
            elif isinstance(block, Thinking) and keeps_thinking:
                text = block.thinking or decode_reasoning(block.signature)
                own["reasoning_content"] = own.get("reasoning_content", "") + text
        if (parts := _parts(self.content, field)) or self.role == "assistant" or not self.content:
            yield {"role": self.role, "content": chats.content_of(parts), **own}


class Tool(Fields):
    type: Literal["custom"] = "custom"
    name: ToolName
    description: str | None = None
    input_schema: dict[str, Any]
    input_examples: list[Any] = []
    strict: bool | None = None
    defer_loading: bool = False

    def for_template(self) -> Json:
        examples = {"examples": self.input_examples} if self.input_examples else {}
        return chats.tool(self.name, self.description, self.input_schema | examples, self.strict)


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False

    def for_template(self) -> str | Json:
        if self.type == "tool":
            return {"type": "function", "function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


class ThinkingConfig(Fields):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Count | None = None
    display: str = ""


class Format(Fields):
    type: Literal["json_schema"]
    value: dict[str, Any] = Field(alias="schema")


class OutputConfig(Fields):
    effort: str | None = None
    format: Format | None = None


class ThinkingTurns(Fields):
    type: Literal["thinking_turns", "all"]
    value: int = Field(2**31, ge=1)


class ClearThinking(Fields):
    type: str = Field(pattern=r"^clear_thinking_\d+$")
    keep: Literal["all"] | ThinkingTurns = ThinkingTurns(type="thinking_turns", value=1)


class ContextManagement(Fields):
    edits: Many[ClearThinking] = []


class CountBody(SamplingBody):
    main = "messages"
    spellings: ClassVar[Mapping[str, str]] = {
        "max_new_tokens": "max_tokens",
        "json_schema": "output_config.format",
        "response_format": "output_config.format",
        "continue_final_message": "A last message of the assistant's",
    }
    messages: Many[Message] = Field(min_length=1)
    system: str | Many[Text] = ""
    tools: Many[Tool] = Field([], max_length=limits.TOOLS)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: Format | None = None
    context_management: ContextManagement = ContextManagement()
    max_tokens: Count | None = None
    stop_sequences: Stops = []

    def chat(self) -> ChatRequest:
        turns, format = self._turns(), self.output_config.format or self.output_format
        return ChatRequest(
            turns,
            self._tools(),
            self.tool_choice.for_template(),
            not self.tool_choice.disable_parallel_tool_use,
            continue_final_message=turns[-1]["role"] == "assistant",
            options=self.sampling(self.stop_sequences),
            max_tokens=self.max_tokens,
            schema=format.value if format else None,
            effort=self.output_config.effort,
            thinks=self.thinking.type != "disabled" if self.thinking else None,
            thinking_budget=self.thinking.budget_tokens if self.thinking else None,
            fits_roles=True,
        )

    def _turns(self) -> list[Json]:
        system = "\n".join(t for t in _parts(self.system, "system") if not t.startswith(_BILLING))
        turns = [{"role": "system", "content": system}] if system else []
        replies = [i for i, message in enumerate(self.messages) if message.role == "assistant"]
        for edit in self.context_management.edits:
            replies = replies if isinstance(edit.keep, str) else replies[-edit.keep.value :]
        for index, message in enumerate(self.messages):
            turns += message.turns(f"messages.{index}", index >= min(replies[:1], default=0))
        return turns

    def _tools(self) -> list[Json]:
        """One that is deferred is shown once a search has found it."""
        results = (b for m in self.messages for b in m.blocks() if isinstance(b, ToolResult))
        blocks = (b for r in results if not isinstance(r.content, str) for b in r.content)
        found = {block.tool_name for block in blocks if isinstance(block, ToolReference)}
        return [t.for_template() for t in self.tools if not t.defer_loading or t.name in found]


class MessagesBody(CountBody):
    max_tokens: Count
