"""OpenAI's `/v1/completions`: a text or ids to continue."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, Literal

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from keras_llm.generation.calls import Call
from keras_llm.generation.requests import Event
from keras_llm.generation.transcripts import Piece
from keras_llm.serving import limits
from keras_llm.serving.apis.choices import Answer, Generation
from keras_llm.serving.conversation.preparing import Preparer
from keras_llm.serving.protocol.bodies import Prompts, as_list
from keras_llm.serving.protocol.refusals import Json
from keras_llm.serving.service import Service

_USUAL_TOKENS = 16  # as at OpenAI


class CompletionBody(Generation):
    main = "prompt"
    prompt: Prompts
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=limits.TOP_LOGPROBS)
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""

    def call(self, preparer: Preparer) -> Call:
        given = self.options() | {"json_schema": self.answer_schema()}
        given["max_new_tokens"] = _USUAL_TOKENS if self.max_tokens is None else self.max_tokens
        stop = given.pop("stop")  # the library keeps it from a constraint, and OpenAI does not
        call = preparer.texts(as_list(self.prompt), given, self.max_tokens)
        call = replace(call, options=replace(call.options, stop=tuple(stop or call.options.stop)))
        if self.echo and self.logprobs is not None:
            call = replace(call, prompts=[p._replace(scored=len(p.ids) - 1) for p in call.prompts])
        return call.repeated(self.n, self.logprobs)


async def create(service: Service, request: Request) -> Response:
    body = await CompletionBody.read(request, limits.BODY_BYTES)
    target, prompts = service.target(body.model, "generate"), as_list(body.prompt)
    job = await target.start(request, body, body.call, len(prompts), body.n)
    caller = target.model.caller
    decode, hidden = caller.decoder.required_tokenizer().decode, caller.codec.special_tokens
    echoes = [p if isinstance(p, str) else decode(p) for p in prompts] if body.echo else []
    return await TextAnswer(job, body, target.name, echoes=echoes, hidden=hidden).response()


class TextAnswer(Answer):
    """`echoes` holds each prompt's text, if it is to be repeated. `hidden` tokens add no text."""

    prefix, kinds = "cmpl", ("text_completion", "text_completion")

    def __init__(self, *given: Any, echoes: list[str], hidden: Collection[int]) -> None:
        super().__init__(*given)
        self._echoes, self._hidden, self._ends = echoes, hidden, [0] * len(self.job.requests)
        self._unechoed = set(range(len(self.job.requests)) if echoes else ())

    def choice(self, index: int, pieces: list[Piece]) -> Json:
        request, text = self.job.requests[index], "".join(piece.text for piece in pieces)
        echo, echoed = "", []
        if index in self._unechoed:
            self._unechoed.remove(index)
            echo = self._echoes[index // self.body.n]
            echoed = [Event(request.token_ids[0]), *request.scores]
        if not self.job.vocabulary:
            return {"text": echo + text, "logprobs": None}
        offsets, new = self._offsets_in(echo, echoed), [p.event for p in pieces if p.event]
        self._ends[index] += len(echo)
        for event in new:
            offsets.append(self._ends[index])
            if event.token not in self._hidden:
                self._ends[index] += _characters(self.job.vocabulary.decode_bytes([event.token]))
        if not self.body.stream:  # the tokens of a stop string lie past the text
            offsets = [min(offset, len(echo + text)) for offset in offsets]
        return {"text": echo + text, "logprobs": self._logprobs(echoed + new, offsets)}

    def _offsets_in(self, echo: str, events: list[Event]) -> list[int]:
        """The tokenizer may have added a token, or a space, that the text does not have."""
        text, at, offsets = echo.encode(), 0, [0]
        for event in events:
            raw = self.job.vocabulary.decode_bytes([event.token])
            found = next((r for r in (raw, raw.removeprefix(b" ")) if text.startswith(r, at)), b"")
            offsets.append(offsets[-1] + _characters(found))
            at += len(found)
        return offsets[:-1]

    def _logprobs(self, events: list[Event], offsets: list[int]) -> Json:
        return {
            "tokens": [self.job.token_text(event.token)[0] for event in events],
            "token_logprobs": [event.logprob for event in events],
            "top_logprobs": list(map(self._top, events)),
            "text_offset": offsets,
        }

    def _top(self, event: Event) -> dict[str, float] | None:
        if event.logprob is None:
            return None
        top: dict[str, float] = {}
        for token, logprob in [*(event.top or {}).items(), (event.token, event.logprob)]:
            top.setdefault(self.job.token_text(token)[0], logprob)
        return top


def _characters(raw: bytes) -> int:
    """How many begin in these bytes."""
    return sum(byte & 0xC0 != 0x80 for byte in raw)
