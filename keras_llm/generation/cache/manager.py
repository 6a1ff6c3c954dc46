"""Hands the pools' blocks to sequences, within one budget."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable

from keras_llm.backends import Tensor, backend
from keras_llm.generation.cache.layout import BLOCK, SPARE_BLOCKS, CacheLayout
from keras_llm.generation.cache.pool import Block, Pool
from keras_llm.generation.tokens import power_of_two
from keras_llm.utils.memory import unwritten_pages_are_free

# A pool's first capacity, in tokens. Each new one compiles, and on a CPU an empty block is free.
_FIRST_TOKENS, _FEWEST_TOKENS = 16384, 1024
_FIRST_SHARE = 0.25  # of the budget, at most, where an empty block takes memory
_WORTH_GIVING_BACK = 2**26
_LOOSE = 0.25  # a pool with so much free is worth moving, to make room in another


class CacheFullError(MemoryError):
    """The sequences that are in use leave no room."""


class CacheManager:
    """It has a pool for each kind of layer of a model, and of its draft model.

    Attributes:
        budget: The bytes that all the pools may take.
        is_sound: False if a step failed, which may have consumed the pools.
        evict: Frees a cache that is not in use. It returns False if there is none.
    """

    def __init__(self, budget: int = sys.maxsize) -> None:
        self.budget, self.is_sound = budget, True
        self.evict: Callable[[], bool] = lambda: False
        self._is_lazy = backend.device() == "cpu" and unwritten_pages_are_free()
        self._first_states = 64 if self._is_lazy else 4
        is_roomy = self._is_lazy or backend.device() != "cpu"
        self._first_tokens = _FIRST_TOKENS if is_roomy else _FEWEST_TOKENS
        self._pools: dict[CacheLayout, tuple[list[dict[str, Tensor]], list[Pool]]] = {}

    def expect(self, sequences: int, length: int) -> None:
        """Size the first pools for so many sequences, so that they seldom grow."""
        if self._is_lazy:
            self._first_states, self._first_tokens = 32 * sequences, 2 * sequences * length
        elif backend.device() != "cpu":
            self._first_tokens = power_of_two(sequences * length, _FEWEST_TOKENS)

    def anew(self) -> CacheManager:
        """An empty manager, whose pools will have the same shapes."""
        new = CacheManager(self.budget)
        new._first_states, new._first_tokens = self._first_states, self._first_tokens
        return new

    def new_cache(self, layout: CacheLayout) -> KVCache:
        if layout not in self._pools:
            state = [dict[str, Tensor]() for _ in layout.layers]
            self._pools[layout] = state, [Pool(k, state, self._is_lazy) for k in layout.kinds]
        return KVCache(self, *self._pools[layout])

    def pools(self) -> list[Pool]:
        return [pool for _, pools in list(self._pools.values()) for pool in pools]

    def footprint(self) -> int:
        return sum(pool.size * pool.block_bytes for pool in self.pools())

    def used(self) -> int:
        return sum(len(pool.used) * pool.block_bytes for pool in self.pools())

    def allocate(self, pool: Pool) -> Block:
        while not pool.free:
            room = (self.budget - self.footprint()) // pool.block_bytes
            if room > (pool.size == 0):  # its first block is padding's
                pool.grow(self._next_capacity(pool, room))
            elif not (self.evict() or self.compact(_LOOSE)):
                raise CacheFullError("The KV cache is full. Raise kv_cache_memory.")
        return pool.allocate()

    def compact(self, share: float = 0.0) -> bool:
        """Shrink the pools of which more than that share is free. False if there are none."""
        loose = [p for p in self.pools() if len(p.free) > share * p.size or (p.size and not p.used)]
        for pool in loose:
            pool.shrink()
        return bool(loose)

    def _first_capacity(self, pool: Pool) -> int:
        if pool.kind.is_state:
            return self._first_states
        tokens, share = self._first_tokens, _FIRST_SHARE * self.budget / len(self.pools())
        while (
            not self._is_lazy
            and tokens > _FEWEST_TOKENS
            and tokens // BLOCK * pool.block_bytes > share
        ):
            tokens //= 2
        return tokens // BLOCK

    def _next_capacity(self, pool: Pool, room: int) -> int:
        most = pool.size + (room if len(self.pools()) == 1 else max(room // 2, 2 - pool.size, 1))
        if self._is_lazy:  # a shape for which the next process will find its programs
            most = power_of_two(self.budget // pool.block_bytes, 2)
        return min(power_of_two(max(self._first_capacity(pool), 2 * pool.capacity), 2), most)

    def has_room(self, lengths: dict[KVCache, int]) -> bool:
        """Whether each of these can reach its length, and then gain a block."""
        needed = SPARE_BLOCKS * sum(pool.block_bytes for pool in next(iter(lengths)).tables)
        for cache, length in lengths.items():
            for pool, table in cache.tables.items():
                most = pool.kind.most_blocks(length + BLOCK, length - cache.length)
                is_shared = pool.kind.is_state and any(b.references > 1 for b in table.values())
                needed += max(most - len(table) + is_shared, 0) * pool.block_bytes
        room = self.budget - needed
        return self.used() <= room or bytes_of(lengths) <= room

    def shrink_idle_pools(self) -> None:
        """For when nothing runs: a pool that is mostly free shrinks."""
        for pool in self.pools():
            if (len(pool.free) - len(pool.used)) * pool.block_bytes <= _WORTH_GIVING_BACK:
                continue
            # An accelerator goes back to a size that it has had, since a new one would compile.
            earlier = power_of_two(2 * len(pool.used), self._first_capacity(pool))
            if self._is_lazy:
                pool.shrink()
            elif earlier < pool.capacity:
                pool.repack(earlier)


def bytes_of(caches: Iterable[KVCache]) -> int:
    """The memory that these caches hold. A block that they share counts once."""
    held: dict[Pool, set[Block]] = {}
    for cache in caches:
        for pool, table in cache.tables.items():
            held.setdefault(pool, set()).update(table.values())
    return sum(len(blocks) * pool.block_bytes for pool, blocks in held.items())


class KVCache:
    """One sequence's keys, values and states. Its blocks are held until it is freed.

    Attributes:
        length: The tokens that it holds. Lower it only as far as it `can_rewind`.
        rope_shift: What M-RoPE adds to the next tokens' positions, if images came before.
        adapter: The digest of the one that its tokens go through, if any.
        tables: For each pool, its blocks by their place in the sequence.
        state: All the pools' arrays, which a step consumes and replaces.
    """

    def __init__(
        self, manager: CacheManager, state: list[dict[str, Tensor]], pools: Iterable[Pool]
    ) -> None:
        self.manager, self.state, self.length = manager, state, 0
        self.rope_shift: int | None = None
        self.adapter: bytes | None = None
        self.tables: dict[Pool, dict[int, Block]] = {pool: {} for pool in pools}

    def reserve(self, end: int) -> None:
        """Get ready to be written up to `end`, and free what has left a sliding window."""
        for pool, table in self.tables.items():
            span = pool.kind.span(self.length, end)
            for number in [n for n in table if n < span.start] if span.start else ():
                pool.release(table.pop(number))
            for number in range(0 if pool.kind.is_state else self.length // BLOCK, span.stop):
                if number not in table:
                    table[number] = self.manager.allocate(pool)
                elif (shared := table[number]).references > 1:  # copy on write
                    table[number] = self.manager.allocate(pool)
                    pool.write(table[number], pool.read(shared))
                    pool.release(shared)

    def can_rewind(self, length: int) -> bool:
        """A state cannot go back, and a window only over the blocks that it still holds."""
        return length in (0, self.length) or not any(
            pool.kind.is_state or pool.kind.span(length, length).start not in table
            for pool, table in self.tables.items()
        )

    def fork(self, length: int) -> KVCache:
        """A sequence that shares its first so many tokens. Nothing is copied."""
        new = KVCache(self.manager, self.state, self.tables)
        for pool, table in self.tables.items():
            new.tables[pool] = {number: table[number] for number in pool.kind.span(length, length)}
            for block in new.tables[pool].values():
                block.references += 1
        new.length, new.rope_shift, new.adapter = length, self.rope_shift, self.adapter
        return new

    def free(self) -> None:
        for pool, table in self.tables.items():
            while table:
                pool.release(table.popitem()[1])
        self.length = 0

    @property
    def has_state(self) -> bool:
        return any(pool.kind.is_state for pool in self.tables)

    @property
    def forgets(self) -> bool:
        """Whether it has a window or a state. It can then rewind only to a snapshot: a fork."""
        return any(pool.kind.forgets for pool in self.tables)
