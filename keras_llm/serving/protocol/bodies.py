"""Reads a request's body, within the limits, and names the field that is wrong."""

import asyncio
import json
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from starlette.requests import ClientDisconnect, Request

from keras_llm.serving import limits
from keras_llm.serving.protocol import unknown_fields
from keras_llm.serving.protocol.refusals import Refusal, at_field

_Item = TypeVar("_Item")
BY_TYPE = Field(discriminator="type")
Many = Annotated[list[_Item], Field(fail_fast=True)]
Stop = Annotated[str, Field(max_length=limits.STOP_LENGTH)]
Stops = Annotated[list[Stop], Field(max_length=limits.STOPS)]
Count = Annotated[int, Field(ge=0, le=2**31)]
ToolName = Annotated[str, Field(pattern=r"^[\w.-]{1,128}$")]
Ids = Annotated[Many[int], Field(min_length=1)]
Prompts = (
    str
    | Ids
    | Annotated[Many[str], Field(min_length=1)]
    | Annotated[Many[Ids], Field(min_length=1)]
)


def as_list(given: Any) -> list[Any]:
    return [given] if isinstance(given, str) or isinstance(given[0], int) else given


class Fields(BaseModel):
    """An object in a body. A null counts as absent."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: Any) -> Any:
        is_object = isinstance(fields, dict)
        return {k: v for k, v in fields.items() if v is not None} if is_object else fields


class Body(Fields):
    """A request's JSON body.

    Attributes:
        main: The field that has the prompt.
        spellings: Its fields, by the library's names for them.
    """

    main: ClassVar[str]
    spellings: ClassVar[Mapping[str, str]] = {}
    model: str = ""
    _sent: dict[str, Any] = {}

    @property
    def sent(self) -> dict[str, Any]:
        return self._sent

    @classmethod
    async def read(cls, request: Request, most_bytes: int) -> Self:
        raw = await _bytes_of(request, most_bytes)
        return await asyncio.to_thread(lambda: cls.parse(shallow_json(raw)))

    @classmethod
    def parse(cls, value: Any) -> Self:
        try:
            body = cls.model_validate(value)
        except ValidationError as failure:
            # Of the cases of a union, the one that got furthest is the one that was meant.
            errors = failure.errors(include_input=False)
            error = max((e for e in errors if e["loc"][:1] == errors[0]["loc"][:1]), key=_depth)
            problem = error["msg"].removeprefix("Value error, ")
            raise at_field(_path_in(value, error), problem) from None
        body._sent = {name: each for name, each in value.items() if each is not None}
        if found := unknown_fields.problem_with(body.sent, cls.model_fields):
            raise at_field(*found)
        return body

    def refusal(self, error: Exception) -> Refusal:
        """What the library said, in this API's words."""
        said = str(error) or type(error).__name__
        message = re.sub(r"\w+", lambda word: self.spellings.get(word[0], word[0]), said)
        first = re.sub(r"^This |^The (?=tool )", "", message).partition(" ")[0].strip("'")
        name = "tools" if first == "tool" else first
        if name.partition(".")[0] not in type(self).model_fields:
            name = self.main
        return Refusal(message, param=name) if name == first else at_field(name, message)


class SamplingBody(Body):
    """What every route that generates takes. Not every API has all, but other servers do."""

    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    seed: int | None = None
    stream: bool = False

    def sampling(self, stop: Sequence[str] = ()) -> dict[str, Any]:
        return {
            "temperature": self.temperature,
            "top_p": 1e-9 if self.top_p == 0 else self.top_p,  # the likeliest token alone
            "top_k": self.top_k and max(self.top_k, 0),
            "seed": self.seed and self.seed % 2**64,
            "stop": [each for each in stop if each] or None,
        }


def _depth(error: Any) -> tuple[int, bool]:
    return len(error["loc"]), not error["type"].endswith("_type")


def _path_in(value: Any, error: Any) -> str:
    """The dotted path of a pydantic error, without the names of a union's members."""
    steps: list[Any] = []
    for step in error["loc"]:
        if (isinstance(value, dict) and step in value) or (type(step), type(value)) == (int, list):
            steps, value = [*steps, step], value[step]
    steps += [error["loc"][-1]] if error["type"] == "missing" else []
    steps += ["type"] if error["type"].startswith("union_tag") else []
    return ".".join(map(str, steps))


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
