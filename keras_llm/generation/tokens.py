"""Comparing lists of token ids."""

from __future__ import annotations

import operator
from collections.abc import Sequence


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """How many tokens both begin with."""
    if first[: len(second)] == second[: len(first)]:  # the usual case, and far quicker
        return min(len(first), len(second))
    return [*map(operator.eq, first, second), False].index(False)
