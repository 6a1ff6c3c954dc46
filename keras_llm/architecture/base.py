"""The base classes of dials, the frozen dataclasses that hold a layer's hyperparameters."""

from __future__ import annotations

import dataclasses
import functools
import typing
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from keras_llm.architecture.weights import Weight

Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "relu2"]
KINDS: dict[str, type[Dials]] = {}  # by the name that saved files have


@dataclass(frozen=True)
class Dials:
    """A frozen dataclass of settings. It checks its `Literal` fields, and saves as JSON."""

    # What each axis of its large variables is, by the ends of their paths. Sharding reads it.
    logical_axes: ClassVar[dict[str, tuple[str, ...]]] = {}

    def __init_subclass__(cls) -> None:
        taken = KINDS.get(cls.__name__, cls)
        if taken.__module__.startswith("keras_llm.") and taken.__module__ != cls.__module__:
            raise TypeError(f"keras_llm has dials named {cls.__name__}. Choose another name.")
        KINDS[cls.__name__] = cls

    def __post_init__(self) -> None:
        for name, choices in _choices(type(self)).items():  # type: ignore[arg-type]
            if (value := getattr(self, name)) not in choices:
                raise ValueError(f"{name} is {value!r}, but must be one of {', '.join(choices)}.")


@functools.cache
def _choices(kind: type) -> dict[str, tuple[str, ...]]:
    try:
        hints = typing.get_type_hints(kind).items()
    except NameError:  # a class that was defined within a function
        return {}
    return {name: typing.get_args(h) for name, h in hints if typing.get_origin(h) is Literal}


def encode(value: Any) -> Any:
    """Dials as JSON."""
    if isinstance(value, tuple):
        return tuple(map(encode, value))
    if not isinstance(value, Dials):
        return value
    fields = {field.name: encode(getattr(value, field.name)) for field in dataclasses.fields(value)}
    return {"dials": type(value).__name__, **fields}


def decode(value: Any) -> Any:
    if isinstance(value, list | tuple):  # JSON has no tuples
        return tuple(map(decode, value))
    if not isinstance(value, dict) or "dials" not in value:
        return value
    fields = {name: decode(field) for name, field in value.items() if name != "dials"}
    return KINDS[value["dials"]](**fields)


@dataclass(frozen=True)
class Kept:
    """One array of a layer's KV cache or recurrent state, for one sequence.

    Attributes:
        sizes: Its shape, with None for an axis that has a slot for each token.
        exported: The end of its name in an ONNX graph.
        window: The most slots. The oldest is then written over.
        float32: It stays in float32 whatever the model's dtype.
    """

    sizes: tuple[int | None, ...]
    exported: str
    window: int | None = None
    float32: bool = False

    @property
    def is_state(self) -> bool:
        return None not in self.sizes

    def shape(self, tokens: int) -> tuple[int, ...]:
        slots = min(tokens, self.window or tokens)
        return tuple(slots if size is None else size for size in self.sizes)


@dataclass(frozen=True)
class Body(Dials):
    """The dials of a branch's main layer, such as attention or an MLP. Override `weights`."""

    mixes_tokens: ClassVar[bool] = False  # then its layer takes a `context`

    def weights(self, width: int) -> Iterator[Weight]:
        """The layer's weights, for a residual stream of `width` channels."""
        raise NotImplementedError

    def cache(self) -> dict[str, Kept]:
        return {}

    def cache_products(self, context: int) -> int:
        """Multiply-adds with the KV cache or recurrent state, to decode one token."""
        return 0

    def plain_cache_width(self) -> int:
        """What a token would add to the cache if each head kept a key and a value of its own."""
        return 0

    def cache_savers(self, context: int) -> list[str]:
        """The techniques, such as GQA, that make its cache smaller than plain MHA's."""
        return []

    def activations(self, width: int) -> int:
        """Activations saved per token for the backward pass, without attention scores."""
        return 2 * self.plain_cache_width()

    def scores(self, length: int) -> int:
        return 0

    def describe(self, width: int) -> dict[str, str]:
        """Its rows in the table of `inspect`."""
        return {"Attention" if self.mixes_tokens else "MLP": type(self).__name__}
