"""One call of a model's methods: its requests, and their events as text."""

from __future__ import annotations

import hashlib
import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from collections.abc import Generator as Closable
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from keras_llm.generation.generator import Generator
from keras_llm.generation.options import Options
from keras_llm.generation.requests import Event, Request, RequestParams
from keras_llm.generation.speculative.drafters import Drafter
from keras_llm.generation.structured.grammar import ExactText, Grammar
from keras_llm.generation.transcripts import Completion, Piece, Transcript
from keras_llm.text.chat.dialogue import Dialogue
from keras_llm.text.streaming import TextStream
from keras_llm.utils.progress import progress_bar
from keras_llm.vision.prompts import PromptImages


class Prompt(NamedTuple):
    """Token ids, of which the last `scored` get a log-probability, and what holds for its reply.

    `adapter` is a digest. `ends` are the stop tokens that it adds.
    """

    ids: Any
    scored: int = 0
    grammar: Grammar | None = None
    dialogue: Dialogue | None = None
    inputs_embeds: np.ndarray | None = None
    placeholders: int = 0
    images: PromptImages | None = None
    adapter: bytes | None = None
    ends: frozenset[int] = frozenset()


@dataclass(frozen=True)
class Call:
    """Checked prompts and options. Nothing runs until a result is read.

    Attributes:
        text_of: Makes the stream that turns a prompt's new tokens into text, up to a stop string.
    """

    generator: Generator
    prompts: Sequence[Prompt]
    options: Options
    text_of: Callable[[Any, Sequence[str]], TextStream] | None = None
    is_chat: bool = False
    new_drafter: Callable[[], Drafter] | None = None
    logprobs: int | None = None

    def repeated(self, n: int, logprobs: int | None) -> Call:
        return replace(self, prompts=[p for p in self.prompts for _ in range(n)], logprobs=logprobs)

    def params(self) -> Iterator[RequestParams]:
        copies: Counter[bytes] = Counter()
        for prompt in self.prompts:
            images = [own.image.digest for own in prompt.images.placed] if prompt.images else []
            digest = hashlib.sha256(b"".join([np.int32(prompt.ids).tobytes(), *images])).digest()
            ends = self.options.stop_token_ids | prompt.ends
            yield RequestParams(
                prompt.ids,
                replace(self.options, stop_token_ids=ends) if prompt.ends else self.options,
                copy=copies[digest],
                scored=prompt.scored,
                logprobs=self.logprobs,
                is_chat_turn=self.is_chat,
                grammar=prompt.grammar and prompt.grammar.copy(),
                drafter=self.new_drafter() if self.new_drafter else None,
                inputs_embeds=prompt.inputs_embeds,
                placeholders=prompt.placeholders,
                images=prompt.images,
                adapter=prompt.adapter,
            )
            copies[digest] += 1

    def transcript(self, index: int, request: Request) -> Transcript:
        assert self.text_of
        ids, _, grammar, dialogue, *_ = self.prompts[index]
        anywhere, reader = self.options.stop, None
        if dialogue:
            anywhere, in_content = dialogue.parted(self.options.stop)
            anywhere = () if grammar else anywhere  # no call is to be cut short
            reader = dialogue.reader(bool(grammar), in_content)
        text = ExactText(grammar, anywhere) if grammar else self.text_of(ids, anywhere)
        return Transcript(request, text, reader)

    def events(self) -> Closable[tuple[int, Request, Event | None], None, None]:
        """`Generator.run`, with a progress bar."""
        options, count = self.options, len(self.prompts)
        shown = count > options.batch_size if options.progress is None else options.progress
        context = self.generator.engine.decoder.architecture.longest_text
        events = self.generator.run(self.params(), options.batch_size, self.is_chat)
        with closing(events), progress_bar(shown, count, "prompt") as bar:
            for index, request, event in events:
                yield index, request, event
                if event is None:
                    bar.update()
                elif event.reason == "length" and len(request.token_ids) == request.context:
                    _warn_if_cut(request, context)

    def pieces(self) -> Closable[tuple[int, Transcript, Piece], None, None]:
        unfinished: dict[int, Transcript] = {}
        with closing(self.events()) as events:
            for index, request, event in events:
                transcript = unfinished.pop(index, None) or self.transcript(index, request)
                if event:
                    unfinished[index] = transcript
                yield index, transcript, transcript.push(event)

    def stream(self) -> Iterator[str]:
        with closing(self.pieces()) as pieces:
            yield from (piece.text for *_, piece in pieces if piece.text)

    def ids(self) -> list[list[int]]:
        with closing(self.events()) as events:
            return _in_order(
                {index: request.new_ids for index, request, event in events if event is None}
            )

    def scores(self) -> list[float]:
        with closing(self.events()) as events:
            return _in_order({i: math.fsum(s.logprob or 0 for s in r.scores) for i, r, _ in events})

    def texts(self) -> list[str]:
        with closing(self.pieces()) as pieces:
            return _in_order({i: whole.text() for i, whole, piece in pieces if not piece.event})

    def completions(self) -> list[Completion]:
        with closing(self.pieces()) as pieces:
            return _in_order({i: all_.completion() for i, all_, piece in pieces if not piece.event})


def _in_order(results: dict[int, Any]) -> list[Any]:
    return [results[index] for index in range(len(results))]


def _warn_if_cut(request: Request, context: int) -> None:
    if len(request.events) < request.options.max_new_tokens and not request.removed:
        full = "context" if request.context == context else "KV cache (kv_cache_memory)"
        warnings.warn(
            f"The {full} of {request.context} tokens is full, so the text ends here.", stacklevel=2
        )
