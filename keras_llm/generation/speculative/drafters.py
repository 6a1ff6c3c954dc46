"""Cheap guesses at a text's next tokens, which the model then checks in one step."""

import numpy as np
from keras import ops

from keras_llm.backends import Tensor, Tree, backend
from keras_llm.generation.cache.manager import CacheFullError, CacheManager, KVCache
from keras_llm.generation.engine import Engine, Hidden
from keras_llm.generation.tokens import shared_length

DRAFTS = ("auto", "mtp", "ngram")  # beside a model
MOST_DRAFTS = 7
# First guesses at how often a match of each length goes on. Each text corrects them.
_BY_MATCH = {2: 0.25, 3: 0.35, 4: 0.45, 5: 0.55, 6: 0.6, 7: 0.7}
_FADING = 0.92  # of the earlier verdicts, at each new one


class _Record:
    """An exponential moving average of the acceptance rate."""

    def __init__(self, expected: float) -> None:
        self._right, self._tried = 2 * expected, 2.0

    @property
    def share(self) -> float:
        return self._right / self._tried

    def add(self, is_right: bool) -> None:
        self._right, self._tried = _FADING * self._right + is_right, _FADING * self._tried + 1


class Drafter:
    """Proposes tokens for one request, and tracks its acceptance rate."""

    source: object = None  # drafters with the same one take the same time for a token
    has_cache = False

    def __init__(self) -> None:
        self._record = _Record(0.7)

    @property
    def acceptance(self) -> float:
        return self._record.share

    def note(self, proposed: int, kept: int) -> None:
        for _ in range(kept):
            self._record.add(True)
        if kept < proposed:
            self._record.add(False)

    def observe(self, hidden: Hidden, row: int, count: int) -> None:
        """The model's hidden states for so many tokens of the text, from that row of a step."""

    def available(self, token_ids: list[int]) -> int:
        """How many tokens it could propose now."""
        raise NotImplementedError

    def propose(self, token_ids: list[int], count: int) -> list[int]:
        raise NotImplementedError

    def reset(self, manager: CacheManager | None = None) -> None:
        """Free its KV cache. The next is to come from that manager."""


class NgramDrafter(Drafter):
    """Finds the text's end earlier in the text, and proposes what followed there.

    The text itself shows whether a guess was right, so it learns that without any being checked.
    """

    def __init__(self) -> None:
        super().__init__()
        self._records = {length: _Record(share) for length, share in _BY_MATCH.items()}
        self._tokens, self._found, self._length = np.zeros(0, "int64"), list[int](), 0

    def note(self, proposed: int, kept: int) -> None:
        pass

    def available(self, token_ids: list[int]) -> int:
        if new := token_ids[len(self._tokens) :]:
            for ahead, (token, guess) in enumerate(zip(new, self._found, strict=False)):
                self._records[min(self._length + ahead, MOST_DRAFTS)].add(token == guess)
                if token != guess:
                    break
            self._tokens = np.append(self._tokens, new)
            self._look_up(self._tokens)
        return len(self._found)

    def _look_up(self, tokens: np.ndarray) -> None:
        ends, length = np.flatnonzero(tokens[:-1] == tokens[-1]), 1
        while length < min(MOST_DRAFTS, len(tokens)):
            longer = ends[(ends >= length) & (tokens[ends - length] == tokens[-1 - length])]
            if not len(longer):
                break
            ends, length = longer, length + 1
        self._found, self._length = [], length
        if length in self._records:  # a short match earns a short draft, which fails cheaply
            count, self._record = MOST_DRAFTS if length > 3 else 3, self._records[length]
            self._found = np.resize(tokens[ends[-1] + 1 :][:count], count).tolist()

    def propose(self, token_ids: list[int], count: int) -> list[int]:
        return self._found[:count]


def _likeliest(nothing: Tree, logits: Tensor) -> tuple[Tree, Tensor]:
    return nothing, ops.cast(ops.argmax(logits, axis=-1), "int32")


class DraftModel:
    """A small model, as all the rows that it drafts for share it."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.likeliest = engine, backend.compile(_likeliest, [])


class ModelDrafter(Drafter):
    """Proposes a small model's likeliest tokens."""

    def __init__(self, model: DraftModel) -> None:
        super().__init__()
        self.source = self._model = model
        self._architecture = model.engine.decoder.architecture
        self._cache: KVCache | None = None
        self._snapshot: KVCache | None = None  # from before the drafts, if a state needs that
        self._cached: list[int] = []

    def reset(self, manager: CacheManager | None = None) -> None:
        for cache in (self._cache, self._snapshot):
            if cache and cache.manager.is_sound:
                cache.free()
        self._cache = manager.new_cache(self._model.engine.layout) if manager else None
        self._snapshot, self._cached, self.has_cache = None, [], False

    def available(self, token_ids: list[int]) -> int:
        return (
            min(MOST_DRAFTS, max(self._architecture.context - len(token_ids), 0))
            if self._cache
            else 0
        )

    def propose(self, token_ids: list[int], count: int) -> list[int]:
        try:
            with backend.on_device_of(self._model.engine.variables[0]):
                return self._propose(token_ids, count)
        except CacheFullError:  # so this request does without drafts
            self.reset()
            return []

    def _propose(self, token_ids: list[int], count: int) -> list[int]:
        self.has_cache = True
        cache = self._rewound(min(shared_length(self._cached, token_ids), len(token_ids) - 1))
        # Its embedding may have fewer spare rows than the other model's.
        known = np.minimum(token_ids, self._architecture.vocab_size - 1).astype("int32")
        if len(token_ids) - cache.length > 3:
            logits = self._model.engine.logits_after(cache, known.tolist())
        else:
            logits = [self._decode(cache, token) for token in known[cache.length :, None]][-1]
        self._snapshot = cache.fork(cache.length) if cache.forgets else None
        drafts = [self._model.likeliest([], logits)[1]]
        while len(drafts) < count:
            drafts.append(self._model.likeliest([], self._decode(cache, drafts[-1]))[1])
        tokens = [int(backend.to_numpy(draft)[0]) for draft in drafts]
        self._cached = token_ids + tokens[:-1]
        return tokens

    def _rewound(self, length: int) -> KVCache:
        """Its cache, with that many tokens or as the snapshot has it."""
        assert self._cache
        if self._cache.can_rewind(length):
            self._cache.length = length
        elif self._snapshot:
            self._cache, self._snapshot = self._snapshot, self._cache
        if self._snapshot:
            self._snapshot.free()
        return self._cache

    def _decode(self, cache: KVCache, token: Tensor) -> Tensor:
        engine = self._model.engine
        if engine.can_decode([cache], may_compile=True):
            return engine.decode([cache], token)
        hidden = engine.extend([cache], [np.asarray(backend.to_numpy(token)).tolist()], 1)
        return engine.logits_at(hidden, [0])
