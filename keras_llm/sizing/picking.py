"""`keras_llm.pick`: which published models fit a given memory."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from keras_llm.architecture.parameters import count_parameters
from keras_llm.families import ModelConfig, presets, read_config
from keras_llm.sizing import counts, dials
from keras_llm.sizing.tables import Displayed, Table
from keras_llm.utils import units

PRECISIONS = ("bfloat16", "q8", "q4")
RESERVE = 0.1  # of the memory, for activations and the runtime


@dataclass(frozen=True)
class Fit:
    """A preset at the widest precision that fits.

    Attributes:
        source: Its id on the Hub, which `from_pretrained` and the commands take.
        takes_images: It has a vision tower.
        headroom_bytes: What is left after the weights, the batch's cache and the reserve.
        sequences: How many sequences of the full context fit at once.
        tokens_per_second: An upper bound on one sequence's decoding, or None without a bandwidth.
        because: The dials without which it would not fit.
    """

    name: str
    parameters: int
    active_parameters: int
    dtype: str
    weight_bytes: int
    kv_cache_bytes: int
    headroom_bytes: int
    sequences: int
    tokens_per_second: float | None
    because: tuple[str, ...]
    source: str
    takes_images: bool


@dataclass(frozen=True)
class _Needs:
    usable: int
    context: int
    batch_size: int
    kv_dtype: str
    bandwidth: int | None
    least_speed: float

    def fit(self, name: str, config: ModelConfig) -> Fit | None:
        a, tower = config.architecture, vision.tower if (vision := config.vision()) else None
        in_tower = tower.count_parameters() if tower else 0
        total, active = count_parameters(a) + in_tower, counts.active_parameters(a) + in_tower
        one_cache = counts.cache_bytes(a, self.context, self.kv_dtype)
        cache = self.batch_size * one_cache
        for dtype in PRECISIONS:
            # A step reads each weight once, and at best all rows choose the same experts.
            weights, read = counts.stored_bytes(a, dtype), counts.read_bytes(a, dtype)
            weights += counts.tower_bytes(tower, dtype)
            if self._allows(weights, read, cache):
                break
        else:
            return None
        plain = counts.plain_cache_elements(a) * self.context * self.batch_size
        because = [] if dtype == PRECISIONS[0] else [f"{dtype} weights"]
        if not self._allows(weights, read, units.size_of(plain, self.kv_dtype)):
            because += dials.cache_savers(a, self.context)
        if not self._allows(weights, counts.read_bytes(a, dtype, every_expert=True), cache):
            because.append("experts")
        return Fit(
            name,
            total,
            active,
            dtype,
            weights,
            cache,
            headroom_bytes=self.usable - weights - cache,
            sequences=(self.usable - weights) // one_cache,
            tokens_per_second=self._speed(read, cache),
            because=tuple(because),
            source=presets.HUB_IDS[name],
            takes_images=bool(tower),
        )

    def _speed(self, read: int, cache: int) -> float | None:
        return self.bandwidth and self.bandwidth / (read + cache)

    def _allows(self, weights: int, read: int, cache: int) -> bool:
        fast_enough = (self._speed(read, cache) or 0) >= self.least_speed
        return fast_enough and weights + cache <= self.usable


class Picks(Displayed, tuple[Fit, ...]):
    """The presets that fit, the largest first. It prints as a table."""

    _summary: str

    def _parts(self) -> Sequence[str | Table]:
        if not self:
            return [self._summary, "No preset fits. Try a shorter context or a smaller batch."]
        heading = ["Model", "Images", "Parameters", "Active", "Precision", "Weights", "Cache"]
        rows = [[*heading, "Sequences", "Tokens/s (upper bound)", "Fits thanks to"]]
        for fit in self:
            sizes = (fit.weight_bytes, fit.kv_cache_bytes)
            rows.append(
                [
                    fit.source,
                    "yes" if fit.takes_images else "",
                    *map(units.show_count, (fit.parameters, fit.active_parameters)),
                    fit.dtype,
                    *map(units.show_bytes, sizes),
                    f"{fit.sequences:,}",
                    f"{fit.tokens_per_second or 0:,.1f}",
                    ", ".join(fit.because) or "its size",
                ]
            )
        if self[0].tokens_per_second is None:
            rows = [[*row[:-2], row[-1]] for row in rows]
        return [
            self._summary,
            Table(rows),
            "The order is by parameters. It says nothing of quality.",
        ]


def pick(
    memory: int | str,
    context: int | str,
    *,
    devices: int = 1,
    batch_size: int = 1,
    bandwidth: float | str | None = None,
    min_tokens_per_second: float | None = None,
    kv_dtype: str = "bfloat16",
) -> Picks:
    """List the presets that fit, each at the widest of bfloat16, q8 and q4 that does.

    Args:
        memory: Of one device, as bytes or as `"80GB"`. A tenth is kept in reserve.
        context: Tokens in a sequence, as `32768` or `"32k"`.
        devices: How many share the weights and the cache evenly.
        batch_size: The sequences that must fit at once.
        bandwidth: Of one device's memory, as `"3.35TB/s"`. It bounds the speed of decoding.
        min_tokens_per_second: Leave out models whose bound is lower.
        kv_dtype: Of the cache.

    Returns:
        A `Fit` for each, the largest first.

    Example:
        >>> best = keras_llm.pick("24GB", "8k")[0]
    """
    each, count = units.parse_bytes(memory, "memory"), units.parse_count(devices, "devices")
    least = 0.0
    if min_tokens_per_second is not None:
        least = units.parse_rate(min_tokens_per_second, "min_tokens_per_second")
        if bandwidth is None:
            raise ValueError("min_tokens_per_second needs the bandwidth, such as 3.35TB/s.")
    needs = _Needs(
        usable=int(each * count * (1 - RESERVE)),
        context=units.parse_count(context, "context"),
        batch_size=units.parse_count(batch_size, "batch_size"),
        kv_dtype=units.parse_dtype(kv_dtype, "kv_dtype"),
        bandwidth=None if bandwidth is None else count * units.parse_bytes(bandwidth, "bandwidth"),
        least_speed=least,
    )
    models = {name: read_config(presets.with_tower(name)) for name in presets.HUB_IDS}
    short = [name for name, own in models.items() if own.architecture.context < needs.context]
    fits: Iterable[Fit | None] = (needs.fit(k, c) for k, c in models.items() if k not in short)
    picks = Picks(sorted(filter(None, fits), key=lambda fit: -fit.parameters))
    picks._summary = (
        f"{count} x {each / 1e9:,.4g} GB is {units.show_bytes(each * count)}, of which "
        f"{units.show_bytes(needs.usable)} is counted as usable. It must hold "
        f"{needs.batch_size:,} x {needs.context:,} tokens of {needs.kv_dtype} cache."
    )
    if short:
        picks._summary += f"\nLeft out for a shorter context: {', '.join(short)}."
    return picks
