"""The dials of rotary positions."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from keras_llm.architecture.base import Dials

Kind = Literal[
    "default",
    "linear",
    "llama3",
    "yarn",
    "proportional",
    "longrope",
    "dynamic",
    "axial",
    "staggered",
]


@dataclass(frozen=True)
class Rope(Dials):
    """Rotary position embedding: pair `i` of `d` channels turns `theta^(-2i/d)` per position.

    Attributes:
        theta: The base of the frequencies.
        kind: Which frequencies are divided by `factor` to stretch the context: none
            (`"default"`), all (`"linear"`), or the slow ones (`"llama3"`, `"yarn"`).
            `"proportional"` is linear, with `fraction` applied to the frequencies. Two more
            change once a text is longer than `original_context`: `"longrope"` to other divisors,
            and `"dynamic"` to a base that grows with the length. In a tower, `"axial"` gives
            each of two axes every other frequency, and `"staggered"` deals them out in turn.
        factor: The stretch.
        fraction: The share of a head's channels that turn.
        interleaved: Pair neighbouring channels, instead of channel `i` with `i + d/2`.
        original_context: The context before stretching.
        slow_turns: A pair that turns fewer times than this in `original_context` is stretched.
        fast_turns: One that turns more often than this is kept. Those between are blended.
        truncate: Round YaRN's bounds outwards to whole pairs.
        amplitude: Multiplies the cosine and the sine.
        short_factors: LongRoPE's divisor for each pair, in a text within `original_context`.
        long_factors: Those in a longer text.
        sections: For M-RoPE, how many pairs turn with each axis of a position. Text has the same
            position in each.
        sections_interleaved: The axes take turns, and the first has the pairs that are left.
    """

    theta: float = 10_000.0
    kind: Kind = "default"
    factor: float = 1.0
    fraction: float = 1.0
    interleaved: bool = False
    original_context: int = 8192
    slow_turns: float = 1.0
    fast_turns: float = 32.0
    truncate: bool = True
    amplitude: float = 1.0
    short_factors: tuple[float, ...] = ()
    long_factors: tuple[float, ...] = ()
    sections: tuple[int, ...] = ()
    sections_interleaved: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("short_factors", "long_factors", "sections"):
            object.__setattr__(self, name, tuple(getattr(self, name)))

    @property
    def follows_length(self) -> bool:
        return self.kind in ("longrope", "dynamic")

    def regime(self, length: int) -> int:
        """A key that is equal for sequence lengths that have the same frequencies."""
        if not self.follows_length or length <= self.original_context:
            return 0
        return length if self.kind == "dynamic" else 1

    def check(self, head_dim: int) -> None:
        pairs, odd = divmod(self.channels(head_dim), 2)
        if odd:
            raise ValueError(
                f"RoPE needs an even number of channels, but head_dim ({head_dim}) gives it "
                f"{self.channels(head_dim)}."
            )
        if self.kind == "longrope" and {len(self.short_factors), len(self.long_factors)} != {pairs}:
            raise ValueError(
                f"short_factor and long_factor need an entry for each of RoPE's {pairs} pairs of "
                f"channels. They have {len(self.short_factors)} and {len(self.long_factors)}."
            )

    def channels(self, head_dim: int) -> int:
        """How many leading channels of a head are paired up."""
        return head_dim if self.kind == "proportional" else int(head_dim * self.fraction)

    def axes(self, channels: int) -> np.ndarray:
        """For each pair of channels, the axis that turns it."""
        pair, count = np.arange(channels // 2), len(self.sections)
        if self.sections_interleaved:
            return np.where(pair // count < np.take(self.sections, pair % count), pair % count, 0)
        return np.searchsorted(np.cumsum(self.sections), pair, side="right") % count

    def frequencies(self, channels: int, long: bool = False) -> np.ndarray:
        """The angle by which each pair of channels turns from one position to the next."""
        pair = np.arange(channels // 2, dtype="float32")
        # Rounded where transformers rounds: at position 100,000, the last bit is 0.01 radians.
        periods = (self.theta ** (2 * pair / channels).astype("float64")).astype("float32")
        base = 1 / periods
        stretched = base / self.factor
        match self.kind:
            case "default" | "dynamic":
                return base
            case "longrope":
                factors = self.long_factors if long else self.short_factors
                return 1 / (np.array(factors, "float32") * periods)
            case "axial" | "staggered":
                return np.concatenate([base[::2], base[int(self.kind == "staggered") :: 2]])
            case "linear":
                return stretched
            case "proportional":
                return stretched * (pair < int(self.fraction * channels // 2))
            case "llama3":
                turns = self.original_context * base / (2 * math.pi)
                blended = self.fast_turns - self.slow_turns or 1e-9  # Llama 4 blends none
                kept = np.clip((turns - self.slow_turns) / blended, 0, 1)
            case "yarn":
                first, last = (
                    channels / 2 * math.log(self.original_context / (2 * math.pi * n), self.theta)
                    for n in (self.fast_turns, self.slow_turns)
                )
                if self.truncate:
                    first, last = math.floor(first), math.ceil(last)
                first, last = max(first, 0), min(last, channels - 1)
                kept = 1 - np.clip((pair - first) / (last - first or 0.001), 0, 1)
            case unknown:
                raise ValueError(f"The RoPE kind {unknown!r} is not supported.")
        return kept * base + (1 - kept) * stretched

    def describe(self) -> str:
        spelt = {"yarn": "YaRN", "llama3": "Llama 3", "longrope": "LongRoPE"}
        kind = spelt.get(self.kind, self.kind)
        stretch = f", {kind} scaling {self.factor:g}x" if self.factor != 1 else ""
        part = f", on {self.fraction:.0%} of a head" if self.fraction < 1 else ""
        return f"RoPE (base {self.theta:,.0f}{stretch}{part})"
