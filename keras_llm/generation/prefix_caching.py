"""Finds the longest part of a prompt whose KV cache exists already."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from keras_llm.generation.cache.layout import BLOCK, LONGEST_CHUNK
from keras_llm.generation.cache.manager import KVCache, bytes_of
from keras_llm.generation.requests import Request

MOST_KEPT = 256
# Unless the user has chosen a budget. The latest request's prefixes are kept whatever their size.
KEPT_BYTES, KEPT_PLAIN_TEXTS = 2**30, 4
_REWRITTEN = 8  # the tokens at a prompt's end that a template may change in the next turn


@dataclass(eq=False)
class Prefix:
    """The start of a request's text, as it lies in a cache.

    Attributes:
        is_of_its_turn: It is of no more use once the conversation has gone on.
    """

    request: Request
    cache: KVCache
    is_of_its_turn: bool = False

    def shared_with(self, request: Request) -> int:
        own = self.request
        if request.revision is not own.revision or request.rope_regime != own.rope_regime:
            return 0
        shared = min(own.shared_with(request), self.cache.length, request.first_needed)
        # Only whole chunks round as they would if read again, so that a call repeats exactly.
        if own.finished and request.call is not own.call and not request.params.is_chat_turn:
            return min(shared, len(own.params.prompt)) // LONGEST_CHUNK * LONGEST_CHUNK
        return shared

    def of_use_to(self, request: Request) -> int:
        shared = request.resumable(self.shared_with(request))
        return shared if self.cache.can_rewind(shared) else 0

    def is_superseded_by(self, request: Request) -> bool:
        own, prompt = self.request, len(self.request.params.prompt)
        is_later = request is not own and len(request.params.prompt) > prompt
        goes_on = is_later and own.shared_with(request) >= prompt - _REWRITTEN
        return self.is_of_its_turn and goes_on and request.revision is own.revision


class PrefixCache:
    """The caches that no request is using, from the least recently used on.

    Args:
        fills_budget: If not, it keeps only as much as a few conversations need.
    """

    def __init__(self, fills_budget: bool) -> None:
        self._kept, self._fills_budget = list[Prefix](), fills_budget

    def __iter__(self) -> Iterator[Prefix]:
        return iter(self._kept)

    def keep(self, request: Request, cache: KVCache, is_of_its_turn: bool = False) -> None:
        """Keep a fork of the cache, as it is now."""
        has_ended = request.finished and request.events and request.params.is_chat_turn
        for old in list(self._kept):
            if old.request.revision.is_outdated or (has_ended and old.is_superseded_by(request)):
                self._drop(old)
        self._kept.append(Prefix(request, cache.fork(cache.length), is_of_its_turn))
        if len(self._kept) > MOST_KEPT:
            self._drop(self._kept[0])
        if not self._fills_budget:
            self._keep_little(request)

    def _keep_little(self, latest: Request) -> None:
        plain = [each for each in self._kept if not each.request.params.is_chat_turn]
        for old in plain[:-KEPT_PLAIN_TEXTS]:
            self._drop(old)
        for old in [each for each in self._kept if each.request is not latest]:
            if bytes_of(each.cache for each in self._kept) <= KEPT_BYTES:
                return
            self._drop(old)

    def evict(self) -> bool:
        """Free the end of the oldest prefix, or all of it. False if none is kept."""
        if not self._kept:
            return False
        oldest = self._kept[0]
        length = (oldest.cache.length - LONGEST_CHUNK // 2) // BLOCK * BLOCK
        if length > 0 and not oldest.cache.forgets:
            whole, oldest.cache = oldest.cache, oldest.cache.fork(length)
            whole.free()
        else:
            self._drop(oldest)
        return True

    def _drop(self, prefix: Prefix) -> None:
        self._kept.remove(prefix)
        prefix.cache.free()

    def longest_for(self, request: Request) -> int:
        return max((each.of_use_to(request) for each in self._kept), default=0)

    def fork_for(self, request: Request, running: Iterable[Prefix]) -> KVCache | None:
        found = [(each, each.of_use_to(request)) for each in (*running, *reversed(self._kept))]
        best, length = max(found, key=lambda pair: pair[1], default=(None, 0))
        if not best or not length:
            return None
        if best in self._kept and 2 * length >= best.cache.length:
            self._kept.remove(best)
            self._kept.append(best)
        return best.cache.fork(length)
