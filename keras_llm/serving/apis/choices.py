"""What OpenAI's chat and text completions share: their options, and answers of several choices."""

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Mapping
from typing import Any, ClassVar, Literal

from pydantic import Field
from starlette.responses import Response

from keras_llm.generation.transcripts import Piece
from keras_llm.serving import limits
from keras_llm.serving.conversation.chats import Schema, enforced
from keras_llm.serving.protocol import sse
from keras_llm.serving.protocol.bodies import Count, Fields, SamplingBody, Stop, Stops, as_list
from keras_llm.serving.protocol.refusals import Json, Refusal, as_json
from keras_llm.serving.runner import Job


class StreamOptions(Fields):
    include_usage: bool = False


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Schema = Schema()


class Generation(SamplingBody):
    spellings: ClassVar[Mapping[str, str]] = {
        "max_new_tokens": "max_tokens",
        "min_new_tokens": "min_tokens",
        "json_schema": "response_format",
        "stop_token_ids": "ignore_eos",
    }
    max_tokens: Count | None = None
    n: int = Field(1, ge=1, le=limits.CHOICES)
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat(type="text")
    stop: Stop | Stops | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    # As vLLM and llama.cpp have them.
    min_p: float | None = None
    repetition_penalty: float | None = None
    min_tokens: Count | None = None
    ignore_eos: bool = False
    return_progress: bool = False

    def options(self) -> dict[str, Any]:
        same = {
            "min_p",
            "logit_bias",
            "presence_penalty",
            "frequency_penalty",
            "repetition_penalty",
        }
        return self.model_dump(include=same) | {
            **self.sampling(as_list(self.stop or "")),
            "min_new_tokens": self.min_tokens,
            "stop_token_ids": [] if self.ignore_eos else None,
        }

    def answer_schema(self) -> dict[str, Any] | None:
        format = self.response_format
        return None if format.type == "text" else enforced(format.json_schema)


class Answer(ABC):
    prefix: str
    kinds: tuple[str, str]  # whole, and streamed

    def __init__(self, job: Job, body: Generation, model: str) -> None:
        self.job, self.body = job, body
        self.head: Json = {
            "id": f"{self.prefix}-{uuid.uuid4().hex}",
            "object": self.kinds[body.stream],
        }
        self.head |= {"created": int(time.time()), "model": model}

    @abstractmethod
    def choice(self, index: int, pieces: list[Piece]) -> Json:
        """Of some pieces of a request, or of all."""

    def opening(self, index: int) -> list[Json]:
        """What a stream sends before a request's first piece."""
        return []

    async def response(self) -> Response:
        if self.body.stream:
            return sse.response(self._events(), ping=lambda: ": ping\n\n")
        async for _ in self.job.steps():
            pass
        choices = [self._choice(i, t.pieces) for i, t in enumerate(self.job.transcripts)]
        return as_json(self.head | {"choices": choices, "usage": self._usage()})

    async def _events(self) -> AsyncIterator[str]:
        begun, counts = set[int](), self.body.stream_options.include_usage
        head = self.head | ({"usage": None} if counts else {})
        try:
            async for pieces in self.job.steps():
                lines = [self._progress()] if self.body.return_progress and not begun else []
                for index, piece in pieces:
                    choices = [] if index in begun else self.opening(index)
                    if piece.parts or not piece.event or self.job.vocabulary:
                        choices.append(self._choice(index, [piece]))
                    lines += [_event(head | {"choices": [choice]}) for choice in choices]
                    begun.add(index)
                yield "".join(lines)
        except Refusal as refusal:  # a client takes a stream that merely ends for a whole one
            yield _event(refusal.for_openai())
            return
        if counts:
            yield _event(head | {"choices": [], "usage": self._usage()})
        yield "data: [DONE]\n\n"

    def _choice(self, index: int, pieces: list[Piece]) -> Json:
        transcript = self.job.transcripts[index]
        reason = None if pieces[-1].event else transcript.completion().finish_reason
        return {"index": index, **self.choice(index, pieces), "finish_reason": reason}

    def _progress(self) -> str:
        request = self.job.requests[0]
        return f": read {request.prefilled} of {len(request.params.prompt)}\n\n"

    def _usage(self) -> Json:
        prompt, cached, new = self.job.usage()
        counts = {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}
        return counts | {"prompt_tokens_details": {"cached_tokens": cached}}


def _event(value: Json) -> str:
    return f"data: {json.dumps(value)}\n\n"
