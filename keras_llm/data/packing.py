"""Lays a pass's texts end to end in rows, so that little of it is padding."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from keras_llm.vision.prompts import PromptImages

Batch = dict[str, np.ndarray]
_STEP = 32  # a row's length is a multiple of this, where a new shape has to be compiled


def plain_ids(tokens: np.ndarray) -> np.ndarray:
    """Without the loss mask, for which a token that is only context is stored as `~id`."""
    return np.maximum(tokens, ~tokens)


@dataclass(frozen=True)
class Text:
    """`tokens` has `~id` where a token is only context. `columns` have a value for each target."""

    tokens: np.ndarray
    columns: Mapping[str, np.ndarray] = field(default_factory=dict)
    images: PromptImages | None = None

    def __len__(self) -> int:
        return len(self.tokens) - 1

    @property
    def learned(self) -> np.ndarray:
        return self.tokens[1:] >= 0


class Shape(NamedTuple):
    rows: int
    length: int


Shares = Sequence[Sequence[int]]  # for each data-parallel device, the lengths of its texts


def places(lengths: Sequence[int], width: int, apart: bool = False) -> list[tuple[int, int]]:
    """Each text's row and start. The longest goes first, into the first row that has room."""
    found, used = [(0, 0)] * len(lengths), list[int]()
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        fitting = (row for row, n in enumerate(used) if not apart and n + lengths[index] <= width)
        if (row := next(fitting, len(used))) == len(used):
            used.append(0)
        found[index] = row, used[row]
        used[row] += lengths[index]
    return found


class Packer:
    """Chooses a shape for each device's share of a pass.

    Args:
        longest: The most that a row may hold.
        break_even: The length at which attention doubles a token's cost.
        apart: Each text needs a row of its own.
        compiles: Every new shape costs time, so earlier ones are used again.
    """

    def __init__(self, longest: int, break_even: int, apart: bool, compiles: bool) -> None:
        self.longest, self.break_even = longest, break_even
        self.apart, self.compiles = apart, compiles
        self.menu: list[Shape] = []

    def _cost(self, shape: Shape) -> float:
        return shape.rows * shape.length * (1 + shape.length / self.break_even)

    def _rows(self, shares: Shares, length: int) -> int:
        return 1 + max(
            (row for own in shares for row, _ in places(own, length, self.apart)), default=0
        )

    def _fits(self, shares: Shares, shape: Shape) -> bool:
        if max(map(_most, shares)) > shape.length:
            return False
        return self._rows(shares, shape.length) <= shape.rows

    def _candidates(self, shares: Shares) -> list[Shape]:
        least, total = max(map(_most, shares)), max(map(sum, shares))
        shared = (int(total / rows * slack) for rows in range(1, 9) for slack in (1, 1.04, 1.1))
        lengths = {least, *(length for length in shared if least < length <= self.longest)}
        if self.compiles:
            lengths = {min(length + -length % _STEP, self.longest) for length in lengths}
        return [Shape(self._rows(shares, length), length) for length in sorted(lengths)]

    def plan(self, passes: Iterable[Shares], shapes: int = 3) -> None:
        """Choose the few shapes that serve these passes best."""
        if not self.compiles or not (known := list(passes)):
            return
        options = {min(self._candidates(shares), key=self._cost) for shares in known}
        options = {Shape(rows, n) for rows, _ in options for _, n in options}
        rows = {
            n: [self._rows(s, n) if max(map(_most, s)) <= n else np.inf for s in known]
            for _, n in options
        }
        fits = {shape: np.array(rows[shape.length]) <= shape.rows for shape in sorted(options)}
        self.menu = [min((shape for shape in fits if fits[shape].all()), key=self._cost)]
        costs = np.full(len(known), self._cost(self.menu[0]))
        for _ in range(shapes - 1):
            after = {
                s: np.where(fit, np.minimum(costs, self._cost(s)), costs) for s, fit in fits.items()
            }
            best = min(after, key=lambda shape: after[shape].sum())
            # Compiling takes about as long as a few passes.
            if costs.sum() - after[best].sum() < 8 * costs.mean():
                break
            self.menu, costs = [*self.menu, best], after[best]

    def shape(self, shares: Shares) -> Shape:
        if fitting := [shape for shape in self.menu if self._fits(shares, shape)]:
            return min(fitting, key=self._cost)
        if not self.compiles:
            return min(self._candidates(shares), key=self._cost)
        # On a coarse grid, so that few compile. Earlier passes have no say, so a run can resume.
        least = max(_STEP if self.apart else 4 * _STEP, *map(_most, shares))
        length = min(self.longest, 1 << (least - 1).bit_length())
        rows = self._rows(shares, length)
        rows += -rows % max(1, 1 << (rows - 1).bit_length() >> 2)
        return Shape(min(rows, max(map(len, shares))), length)

    def collate(self, shares: Sequence[Sequence[Text]]) -> tuple[Batch, list[tuple[int, int]]]:
        """The batch, and each text's row and start. It has `positions` if texts may share rows."""
        lengths = [[len(text) for text in own] for own in shares]
        rows, length = self.shape(lengths)
        first = next(text for own in shares for text in own)
        dtypes = {"tokens": "int32", "targets": "int32", "real": "float32"}
        dtypes |= {name: array.dtype.name for name, array in first.columns.items()}
        dtypes |= {} if self.apart else {"positions": "int32"}
        batch = {
            name: np.zeros((rows * len(shares), length), kind) for name, kind in dtypes.items()
        }
        found = []
        for share, texts in enumerate(shares):
            for text, (row, start) in zip(
                texts, places(lengths[share], length, self.apart), strict=True
            ):
                ids = plain_ids(text.tokens)
                own = {"tokens": ids[:-1], "targets": ids[1:], "real": 1, **text.columns}
                own["positions"] = np.arange(len(text))
                found.append((share * rows + row, start))
                for name, array in batch.items():
                    array[share * rows + row, start : start + len(text)] = own[name]
        return batch, found


def _most(lengths: Sequence[int]) -> int:
    return max(lengths, default=1)
