"""The fields of a request, and the chat that they ask for."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, TypeAdapter
from starlette.requests import Request

from keras_llm.serving import limits
from keras_llm.serving.apis.responses.items import Item, Reference, full_name, messages_of
from keras_llm.serving.conversation import chats
from keras_llm.serving.conversation.chats import ChatRequest, Schema
from keras_llm.serving.protocol.bodies import BY_TYPE, Count, Fields, Many, SamplingBody, ToolName
from keras_llm.serving.protocol.refusals import Json, Refusal, at_field
from keras_llm.serving.store import Store

_ITEM: TypeAdapter[Any] = TypeAdapter(Item)


class Function(Fields):
    type: Literal["function"]
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] = {"type": "object", "properties": {}}
    strict: bool | None = None

    def for_template(self, name: str) -> Json:
        return chats.tool(name, self.description, self.parameters, self.strict)


class Grammar(Fields):
    definition: str = ""


class Custom(Fields):
    """It takes any text. To a model it is a function of one string."""

    type: Literal["custom"]
    name: ToolName
    description: str | None = None
    format: Grammar = Grammar()

    def for_template(self, name: str) -> Json:
        grammar = self.format.definition
        text = {"type": "string"} | ({"description": f"Its grammar:\n{grammar}"} if grammar else {})
        parameters = {"type": "object", "properties": {"input": text}, "required": ["input"]}
        return chats.tool(name, self.description, parameters, None)


class Namespace(Fields):
    type: Literal["namespace"]
    name: ToolName
    tools: Many[Annotated[Function | Custom, BY_TYPE]]


class WebSearch(Fields):
    """It is never run. Codex offers it unasked, and would not start if that were refused."""

    type: Literal["web_search"]
    external_web_access: bool = True


class NamedTool(Fields):
    type: Literal["function", "custom"]
    name: str
    namespace: str = ""


class AllowedTools(Fields):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Many[NamedTool]


class Format(Schema):
    type: Literal["text", "json_object", "json_schema"]


class TextConfig(Fields):
    format: Format = Format(type="text")
    verbosity: str | None = None


class ReasoningConfig(Fields):
    effort: str | None = None


class ResponsesBody(SamplingBody):
    main = "input"
    spellings: ClassVar[Mapping[str, str]] = {
        "max_new_tokens": "max_output_tokens",
        "json_schema": "text.format",
    }
    input: str | Many[Item] = []
    instructions: str = ""
    previous_response_id: str = ""
    tools: Many[Annotated[Function | Custom | Namespace | WebSearch, BY_TYPE]] = []
    tool_choice: (
        Literal["auto", "none", "required"] | Annotated[NamedTool | AllowedTools, BY_TYPE]
    ) = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    reasoning: ReasoningConfig = ReasoningConfig()
    max_output_tokens: Count | None = None
    top_logprobs: int = Field(0, ge=0, le=limits.TOP_LOGPROBS)
    include: Many[str] = []
    truncation: Literal["auto", "disabled"] = "disabled"
    store: bool = True
    # As other servers have it.
    chat_template_kwargs: dict[str, Any] = {}

    _is_from_codex: bool = False

    @classmethod
    async def read(cls, request: Request, most_bytes: int) -> Self:
        body = await super().read(request, most_bytes)
        body._is_from_codex = "codex" in request.headers.get("user-agent", "").lower()
        return body

    @property
    def is_from_codex(self) -> bool:
        return self._is_from_codex

    def items(self, store: Store) -> list[Json]:
        """Those of the whole conversation, as JSON."""
        earlier = list[Json]()
        if id := self.previous_response_id:
            if not (found := store.get(id)):
                message = f"previous_response_id: {id!r:.100} is not stored here, or no longer."
                raise Refusal(message, 400, "previous_response_id", "previous_response_not_found")
            earlier = found[1] + found[0]["output"]
        if isinstance(self.input, str):
            return [*earlier, {"role": "user", "content": self.input}]
        for index, (item, sent) in enumerate(
            zip(self.input, self.sent.get("input", ()), strict=True)
        ):
            if isinstance(item, Reference) and not (sent := store.item(item.id)):
                raise at_field(f"input.{index}.id", "No stored response has that item")
            earlier.append(sent)
        return earlier

    def functions(self) -> Iterator[tuple[str, str, Function | Custom]]:
        """Each one's name for the model, its namespace, and itself."""
        for index, tool in enumerate(self.tools):
            if isinstance(tool, Namespace):
                yield from ((full_name(tool.name, own.name), tool.name, own) for own in tool.tools)
            elif not isinstance(tool, WebSearch):
                yield tool.name, "", tool
            elif tool.external_web_access and not self.is_from_codex:
                raise at_field(f"tools.{index}.type", "This server runs no web_search")

    def chat(self, items: Sequence[Json]) -> ChatRequest:
        if not items:
            raise at_field("input", "It is empty")
        first = len(items) - (1 if isinstance(self.input, str) else len(self.input))
        fields = (
            f"input.{at - first}" if at >= first else "previous_response_id"
            for at in range(len(items))
        )
        messages = [{"role": "system", "content": self.instructions}] if self.instructions else []
        messages += messages_of(zip(fields, map(_ITEM.validate_python, items), strict=True))
        format, wants = self.text.format, "message.output_text.logprobs" in self.include
        return ChatRequest(
            messages,
            *self._tools(),
            self.parallel_tool_calls,
            options=self.sampling(),
            max_tokens=self.max_output_tokens,
            schema=None if format.type == "text" else chats.enforced(format),
            verbosity=self.text.verbosity,
            variables=self.chat_template_kwargs,
            fits_roles=True,
            logprobs=self.top_logprobs if wants or self.top_logprobs else None,
            **chats.reasoning(self.reasoning.effort, "reasoning.effort"),
        )

    def _tools(self) -> tuple[list[Json], str | Json]:
        """And the choice among them."""
        tools, choice = (
            {name: t.for_template(name) for name, _, t in self.functions()},
            self.tool_choice,
        )
        if len(tools) > limits.TOOLS:
            raise at_field("tools", f"There may be {limits.TOOLS}")
        if isinstance(choice, AllowedTools):
            allowed = {full_name(each.namespace, each.name) for each in choice.tools}
            return [tool for name, tool in tools.items() if name in allowed], choice.mode
        if isinstance(choice, NamedTool):
            return [*tools.values()], {"name": full_name(choice.namespace, choice.name)}
        return [*tools.values()], choice
