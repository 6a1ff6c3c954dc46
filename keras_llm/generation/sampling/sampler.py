"""Gathers each request's options into tensors, and reads the chosen tokens back."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from keras_llm.backends import Step, Tensor, backend
from keras_llm.generation.options import NO_CUTOFFS
from keras_llm.generation.requests import Event, Request
from keras_llm.generation.sampling import distribution
from keras_llm.generation.structured.grammar import DeadEndError
from keras_llm.generation.tokens import power_of_two

FEWEST_CANDIDATES, FEWEST_LISTED = 64, 8
_GREEDY = (0, 1, 1, 0, 1, 0)
_NOT_FINITE = (
    "The model's logits are NaN or infinite. In float16 this is usually overflow: use bfloat16 or "
    "float32. Otherwise the weights are damaged."
)


class SamplePoint(NamedTuple):
    """Where a token is wanted: a `known` one of the prompt, or a new one after some `drafts`."""

    request: Request
    drafts: Sequence[int] = ()
    known: int | None = None


SamplePoints = Sequence[SamplePoint | None]  # one for each row of the logits


class Sampler:
    """Several schedulers may share one, each in a thread of its own."""

    def __init__(self, vocab_size: int, eager: bool = False) -> None:
        self.vocab_size, self._is_eager = vocab_size, eager
        self._steps: dict[Any, Step] = {}
        self._zeros: dict[tuple[int, str], Tensor] = {}

    def choose(self, logits: Tensor, points: SamplePoints) -> Tensor:
        """Sample a token for each row of the logits. They stay on the device."""
        if all(not point or point.known is not None for point in points):
            return np.array([point.known if point else 0 for point in points], "int32")
        settings, widest = np.empty((len(points), len(_GREEDY)), "float32"), 1
        kinds = {"bias": "float32", "seen": "bool", "lowered": "float32"}
        changes: dict[str, np.ndarray] = {}
        for index, point in enumerate(points):
            settings[index] = _GREEDY
            if not point:
                continue

            def own(name: str, index: int = index) -> np.ndarray:
                if name not in changes:
                    changes[name] = np.zeros((len(points), self.vocab_size), kinds[name])
                return changes[name][index]

            if point.known is not None:
                own("bias")[:] = -np.inf
                own("bias")[point.known] = 0
                continue
            (request, drafts, _), o = point, point.request.options
            top_k = (o.top_k or self.vocab_size) if o.temperature else 1
            uniform = request.uniform(len(request.events) + len(drafts)) if o.temperature else 0
            settings[index] = o.temperature, top_k, o.top_p, o.min_p, o.repetition_penalty, uniform
            widest = max(widest, top_k)
            try:
                _change_logits(point, own)
            except ValueError as error:
                request.error = error
        cutoffs = [point.request.options.cutoffs if point else () for point in points]
        if any(cutoffs):
            each = [own or tuple(NO_CUTOFFS.values()) for own in cutoffs]
            settings = np.hstack([settings, np.array(each, "float32")])
        candidates = min(power_of_two(widest, FEWEST_CANDIDATES), self.vocab_size)
        rows, step = len(points), self._step(distribution.choose, candidates=candidates)
        tensors = [changes.get(name, self._unchanged(rows, dtype)) for name, dtype in kinds.items()]
        return step([], logits, settings, *tensors)[1]

    def read(
        self, logits: Tensor, tokens: Tensor, points: SamplePoints
    ) -> Callable[[], list[Event]]:
        """Queues the copies to the host. The result waits for them, and for nothing later."""
        wishes = (point.request.params.logprobs for point in points if point)
        asked = [count for count in wishes if count is not None]
        most = max(asked, default=0)
        count = most and min(power_of_two(most, FEWEST_LISTED), self.vocab_size)
        fetched = (lambda: tokens) if isinstance(tokens, np.ndarray) else backend.fetch(tokens)
        if not asked:
            return lambda: list(map(Event, fetched().tolist()))
        describe = self._step(distribution.describe, count=count)
        described = backend.fetch(describe([], logits, tokens)[1])

        def events() -> list[Event]:
            found = []
            for token, numbers, point in zip(fetched().tolist(), described(), points, strict=True):
                listed = point and point.request.params.logprobs
                if listed is None:
                    found.append(Event(token))
                    continue
                own, best, ids = np.split(numbers, [1, 1 + count])
                top = dict(zip(map(int, ids[:listed]), best.tolist(), strict=False))
                token = token if math.isfinite(own[0]) else distribution.INVALID
                found.append(Event(token, float(own[0]), top))
            return found

        return events

    def sample_at(
        self,
        logits_at: Callable[[list[int]], Tensor],
        wanted: Mapping[int, SamplePoint | None],
        least: int = 1,
    ) -> None:
        """`sample` at these positions, padded to a size that compiles seldom."""
        spare = power_of_two(len(wanted), least) - len(wanted)
        logits, points = logits_at([*wanted, *[0] * spare]), [*wanted.values(), *[None] * spare]
        self.sample(logits, points)

    def sample(self, logits: Tensor, points: SamplePoints) -> None:
        append_events(points, self.read(logits, self.choose(logits, points), points)())

    def _step(self, function: Callable[..., Any], **sizes: int) -> Step:
        if self._is_eager:
            return lambda state, *x: function(state, *map(ops.convert_to_tensor, x), **sizes)
        if (key := (function, *sizes.values())) not in self._steps:
            self._steps[key] = backend.compile(functools.partial(function, **sizes), [])
        return self._steps[key]

    def _unchanged(self, rows: int, dtype: str) -> Tensor:
        if (zeros := self._zeros.get((rows, dtype))) is None:
            zeros = self._zeros[rows, dtype] = ops.zeros((rows, self.vocab_size), dtype)
        return zeros

    def free_buffers(self) -> None:
        self._zeros = {key: zeros for key, zeros in [*self._zeros.items()] if key[0] == 1}


def _change_logits(point: SamplePoint, own: Callable[[str], np.ndarray]) -> None:
    (request, drafts, _), options = point, point.request.options
    unknown = request.params.placeholders
    if options.repetition_penalty != 1:
        own("seen")[[*request.token_ids[unknown:], *drafts]] = True
    if options.presence_penalty or options.frequency_penalty:
        tokens, counts = np.unique(
            np.array([*request.new_ids, *drafts], "int64"), return_counts=True
        )
        own("lowered")[tokens] = options.presence_penalty + options.frequency_penalty * counts
    new, prompt = len(request.events) + len(drafts), len(request.params.prompt)
    grammar = request.params.grammar
    may_stop = new >= options.min_new_tokens and prompt + new >= options.min_length
    limit = options.reasoning_budget
    closing = limit.closing if limit and limit.is_spent([*request.new_ids, *drafts]) else None
    if may_stop and closing is None and not (grammar or options.logit_bias or options.rules):
        return
    bias = own("bias")
    bias[list(options.logit_bias)] = list(options.logit_bias.values())
    if grammar:
        allowed = grammar.allowed([*request.new_ids, *drafts], options.stop_token_ids, may_stop)
        # Reasoning leaves half of the tokens to what the grammar is there for.
        end = grammar.reasoning_end
        if end is not None and allowed[end] and 2 * new >= request.max_new_tokens:
            allowed = np.arange(len(allowed)) == end
        np.copyto(bias, -np.inf, where=~allowed)
    elif not may_stop:
        bias[[token for token in options.stop_token_ids if token < len(bias)]] = -np.inf
    if options.rules:
        ruled, is_last = bias.copy(), new + 1 == request.max_new_tokens
        options.rules.apply(
            ruled, [*request.token_ids[unknown:], *drafts], prompt - unknown, is_last
        )
        if grammar:
            ruled[~allowed] = -np.inf
        if not grammar or ruled.max() > -np.inf:  # a constraint overrules what would leave no way
            bias[:] = ruled
    if closing is not None and bias[closing] > -np.inf:
        bias[:] = np.where(np.arange(len(bias)) == closing, 0, -np.inf)
    if bias.max() == -np.inf and not drafts:
        raise DeadEndError("logit_bias, min_new_tokens or the constraint leave no token to choose.")


def append_events(points: SamplePoints, events: Sequence[Event]) -> None:
    """Give requests their tokens. One after drafts counts only if those were all accepted."""
    starts = {point.request: len(point.request.token_ids) for point in points if point}
    for point, event in zip(points, events, strict=True):
        if not point or point.request.finished:
            continue
        request, drafts, known = point
        if request.token_ids[starts[request] :] != list(drafts):
            continue
        try:
            if event.token == distribution.INVALID:
                raise FloatingPointError(_NOT_FINITE)
            (request if known is None else request.scores).append(event)
        except (ValueError, FloatingPointError) as error:
            request.error = error
