"""The dials of rotary positions."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from keras_llm.architecture.base import Dials


@dataclass(frozen=True)
class Rope(Dials):
    """Rotary position embedding: pair `i` of `d` channels turns `theta^(-2i/d)` per position.

    Attributes:
        theta: The base of the frequencies.
        kind: Which frequencies are divided by `factor` to stretch the context: none
            (`"default"`), all (`"linear"`), or the slow ones (`"llama3"`, `"yarn"`).
            `"proportional"` is linear, with `fraction` applied to the frequencies.
        factor: The stretch.
        fraction: The share of a head's channels that turn.
        interleaved: Pair neighbouring channels, instead of channel `i` with `i + d/2`.
        original_context: The context before stretching.
        slow_turns: A pair that turns fewer times than this in `original_context` is stretched.
        fast_turns: One that turns more often than this is kept. Those between are blended.
        truncate: Round YaRN's bounds outwards to whole pairs.
        amplitude: Multiplies the cosine and the sine.
    """

    theta: float = 10_000.0
    kind: Literal["default", "linear", "llama3", "yarn", "proportional"] = "default"
    factor: float = 1.0
    fraction: float = 1.0
    interleaved: bool = False
    original_context: int = 8192
    slow_turns: float = 1.0
    fast_turns: float = 32.0
    truncate: bool = True
    amplitude: float = 1.0

    def channels(self, head_dim: int) -> int:
        """How many leading channels of a head are paired up."""
        return head_dim if self.kind == "proportional" else int(head_dim * self.fraction)

    def describe(self) -> str:
        kind = {"yarn": "YaRN", "llama3": "Llama 3"}.get(self.kind, self.kind)
        stretch = f", {kind} scaling {self.factor:g}x" if self.factor != 1 else ""
        part = f", on {self.fraction:.0%} of a head" if self.fraction < 1 else ""
        return f"RoPE (base {self.theta:,.0f}{stretch}{part})"
