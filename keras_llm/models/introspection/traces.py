"""The values at some sites, or a number's gradients with respect to them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_llm.backends import Tensor, backend
from keras_llm.layers.hooks import HookContext, matches
from keras_llm.models.decoder import decoder_of
from keras_llm.models.edits import has_own_call
from keras_llm.models.generation.methods import caller_of
from keras_llm.models.hooks.scope import Site, adding
from keras_llm.models.inputs import IDS
from keras_llm.models.vision.inputs import batch_of, ids_of_chat, is_conversation
from keras_llm.vision.prompts import images_of


class Trace(dict[str, np.ndarray]):
    """A dict from a site's name to a NumPy array, batch first. Floats are float32.

    Shorter rows are padded on the right, and their values there are zeros.

    Attributes:
        token_ids: `[B, T]`.
        lengths: `[B]`: each row's real tokens.
        with_keys: The names of the values that are `[B, heads, T, T]`.
    """

    def __init__(self, rows: Sequence[Sequence[int]]) -> None:
        super().__init__()
        self.lengths = np.array([len(row) for row in rows])
        width = self.lengths.max()
        self.token_ids = np.array([[*row, *[0] * (width - len(row))] for row in rows], "int32")
        self.with_keys: set[str] = set()
        self._rows = rows

    @property
    def padding_mask(self) -> np.ndarray:
        """`[B, T]`: False for padding."""
        return np.arange(self.token_ids.shape[1]) < self.lengths[:, None]

    def last(self, name: str) -> np.ndarray:
        """A site's value at each row's last token, without the tokens' axis."""
        by_token = self[name].swapaxes(1, 2) if name in self.with_keys else self[name]
        return by_token[np.arange(len(self.lengths)), self.lengths - 1]

    def inputs(self, rows: slice = slice(None)) -> Any:
        """What a model takes for these rows."""
        batch = batch_of(self._rows[rows])
        return batch if len(batch) > 1 else batch[IDS]

    @property
    def has_images(self) -> bool:
        return any(map(images_of, self._rows))

    def put(self, name: str, x: Tensor, has_keys: bool, first_row: int = 0) -> None:
        value = backend.to_numpy(ops.cast(x, "float32") if _is_float(x) else x)
        if name not in self:
            shape = [len(self.lengths), *value.shape[1:]]
            for axis in (2, 3) if has_keys else (1,):
                shape[axis] = self.token_ids.shape[1]
            self[name] = np.zeros(shape, value.dtype)
            self.with_keys |= {name} if has_keys else set()
        for row, own in enumerate(value, first_row):
            real = slice(self.lengths[row])
            part = (slice(None), real, real) if has_keys else real
            self[name][row][part] = own[part]


def _is_float(x: Tensor) -> bool:
    return keras.backend.is_float_dtype(x.dtype)


def rows_of(model: Any, inputs: Any) -> list[list[int]]:
    """From a text, a conversation or a row of ids; or from several of those."""
    if isinstance(inputs, np.ndarray) or ops.is_tensor(inputs):
        inputs = backend.to_numpy(inputs).tolist()
    if not isinstance(inputs, str | list | tuple) or not inputs:
        raise ValueError(f"Give texts, conversations or rows of token ids, not {inputs!r:.60}.")
    is_one = isinstance(inputs, str) or isinstance(inputs[0], Mapping | int | np.integer)

    def ids(item: Any) -> Any:
        if isinstance(item, str):
            return decoder_of(model).required_tokenizer().encode(item)
        return ids_of_chat(decoder_of(model), item) if is_conversation(item) else item

    checked = caller_of(model).checked
    return [checked(ids(item), index) for index, item in enumerate([inputs] if is_one else inputs)]


def trace(model: Any, rows: list[list[int]], patterns: list[str], batch_size: int) -> Trace:
    decoder, found, first_row = decoder_of(model), Trace(rows), 0

    def keep(x: Tensor, context: HookContext) -> None:
        found.put(context.name, x, context.key_positions is not None, first_row)

    pairs = [(pattern, keep) for pattern in patterns]
    with adding(decoder, *pairs), decoder.on_its_device(), backend.no_gradients():
        for first_row in range(0, len(rows), batch_size):
            _call(model, found.inputs(slice(first_row, first_row + batch_size)), patterns)
    return found


def gradients(
    model: Any,
    rows: list[list[int]],
    scalar: Callable[..., Tensor],
    sites: Mapping[str, Site],
    reads: list[str],
) -> Trace:
    """Zeros are added at each site, and the gradients are taken with respect to those."""
    decoder, found = decoder_of(model), Trace(rows)
    if whole := [name for name, site in sites.items() if "float" not in site.dtype]:
        raise ValueError(f"{whole[0]} holds whole numbers, which have no gradient.")

    def of_additions(additions: list[Tensor]) -> Tensor:
        by_name, values = dict(zip(sites, additions, strict=True)), dict[str, Tensor]()

        def add(x: Tensor, context: HookContext) -> Tensor:
            return x + ops.cast(by_name[context.name], x.dtype)

        def keep(x: Tensor, context: HookContext) -> None:
            values[context.name] = ops.cast(x, "float32") if _is_float(x) else x

        with adding(decoder, *((name, add) for name in sites), *((name, keep) for name in reads)):
            _call(model, found.inputs(), reads)
        result = ops.convert_to_tensor(scalar(*(values[name] for name in reads)))
        if len(result.shape):
            raise ValueError(f"`scalar` gave the shape {tuple(result.shape)}, and not one number.")
        return result

    batch, length = found.token_ids.shape
    with decoder.on_its_device():
        shapes = ((batch, *(size or length for size in site.shape[1:])) for site in sites.values())
        slopes = backend.gradients(of_additions, [ops.zeros(shape, "float32") for shape in shapes])
    for (name, site), slope in zip(sites.items(), slopes, strict=True):
        found.put(name, slope, site.has_keys)
    return found


def _call(model: Any, inputs: Any, patterns: list[str]) -> None:
    """The logits are often larger than all else, so they are made only if they are wanted."""
    has_head = has_own_call(model) or any(matches(pattern, "logits") for pattern in patterns)
    (model if has_head else model.backbone)(inputs)
