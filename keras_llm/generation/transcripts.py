"""A request's events as text, as the parts of a reply, and in the end as a `Completion`."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from keras_llm.generation.requests import Event, Request
from keras_llm.generation.structured.grammar import ExactText
from keras_llm.text.chat.replies import Part, ReplyReader
from keras_llm.text.streaming import TextStream


@dataclass(frozen=True)
class Completion:
    """One continuation of a prompt.

    Attributes:
        text: The new text, as `generate` or `chat` gives it.
        token_ids: The new tokens, with the one that stopped them.
        logprobs: For each, the logarithm of the model's probability, before any option acts.
        top_logprobs: For each, those of the likeliest tokens by their ids, the largest first.
        finish_reason: `"stop"`, `"tool_calls"`, or `"length"` if it ran out of tokens or context.
        content: A reply's text without its reasoning and its calls.
        reasoning: None if it has none.
        tool_calls: Each is `{"id": ..., "type": "function", "function": {"name": ...,
            "arguments": {...}}}`.
    """

    text: str
    token_ids: list[int]
    logprobs: list[float]
    top_logprobs: list[dict[int, float]]
    finish_reason: Literal["stop", "length", "tool_calls"]
    content: str = ""
    reasoning: str | None = None
    tool_calls: list[dict[str, Any]] = field(default_factory=list)

    @property
    def message(self) -> dict[str, Any]:
        """The reply, to append to its conversation."""
        extras = {"reasoning_content": self.reasoning, "tool_calls": self.tool_calls}
        own = {"role": "assistant", "content": self.content}
        return own | {name: value for name, value in extras.items() if value}


class Piece(NamedTuple):
    """What one event adds. The last of a request has none.

    Attributes:
        spelling: The events whose tokens begin to spell the content in `parts`.
    """

    text: str
    parts: list[Part]
    event: Event | None
    spelling: Sequence[Event] = ()


def values_of(pieces: list[Piece], kind: str) -> list[Any]:
    return [part.value for piece in pieces for part in piece.parts if part.kind == kind]


class Transcript:
    def __init__(
        self, request: Request, text: TextStream | ExactText, reader: ReplyReader | None
    ) -> None:
        self.request, self._text, self._reader = request, text, reader
        self.pieces: list[Piece] = []
        self.events: list[Event] = []
        # Each stretch of text that has been read: where it ends, and the events that made it.
        self._ends, self._makers = list[int](), [list[Event]()]
        self._shown = self._content = self._spelt = 0  # characters given out, and stretches

    def push(self, event: Event | None) -> Piece:
        """None ends it. A stop string ends the request."""
        if event is None:
            text = self._text.finish()
        else:
            self.events.append(event)
            is_end = event.reason == "stop" and event.token in self.request.options.stop_token_ids
            text = "" if is_end else self._text.push(event.token)
            if not is_end and event.token not in self._text.hidden:
                self._makers[-1].append(event)
        if self._reader:
            piece = self._read(self._reader, text, event)
        else:
            piece = Piece(text, [Part("content", text)] if text else [], event)
        if self.stop_string:
            self.request.removed = True
        self.pieces.append(piece)
        return piece

    def _read(self, reader: ReplyReader, text: str, event: Event | None) -> Piece:
        parts = reader.push(text) + ([] if event else reader.finish(self._is_cut()))
        if text:
            self._ends.append(len(reader.text))
            self._makers.append([])
        size = sum(len(value) for kind, value in parts if kind == "content")
        spelling = list[Event]()
        for place in reader.places[self._content : self._content + size]:
            if (stretch := bisect.bisect(self._ends, place)) >= self._spelt:
                spelling, self._spelt = spelling + self._makers[stretch], stretch + 1
        shown = reader.text[self._shown : reader.settled]
        self._shown, self._content = self._shown + len(shown), self._content + size
        return Piece(shown, parts, event, spelling)

    @property
    def stop_string(self) -> str:
        """The one that ended it, or else empty."""
        return self._text.stopped or (self._reader.stopped if self._reader else "")

    def _is_cut(self) -> bool:
        rules, is_full = self.request.options.rules, len(self.events) == self.request.max_new_tokens
        was_forced = is_full and rules and rules.forced_eos_token_id
        has_ended = self.events and self.events[-1].reason == "stop" and not was_forced
        return not (self.stop_string or has_ended)

    def text(self) -> str:
        return "".join(piece.text for piece in self.pieces)

    def completion(self) -> Completion:
        calls = values_of(self.pieces, "call")
        return Completion(
            self.text(),
            [event.token for event in self.events],
            [event.logprob or 0.0 for event in self.events],
            [event.top or {} for event in self.events],
            "length" if self._is_cut() else "tool_calls" if calls else "stop",
            "".join(values_of(self.pieces, "content")),
            "".join(values_of(self.pieces, "reasoning")) or None,
            calls,
        )
