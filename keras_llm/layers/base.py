"""What the layers share: they are configured by a dataclass of dials, and serialize as one."""

import dataclasses
import functools
import inspect
import random
from typing import Any, ClassVar, Generic, Self, TypeVar

import keras
from keras import ops

from keras_llm.architecture.base import decode, encode
from keras_llm.backends import Tensor, backend
from keras_llm.layers.linear import Linear
from keras_llm.layers.storage import alterations
from keras_llm.layers.storage.blank import Blank
from keras_llm.layers.storage.replacement import HOLDER, Replacements

Dials = TypeVar("Dials")
Shape = tuple[int | None, ...]

register = keras.saving.register_keras_serializable(package="keras_llm")

ACTIVATIONS = {
    "silu": ops.silu,
    "relu": ops.relu,
    "relu2": lambda x: ops.square(ops.relu(x)),
    "gelu": functools.partial(ops.gelu, approximate=False),
    "gelu_tanh": functools.partial(ops.gelu, approximate=True),
}


class Layer(keras.layers.Layer):
    """A layer whose output has its input's shape, and which makes its own projections."""

    def __init__(self, *, kernel_initializer: Any = "glorot_uniform", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.kernel_initializer = keras.initializers.get(kernel_initializer)
        self.supports_masking = True

    def initializer(self) -> keras.Initializer:
        """A copy for each kernel: one Keras initializer gives the same numbers on every call."""
        return self.kernel_initializer.clone()

    def options(self, name: str) -> dict[str, Any]:
        """The arguments that pass this layer's settings on to a layer inside it."""
        if not hasattr(self, HOLDER):  # that one may be replaced later
            setattr(self, HOLDER, Replacements())
        inherited = {"dtype": self.dtype_policy, "trainable": self.trainable}
        return {"name": name, "kernel_initializer": self.initializer(), **inherited}

    def dense(self, name: str, inputs: int, outputs: int, bias: bool = False) -> keras.Layer:
        return built(Linear(outputs, use_bias=bias, **self.options(name)), inputs)

    def dropout(self, rate: float) -> keras.Layer | None:
        return make_dropout(rate, dtype=self.dtype_policy)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        initializer = self.kernel_initializer
        if isinstance(initializer, Blank):
            initializer = keras.initializers.RandomNormal(stddev=initializer.stddev)
        config = {
            "name": self.name,
            "trainable": self.trainable,
            "dtype": keras.dtype_policies.serialize(self.dtype_policy),
            "kernel_initializer": keras.initializers.serialize(initializer),
        }
        if self.built and (altered := alterations.describe(self)):
            config["alterations"] = [self.get_build_config(), altered]
        return config

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        layer = cls(**{name: value for name, value in config.items() if name != "alterations"})
        if "alterations" in config:
            build_config, altered = config["alterations"]
            layer.build_from_config(build_config)
            alterations.restore(layer, altered)
        return layer


class DialledLayer(Layer, Generic[Dials]):
    """Takes the fields of `dials_class` as its arguments, and keeps them as `dials`.

    A new kind of layer derives from it. Its `build` makes the weights that the dials declare, with
    `dense(name, inputs, outputs)` and `add_weight`, in attributes that match their paths.
    """

    dials_class: ClassVar[Any]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        names = kwargs.keys() & {field.name for field in dataclasses.fields(self.dials_class)}
        dials = self.dials_class(*args, **{name: decode(kwargs.pop(name)) for name in names})
        super().__init__(**kwargs)
        self.dials: Dials = dials

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _, heading, fields = inspect.getdoc(cls.dials_class).partition("Attributes:")  # type: ignore[union-attr]
        if heading and cls.__doc__:
            cls.__doc__ = f"{inspect.cleandoc(cls.__doc__)}\n\nArgs:{fields}"

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {k: encode(v) for k, v in vars(self.dials).items()}


class Kernel(Layer):
    """Holds a matrix that its owner multiplies by in a way of its own, so it is never quantized."""

    def __init__(self, outputs: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.outputs = outputs

    def build(self, input_shape: Shape) -> None:
        shape = (input_shape[-1], self.outputs)
        self.kernel = self.add_weight(shape, self.initializer(), name="kernel")


def make_dropout(rate: float, **options: Any) -> keras.Layer | None:
    # Without a seed, Torch draws from its global state, which a resumed run cannot repeat.
    return keras.layers.Dropout(rate, seed=random.randrange(2**30), **options) if rate else None


def built(layer: keras.Layer, width: int) -> keras.Layer:
    if not layer.built:
        layer.build((None, None, width))
    return layer


def maybe(layer: keras.Layer | None, x: Tensor, **kwargs: Any) -> Tensor:
    """Apply an optional layer."""
    return x if layer is None else layer(x, **kwargs)


def split(x: Tensor, widths: list[int]) -> list[Tensor]:
    """Cut the last axis into consecutive parts."""
    return backend.split(x, widths)


def to_heads(x: Tensor, heads: int) -> Tensor:
    """[B, T, heads * D] -> [B, heads, T, D]"""
    batch, length, _ = ops.shape(x)
    if x.shape[1] == 1:  # nothing moves
        return ops.reshape(x, (batch, heads, 1, x.shape[-1] // heads))
    x = ops.reshape(x, (batch, length, heads, x.shape[-1] // heads))
    return ops.transpose(x, (0, 2, 1, 3))


def from_heads(x: Tensor) -> Tensor:
    """[B, heads, T, D] -> [B, T, heads * D]"""
    batch, _, length, _ = ops.shape(x)
    by_token = x if x.shape[2] == 1 else ops.transpose(x, (0, 2, 1, 3))
    return ops.reshape(by_token, (batch, length, x.shape[1] * x.shape[3]))
