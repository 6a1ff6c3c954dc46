"""The few things that `keras.ops` cannot say, or cannot say fast."""

import functools
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeAlias

import keras
import numpy as np
from keras import ops

from keras_llm.backends import heap
from keras_llm.backends.devices import Device
from keras_llm.backends.kernel_calls import KernelCalls, Tensor, in_step
from keras_llm.backends.memory import aligned_zeros
from keras_llm.backends.sequential_dataset import SequentialDataset
from keras_llm.backends.sharding import Sharding
from keras_llm.backends.tiles import in_tiles

Tree: TypeAlias = Any  # tensors nested in lists, tuples and dicts
# (state, *inputs) -> (new state, output)
Step: TypeAlias = Callable[..., tuple[Tree, Tensor]]
_CHEAP_ROWS = 512  # an accelerator multiplies so many in about the time that a kernel takes to read


class Backend(KernelCalls, Sharding):
    # Makes a function that is called within compiled steps, and traced once for all those calls.
    # A backend that has this compiles slowly, so it is worth sharing programs.
    subroutine: Callable[[Step], Step] | None = None
    # Whether its CPU kernels multiply anything but float32 at full speed.
    narrow_types_on_cpu = False
    compiles_shapes = True
    revision_is_free = True
    compilations = 0  # of steps, in this process. One that an earlier run has kept does not count

    @abstractmethod
    def describe_device(self) -> Device: ...

    @abstractmethod
    def list_devices(self) -> list[str]:
        """The names of all that this process could use, the present one among them."""

    @abstractmethod
    def place_of(self, variable: keras.Variable) -> Any:
        """Its device, for `keras.device`. None if that is the present one, or there are several."""

    def on_device_of(self, variable: keras.Variable) -> AbstractContextManager[Any]:
        """Compute where a variable lies. Elsewhere, each use would copy it."""
        place = None if keras.distribution.distribution() else self.place_of(variable)
        return keras.device(place) if place else nullcontext()

    @abstractmethod
    def exact_products(self) -> AbstractContextManager[Any]:
        """In here float32 is multiplied as float32, and not as TF32 or bfloat16."""

    def queues_steps(self) -> bool:
        """Whether a step runs in the background, and an earlier result can be read meanwhile."""
        return False

    def constant(self, value: np.ndarray) -> Tensor:
        """`convert_to_tensor`, without waiting for what is queued on the device."""
        return ops.convert_to_tensor(value)

    def fetch(self, tensor: Tensor) -> Callable[[], np.ndarray]:
        """`to_numpy` in two halves. The second waits for nothing that was queued between them."""
        return functools.partial(self.to_numpy, tensor)

    def wait_for(self, tensor: Tensor) -> None:
        """Block until a tensor is computed, if its step has been queued on a CPU."""

    def is_inference(self) -> bool:
        """True if no gradient will be taken of what is computed now."""
        return in_step.get()

    def no_gradients(self) -> AbstractContextManager[Any]:
        """`torch.no_grad`. The other backends keep nothing for an eager call's gradient."""
        return nullcontext()

    @abstractmethod
    def gradients(self, scalar: Callable[[list[Tensor]], Tensor], at: list[Tensor]) -> list[Tensor]:
        """Of `scalar(at)`, eagerly. They are zeros for a tensor on which it does not depend."""

    def call_with_numpy(self, function: Callable[..., Any], x: Tensor, *rest: Any) -> Any:
        """`function(x, *rest)`, in which `x + array` works for a NumPy array."""
        return function(x, *rest)

    def fuses_sums(self) -> bool:
        """Whether elementwise work that ends in a sum runs as one kernel, and stores nothing."""
        return False

    @abstractmethod
    def compile(self, step: Step, variables: Sequence[keras.Variable]) -> Step:
        """Make `step` fast, once for each set of shapes, and without gradients.

        The result reads the current values of `variables` on every call. It takes NumPy arrays or
        tensors as inputs, and a state made of `buffer`s, which it consumes and returns.
        """

    @abstractmethod
    def revision(self, variables: Sequence[keras.Variable]) -> object:
        """Unequal to an earlier one if a variable was changed since, by whomever."""

    def buffer(self, tensor: Tensor) -> Tensor:
        """Turn a tensor that nothing else refers to into state for a compiled step."""
        return tensor

    def empty(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        """A `buffer` of any content. On a CPU, its pages take no memory until they are written."""
        return self.buffer(ops.zeros(shape, dtype))

    @abstractmethod
    def put(self, array: Tensor, indices: tuple[Tensor, ...], new: Tensor) -> Tensor:
        """`array[indices] = new`, without a copy. The indices broadcast, as in NumPy."""

    def take_rows(self, array: Tensor, rows: Tensor) -> Tensor:
        """`array[rows]`, in a step that goes on to `put` something there."""
        return ops.take(array, rows, axis=0)

    def assign(self, variable: keras.Variable, value: np.ndarray) -> None:
        """Set a variable with as few copies as the backend allows. `value` is given away."""
        variable.assign(value.astype(variable.dtype, copy=False))

    def adopt(self, variable: keras.Variable, value: np.ndarray) -> None:
        """On a CPU, make an aligned array the variable's own memory."""
        self.assign(variable, value)

    def fill(self, variable: keras.Variable, write: Callable[[np.ndarray], None]) -> None:
        """Set a variable to what `write` puts into the array that it is given."""
        write(value := aligned_zeros(variable.shape, variable.dtype))
        self.assign(variable, value)

    def retrack(self, model: keras.Layer) -> None:
        """Forget the variables that a model's layers have given up, and note their new ones."""

    def has_hooks(self, layer: keras.Layer) -> bool:
        """Whether the framework runs a user's code around each call of it."""
        return False

    def children(self, layer: keras.Layer) -> dict[str, keras.Layer]:
        """The layers in its attributes."""
        held = vars(layer).items()
        return {k: v for k, v in held if k[0] != "_" and isinstance(v, keras.Layer)}

    def feed(self, batches: Callable[[], Iterator[Tree]], first: Tree, count: int | None) -> Any:
        """What `fit` takes, for batches like `first` but of any sizes. `count` is a pass's."""
        return batches() if count is None else SequentialDataset(batches, count)

    def blank(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        """Zeros that are about to be replaced, and if possible take no memory until then."""
        return ops.zeros(shape, dtype)

    def lay_out(self, kernel: keras.Variable) -> None:
        """Give a fresh kernel its fastest order in memory. This may shuffle its values."""

    @abstractmethod
    def project(self, x: Tensor, kernel: Tensor, transposed: bool = False) -> Tensor | None:
        """`layers.storage.products.project`, or None."""

    def attention(
        self,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        mask: Tensor,
        scale: float,
        soft_cap: float | None = None,
        sinks: Tensor | None = None,
        dropout: keras.Layer | None = None,
        site: Callable[..., Tensor] | None = None,
    ) -> Tensor | None:
        """`layers.attention.attend`, or None."""
        if dropout or site or soft_cap or sinks is not None:
            return None
        return self.fused_attention(query, keys, values, mask, scale)

    def dot_products(self, queries: Tensor, keys: Tensor) -> Tensor | None:
        """`layers.attention.dot_products`, or None."""
        return None

    def fused_attention(
        self, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float
    ) -> Tensor | None:
        """The framework's own, or None if it gains nothing for these inputs."""
        return None

    def split(self, x: Tensor, widths: list[int]) -> list[Tensor]:
        """Of the last axis. Keras' own would read the widths from the device."""
        return [x[..., sum(widths[:i]) : sum(widths[: i + 1])] for i in range(len(widths))]

    def top_k(self, x: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """The largest values, sorted, and their indices. Equal ones may come in any order."""
        return ops.top_k(x, k)

    def scan(
        self, step: Callable[..., Any], carry: Tree, inputs: list[Tensor]
    ) -> tuple[Tree, Tensor]:
        """Loop over the first axis of `inputs`, and stack each step's one float32 output."""
        return ops.scan(step, carry, inputs)

    def remat(self, function: Callable[..., list[Tensor]]) -> Callable[..., list[Tensor]]:
        """Keep only the arguments for the gradient. The first result is shaped as the first."""
        return keras.remat(function)

    def to_numpy(self, tensor: Tensor) -> np.ndarray:
        """The whole value. If it is sharded over processes, every process has to call this."""
        return ops.convert_to_numpy(tensor)

    def as_numpy(self, tensor: Tensor) -> np.ndarray:
        """`to_numpy` for a float32 tensor. On a CPU the two share their memory."""
        return np.asarray(tensor)

    def as_tensor(self, array: np.ndarray) -> Tensor:
        """The reverse, for `aligned_zeros`."""
        return ops.convert_to_tensor(array)

    def use_dense_gradients(self, optimizer: keras.Optimizer) -> None:
        """An embedding's sparse gradient lists a repeated token twice, which falsifies its norm."""

    def training(self, lean: bool = False) -> AbstractContextManager[Any]:
        """Around training steps. Each has the memory of the one before, unless they are `lean`."""
        return heap.managed(lean) if self.device() == "cpu" else nullcontext()

    def run_in_caller(self) -> None:
        """In a step, asks that the thread which calls it runs it. Only its heap can be kept."""

    def log_softmax_at(self, logits: Tensor, targets: Tensor, slope: bool) -> tuple[Tensor, Tensor]:
        """The targets' log-probabilities and, for a `slope`, the softmax less their one-hot."""
        normalizer = ops.logsumexp(logits, axis=-1, keepdims=True)
        logprobs = (ops.take_along_axis(logits, targets[..., None], axis=-1) - normalizer)[..., 0]
        if not slope:
            return logprobs, None
        is_target = targets[..., None] == ops.arange(logits.shape[-1], dtype="int32")
        return logprobs, ops.exp(logits - normalizer) - ops.cast(is_target, "float32")

    def step_function(
        self, step: Callable[..., Tree], compiled: bool
    ) -> Callable[..., Tree] | None:
        """A model's `train_function` in which every shape is known, unless Keras' own is one."""
        return None

    def grouped_matmul(
        self, rows: Tensor, kernels: Tensor, groups: Tensor, capacity: int | None = None
    ) -> Tensor:
        """`layers.storage.products.grouped_matmul`"""
        experts = kernels.shape[0]
        cheap = (
            capacity and capacity <= _CHEAP_ROWS and self.device() != "cpu" and self.is_inference()
        )
        # Reading a kernel's copy moves three times the bytes, unless the compiler makes none.
        if capacity and cheap and rows.shape[0] * (1 if self.fuses_sums() else 3) > experts:
            in_place = functools.partial(ops.einsum, "eti,eoi->eto")
            return in_tiles(rows, groups, experts, lambda t, _: in_place(t, kernels), capacity)
        return in_tiles(rows, groups, experts, lambda t, own: self.multiply_tiles(t, kernels, own))

    def multiply_tiles(self, tiles: Tensor, kernels: Tensor, expert_ids: Tensor) -> Tensor:
        return ops.einsum("nti,noi->nto", tiles, ops.take(kernels, expert_ids, axis=0))
