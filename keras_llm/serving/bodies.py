"""The fields of each request. One that is not listed is refused by its name."""

import asyncio
import json
import re
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, WrapValidator, model_validator
from starlette.requests import ClientDisconnect, Request

from keras_llm.generation.structured.grammar import enforceable_part
from keras_llm.serving import limits
from keras_llm.serving.refusals import Refusal
from keras_llm.text.chat.parts import refuse_other_modalities

# These change no answer. `model` is among them: there is only one.
_IGNORED = re.compile(
    r"(prompt_)?cache_\w+|model|user|metadata|store|service_tier|safety_identifier|prediction"
    r"|include_obfuscation|continuous_usage_stats|keep_alive|id_slot|timings_per_token|priority"
    r"|request_id|session_id"
    r"|annotations|parsed|parsed_arguments|index|provider_specific_fields"  # a reply sent back
)
# Those of other servers that we lack, at the value with which they do nothing.
_NEUTRAL: dict[str, Any] = dict.fromkeys(("typical_p", "length_penalty", "best_of"), 1)
_NEUTRAL |= dict.fromkeys(("top_a", "mirostat", "use_beam_search", "echo"), 0)
_NEUTRAL |= {"skip_special_tokens": True, "function_call": "none"}
_NEUTRAL |= {name: [] for name in ("functions", "stop_token_ids")}
Stop = Annotated[str, Field(max_length=limits.STOP_LENGTH)]
Count = Annotated[int, Field(ge=0, le=2**31)]


def without_ignored(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if not _IGNORED.fullmatch(name)}


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        unset = {k for k, v in fields.items() if v is None or v == _NEUTRAL.get(k)}
        return {k: v for k, v in without_ignored(fields).items() if k not in unset}

    @classmethod
    async def read(cls, request: Request, most_bytes: int | None = None) -> Self:
        raw = await _bytes_of(request, most_bytes or limits.BODY_BYTES)
        return await asyncio.to_thread(cls._parse, raw)

    @classmethod
    def _parse(cls, raw: bytes) -> Self:
        try:
            return cls.model_validate(shallow_json(raw))
        except ValidationError as failure:
            # Of the cases of a union, the one that got furthest is the one that was meant.
            errors = failure.errors(include_input=False)
            error = max((e for e in errors if e["loc"][:1] == errors[0]["loc"][:1]), key=_depth)
            steps = [str(step) for step in error["loc"] if not _names_a_type(step)]
            name, is_extra = ".".join(steps), error["type"] == "extra_forbidden"
            problem = "This field is not supported" if is_extra else error["msg"]
            problem = problem.removeprefix("Value error, ").rstrip(".")
            raise Refusal(f"{name or 'The body'}: {problem}.", param=name or None) from None


def _depth(error: Any) -> tuple[int, bool]:
    return len(error["loc"]), not error["type"].endswith("_type")


def _names_a_type(step: int | str) -> bool:
    return "[" in str(step) or step in ("str", "int", "constrained-str")


async def _bytes_of(request: Request, most: int) -> bytes:
    too_large = Refusal(f"The body is larger than {most:,} bytes.", 413)
    if int(request.headers.get("content-length", 0)) > most:
        raise too_large
    raw = bytearray()
    try:
        async with asyncio.timeout(limits.BODY_SECONDS):
            async for chunk in request.stream():
                raw += chunk
                if len(raw) > most:
                    raise too_large
    except (TimeoutError, ClientDisconnect):
        raise Refusal(f"The body did not arrive in {limits.BODY_SECONDS} seconds.", 408) from None
    return bytes(raw)


def shallow_json(raw: bytes) -> Any:
    too_deep = Refusal(f"The body is nested more than {limits.NESTING} levels deep.")
    try:
        value = json.loads(raw)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise Refusal(f"The body is not valid JSON: {error}.") from None
    level = [value]
    for _ in range(limits.NESTING):
        inner = (
            x.values() if isinstance(x, dict) else x for x in level if isinstance(x, dict | list)
        )
        level = [item for items in inner for item in items if isinstance(item, dict | list)]
    if level:
        raise too_deep
    return value


class StreamOptions(Body):
    include_usage: bool = False


class Schema(Body):
    name: str = ""
    description: str = ""
    strict: bool = False
    value: dict[str, Any] = Field(default={"type": "object"}, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Schema = Schema()


class Generation(Body):
    max_tokens: Count | None = None
    n: int = Field(1, ge=1, le=limits.CHOICES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat(type="text")
    stop: Stop | Annotated[list[Stop], Field(max_length=limits.STOPS)] | None = None
    seed: int | None = None
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    # As vLLM and llama.cpp have them.
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = None
    repetition_penalty: float | None = None
    min_tokens: Count | None = None
    ignore_eos: bool = False
    return_progress: bool = False

    def options(self) -> dict[str, Any]:
        same = {"temperature", "min_p", "logit_bias", "presence_penalty", "frequency_penalty"}
        return self.model_dump(include=same | {"repetition_penalty"}) | {
            "stop": [stop for stop in as_list(self.stop or "") if stop] or None,
            "seed": self.seed and self.seed % 2**64,
            "top_k": self.top_k and max(self.top_k, 0),
            "top_p": 1e-9 if self.top_p == 0 else self.top_p,  # the likeliest token alone
            "min_new_tokens": self.min_tokens,
            "stop_token_ids": [] if self.ignore_eos else None,
        }

    def answer_schema(self) -> dict[str, Any] | None:
        if self.response_format.type == "text":
            return None
        schema = self.response_format.json_schema
        return schema.value if schema.strict else dict(enforceable_part(schema.value))


class ImageUrl(Body):
    url: str
    detail: Literal["auto", "low", "high", "original"] = "auto"  # the checkpoint decides that


class Part(Body):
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


class Called(Body):
    name: str
    arguments: str | dict[str, Any] = "{}"


class ToolCall(Body):
    id: str | None = None
    type: Literal["function"] = "function"
    function: Called


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part] = ""
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None


class Function(Body):
    model_config = ConfigDict(extra="allow")  # they are for the template

    name: str = Field(pattern=r"^[\w.-]{1,64}$")
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool | None = None


class Tool(Body):
    type: Literal["function"]
    function: Function


def _as_sent(tool: Any, check: Callable[[Any], Tool]) -> dict[str, Any]:
    """A template prints a tool, so a default or another order would change the prompt."""
    check(tool)
    return without_ignored(tool)


class ChatBody(Generation):
    messages: list[Message] = Field(min_length=1, fail_fast=True)
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=limits.TOP_LOGPROBS)
    tools: list[Annotated[Tool, WrapValidator(_as_sent)]] = Field([], max_length=limits.TOOLS)
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None
    verbosity: str | None = None
    continue_final_message: bool = False
    modalities: list[Literal["text"]] = []


Ids = Annotated[list[int], Field(min_length=1, fail_fast=True)]
Prompts = (
    str
    | Ids
    | Annotated[list[str], Field(min_length=1, fail_fast=True)]
    | Annotated[list[Ids], Field(min_length=1, fail_fast=True)]
)


def as_list(given: Any) -> list[Any]:
    return [given] if isinstance(given, str) or isinstance(given[0], int) else given


class CompletionBody(Generation):
    prompt: Prompts
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=limits.TOP_LOGPROBS)
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""


class EmbeddingBody(Body):
    input: Prompts
    dimensions: int | None = Field(None, ge=1)
    encoding_format: Literal["float", "base64"] = "float"
