"""One call of a model's methods: its requests, and their events as text."""

from __future__ import annotations

import hashlib
import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from collections.abc import Generator as Closable
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from keras_llm.generation.drafters import Drafter
from keras_llm.generation.generator import Generator
from keras_llm.generation.grammar import ExactText, Grammar
from keras_llm.generation.options import Options
from keras_llm.generation.rows import Event, Reason, Request, Row
from keras_llm.text.streaming import TextStream


@dataclass(frozen=True)
class Completion:
    """One continuation of a prompt.

    Attributes:
        text: The new text, as `generate` or `chat` gives it.
        token_ids: The new tokens, with the one that stopped them.
        logprobs: For each, the logarithm of the model's probability, before any option acts.
        top_logprobs: For each, those of the likeliest tokens by their ids, the largest first.
        finish_reason: `"stop"`, or `"length"` if it ran out of tokens or of context.
    """

    text: str
    token_ids: list[int]
    logprobs: list[float]
    top_logprobs: list[dict[int, float]]
    finish_reason: Reason


@dataclass(frozen=True)
class Call:
    """All has been checked. Nothing runs until a result is read.

    Attributes:
        text_of: Makes the stream that turns a prompt's new tokens into text.
        scored: For each prompt, how many of its last tokens to score.
    """

    generator: Generator
    prompts: Sequence[Any]
    options: Options
    text_of: Callable[[Any], TextStream] | None = None
    is_chat: bool = False
    grammar: Grammar | None = None
    new_drafter: Callable[[], Drafter] | None = None
    logprobs: int | None = None
    scored: Sequence[int] = ()

    def _requests(self) -> Iterator[Request]:
        copies: Counter[bytes] = Counter()
        for index, prompt in enumerate(self.prompts):
            digest = hashlib.sha256(np.asarray(prompt, "int32").tobytes()).digest()
            yield Request(
                prompt,
                self.options,
                copy=copies[digest],
                scored=self.scored[index] if self.scored else 0,
                logprobs=self.logprobs,
                is_turn=self.is_chat,
                grammar=self.grammar and self.grammar.copy(),
                drafter=self.new_drafter() if self.new_drafter else None,
            )
            copies[digest] += 1

    def events(self) -> Closable[tuple[int, Row, Event | None], None, None]:
        """`Generator.run`, with a progress bar."""
        options, count = self.options, len(self.prompts)
        shown = count > options.batch_size if options.progress is None else options.progress
        context = self.generator.engine.decoder.architecture.longest_text
        events = self.generator.run(self._requests(), options.batch_size, self.is_chat)
        with closing(events), _progress(count, shown) as advance:
            for index, row, event in events:
                yield index, row, event
                if event is None:
                    advance()
                elif event.reason == "length" and len(row.text) == context and not row.removed:
                    _warn_if_cut(row, context)

    def pieces(self) -> Closable[tuple[int, str, Event | None, bool], None, None]:
        """Each event with its text, and whether its row has stopped by then."""
        assert self.text_of
        texts: dict[int, TextStream | ExactText] = {}
        with closing(self.events()) as events:
            for index, row, event in events:
                if index not in texts:
                    exact = self.grammar and ExactText(self.grammar)
                    texts[index] = exact or self.text_of(row.request.prompt)
                text = texts[index]
                if event is None:
                    yield index, texts.pop(index).finish(), None, text.stopped
                    continue
                is_end = event.reason == "stop" and event.token in self.options.stop_token_ids
                piece = "" if is_end else text.push(event.token)
                if text.stopped:
                    self.generator.scheduler.remove(row)
                yield index, piece, event, text.stopped

    def stream(self) -> Iterator[str]:
        with closing(self.pieces()) as pieces:
            yield from (piece for _, piece, *_ in pieces if piece)

    def ids(self) -> list[list[int]]:
        with closing(self.events()) as events:
            ended = {index: row.new for index, row, event in events if event is None}
        return [ended[index] for index in range(len(ended))]

    def scores(self) -> list[float]:
        with closing(self.events()) as events:
            ended = {i: math.fsum(s.logprob or 0 for s in row.scores) for i, row, _ in events}
        return [ended[index] for index in range(len(ended))]

    def texts(self) -> list[str]:
        texts = [""] * len(self.prompts)
        with closing(self.pieces()) as pieces:
            for index, piece, *_ in pieces:
                texts[index] += piece
        return texts

    def completions(self) -> list[Completion]:
        texts, stops = [""] * len(self.prompts), [False] * len(self.prompts)
        events: list[list[Event]] = [[] for _ in self.prompts]
        with closing(self.pieces()) as pieces:
            for index, piece, event, stopped in pieces:
                texts[index] += piece
                events[index] += [event] if event else []
                stops[index] |= stopped or bool(event and event.reason == "stop")
        return [
            Completion(
                text,
                [event.token for event in own],
                [event.logprob or 0.0 for event in own],
                [event.top or {} for event in own],
                "stop" if stopped else "length",
            )
            for text, own, stopped in zip(texts, events, stops, strict=True)
        ]


def _warn_if_cut(row: Row, context: int) -> None:
    if len(row.events) < row.options.max_new_tokens:
        warnings.warn(
            f"The context of {context} tokens is full, so the text ends here.", stacklevel=2
        )


@contextmanager
def _progress(total: int, shown: bool) -> Iterator[Callable[[], Any]]:
    if not shown:
        yield lambda: None
        return
    from tqdm.auto import tqdm

    with tqdm(total=total, unit="prompt") as bar:
        yield bar.update
