"""What the scheduler is asked for, and what comes of it."""

import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from keras_llm.backends import backend
from keras_llm.generation.cache.disk import StoredPrefix
from keras_llm.generation.cache.manager import KVCache
from keras_llm.generation.options import Options
from keras_llm.generation.speculative.drafters import Drafter
from keras_llm.generation.structured.grammar import Grammar
from keras_llm.generation.tokens import shared_length
from keras_llm.vision.prompts import PromptImages, first_difference

Reason = Literal["stop", "length"]


@dataclass(frozen=True)
class RequestParams:
    """One text to continue.

    Attributes:
        copy: How many equal prompts came before it in its call. Each draws other numbers.
        scored: So many of the prompt's last tokens get a log-probability.
        logprobs: How many of the likeliest tokens to list. With None, nothing is computed.
        is_chat_turn: A later prompt may go on from this one, after rewriting its end.
        inputs_embeds: [prompt, hidden], in the place of its tokens' vectors.
        placeholders: So many of the prompt's ids only stand for those vectors.
        adapter: The digest of one in the engine's `LoraStacks`.
    """

    prompt: Sequence[int]
    options: Options
    copy: int = 0
    scored: int = 0
    logprobs: int | None = None
    is_chat_turn: bool = False
    grammar: Grammar | None = None
    drafter: Drafter | None = None
    inputs_embeds: np.ndarray | None = None
    placeholders: int = 0
    images: PromptImages | None = None
    adapter: bytes | None = None


@dataclass(eq=False)
class Revision:
    """One for all the requests that find the same weights. Only those share a prefix.

    Attributes:
        key: The model's in the prompt cache, as the first of them found it.
    """

    is_outdated: bool = False
    key: bytes | None = None


class Event(NamedTuple):
    """A token. The last of a request has the `reason` for which it ends."""

    token: int
    logprob: float | None = None
    top: dict[int, float] | None = None
    reason: Reason | None = None


class Request:
    """A request in progress. Its `events` are the record: all the rest can be made from them.

    Attributes:
        call: The same for the requests that were asked for together.
        context: The most tokens that its text can have, in the model and in the KV cache.
        token_ids: The prompt and the new tokens.
        max_new_tokens: The option, or less if the context leaves no more room.
        scores: An event for each of the prompt's scored tokens.
        removed: Any thread may set it, and the request then leaves before the next step.
        prefilled: How much of the prompt is in a cache. `reused` of that came from another request.
        stored: Its blocks in the prompt cache, if there is one.
    """

    def __init__(
        self, params: RequestParams, call: object, revision: Revision, context: int
    ) -> None:
        self.params, self.options = params, params.options
        self.call, self.revision = call, revision if params.inputs_embeds is None else Revision()
        self.context = context
        self.token_ids = list(map(int, params.prompt))
        limit = min(self.options.max_length or context, context)
        self.max_new_tokens = max(min(self.options.max_new_tokens, limit - len(self.token_ids)), 0)
        self.events: list[Event] = []
        self.scores: list[Event] = []
        self.error: Exception | None = None
        self.removed = False
        self.prefilled = self.reused = 0
        self.stored: StoredPrefix | None = None
        self.rope_regime: tuple[int, ...] = ()
        # A request draws the same numbers alone and in a batch, with any drafter.
        seed = self.options.seed
        self._seed = np.random.SeedSequence(
            backend.min_over_processes(secrets.randbits(64))
            if seed is None
            else [seed, params.copy, *self.token_ids]
        )
        self._uniforms = np.zeros(0, "float32")

    @property
    def finished(self) -> bool:
        made_all = bool(self.events[-1].reason) if self.events else not self.max_new_tokens
        return self.removed or bool(self.error) or (made_all and not self.unscored)

    @property
    def unscored(self) -> int:
        return self.params.scored - len(self.scores)

    @property
    def first_needed(self) -> int:
        """The first position whose logits are still wanted."""
        return len(self.token_ids) - 1 - self.unscored

    @property
    def new_ids(self) -> list[int]:
        return self.token_ids[len(self.params.prompt) :]

    def shared_with(self, other: "Request") -> int:
        """How many tokens both begin with. Equal ids differ by their image or adapter."""
        if self.params.adapter != other.params.adapter:
            return 0
        shared = shared_length(self.token_ids, other.token_ids)
        return first_difference(self.params.images, other.params.images, shared)

    def resumable(self, length: int) -> int:
        """The most, up to that length, from which a prefill can go on: no two-way span is cut."""
        span = self.params.images and self.params.images.two_way_span(length)
        return span.start if span else length

    def since(self, seen: int) -> Iterator[Event | None]:
        """Its events from that one on, and then None if it has ended. Its error is raised."""
        finished = self.finished  # first, because another thread may add events
        while seen < len(self.events) and not self.removed:
            yield self.events[seen]
            seen += 1
        if self.error and not self.removed:
            raise self.error
        if finished or self.removed:
            yield None

    def uniform(self, index: int) -> float:
        """The random number for its new token of that index."""
        if index >= len(self._uniforms):
            self._uniforms = np.random.default_rng(self._seed).random(2 * index + 64, np.float32)
        return self._uniforms[index]

    def append(self, event: Event) -> None:
        grammar, token = self.params.grammar, event.token
        reason: Reason | None = None
        stops = self.options.stop_token_ids
        if grammar.stops_at(self.new_ids, token, stops) if grammar else token in stops:
            reason = "stop"
        elif len(self.events) + 1 == self.max_new_tokens:
            reason = "length"
        self.events.append(event._replace(reason=reason))
        self.token_ids.append(token)

    @property
    def final_length(self) -> int:
        return len(self.params.prompt) + self.max_new_tokens

    def note_reused(self, length: int) -> None:
        self.prefilled, self.reused = length, self.reused if self.events else length

    def save(self, cache: KVCache, with_state: bool = False) -> None:
        if self.stored and not self.error:
            self.stored.save(cache, with_state)

    def reset(self) -> None:
        self.token_ids = [*map(int, self.params.prompt), *(event.token for event in self.events)]
        for helper in (self.params.grammar, self.params.drafter):
            if helper:
                helper.reset()
