"""What the batching scheduler and the eager one have in common."""

from abc import ABC, abstractmethod

from keras_llm.architecture import Architecture
from keras_llm.generation.cache.budget import Budget
from keras_llm.generation.options import BATCH_SIZE
from keras_llm.generation.requests import Request
from keras_llm.generation.sampling.sampler import Sampler


class BaseScheduler(ABC):
    """`insert` and `remove` may be called at any time, even during a step."""

    sampler: Sampler
    budget: Budget | None = None

    def __init__(self, architecture: Architecture) -> None:
        self._ropes = ropes = architecture.ropes_that_follow_length
        # Keys that were rotated for one regime cannot serve a sequence that has another.
        self._rope_regime = lambda length: tuple(rope.regime(length) for rope in ropes)
        self._requests: dict[Request, None] = {}
        self._most_requests = BATCH_SIZE

    def prepare_to_serve(self, slots: int, context: int) -> None:
        """Expect up to `slots` requests at once, each of up to `context` tokens."""
        self._most_requests = slots

    def check_fits(self, prompt: int, new: int) -> None:
        """Raise if a text of so many tokens could not run even alone."""
        if self.budget:
            self.budget.check(prompt, new)

    def refresh_budget(self) -> None:  # noqa: B027  only a paged cache has one
        """Let the budget follow the free memory, before a call's requests are checked."""

    def requests(self) -> list[Request]:
        return list(self._requests)

    def insert(self, request: Request) -> None:
        self._requests[request] = None

    def remove(self, request: Request) -> None:
        request.removed = True

    @abstractmethod
    def running(self) -> int: ...

    @abstractmethod
    def next(self) -> None:
        """Run one step, and append its tokens to the requests."""

    @abstractmethod
    def free_finished(self) -> None:
        """Free what the requests that have ended held."""

    def _rope_switched(self, request: Request) -> bool:
        """A dynamic RoPE changes with each token, and leaves the earlier keys as they are."""
        pairs = zip(self._ropes, request.rope_regime, strict=True)
        return any(
            r.kind == "longrope" and r.regime(len(request.token_ids)) != old for r, old in pairs
        )
