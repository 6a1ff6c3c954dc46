"""The forms in which a model takes token ids, or vectors in their place, and a padding mask."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from keras import ops

from keras_llm.architecture import Architecture
from keras_llm.backends import Tensor
from keras_llm.generation.tokens import check_ids
from keras_llm.vision.prompts import FIELDS

IDS, MASK, EMBEDS = "token_ids", "padding_mask", "inputs_embeds"


def ids_and_mask(inputs: Any, padding_mask: Any = None) -> tuple[Any, Any]:
    """The mask is None if there is none."""
    if not isinstance(inputs, Mapping):
        return inputs, padding_mask
    if not inputs.keys() & {IDS, EMBEDS} or "attention_mask" in inputs:
        raise ValueError(f"The input has the keys {list(inputs)}. Give {IDS}, and any {MASK}.")
    if padding_mask is not None and inputs.get(MASK) is not None:
        raise ValueError(f"{MASK} is given twice.")
    ids = inputs[IDS] if IDS in inputs else ops.zeros_like(inputs[EMBEDS][..., 0], "int32")
    return ids, inputs.get(MASK) if padding_mask is None else padding_mask


def per_token(inputs: Any) -> dict[str, Any]:
    """Those of the inputs that are fields of a `ForwardContext`: vectors, and images' features."""
    given = inputs if isinstance(inputs, Mapping) else {}
    return {name: given[name] for name in (EMBEDS, *FIELDS) if given.get(name) is not None}


def with_embeds(inputs: Any, inputs_embeds: Any) -> Any:
    if inputs_embeds is None:
        return inputs
    given = inputs if isinstance(inputs, Mapping) else {} if inputs is None else {IDS: inputs}
    return {**given, EMBEDS: inputs_embeds}


def check_embeds(shape: Sequence[Any], ids_shape: Sequence[Any] | None, a: Architecture) -> None:
    if len(shape) != 3 or shape[-1] != a.hidden_size:
        needed = f"[batch, length, {a.hidden_size}]"
        raise ValueError(f"{EMBEDS} has the shape {tuple(shape)}, but must be {needed}.")
    if ids_shape is not None and _differ(shape[:2], ids_shape):
        raise ValueError(f"{EMBEDS} has the shape {tuple(shape)}, and {IDS} {tuple(ids_shape)}.")
    if ids_shape is None and a.blocks_read_token_ids:
        raise ValueError(
            f"The blocks of this model look tokens up again, so give their ids beside {EMBEDS}."
        )


def _differ(first: Sequence[Any], second: Sequence[Any]) -> bool:
    sizes = zip(first, second, strict=False)
    return len(first) != len(second) or any(a and b and a != b for a, b in sizes)


def as_ids(token_ids: Any) -> Tensor:
    if len(token_ids.shape) != 2:
        raise ValueError(f"{IDS} has the shape {token_ids.shape}, but must be [batch, length].")
    return ops.cast(token_ids, "int32")


def with_mask(inputs: Any) -> dict[str, Tensor]:
    ids, mask = ids_and_mask(inputs)
    both = {IDS: ids, MASK: ops.ones_like(ids, "int32") if mask is None else mask}
    return both | per_token(inputs)


def checked(inputs: Any, architecture: Architecture, padding_mask: Any = None) -> Any:
    """A backend would wrap a bad id around, or give NaN. Ids on a device are not looked at."""
    if inputs is None:
        raise TypeError(f"Give {IDS} or {EMBEDS}.")
    if (embeds := per_token(inputs).get(EMBEDS)) is not None:
        check_embeds(
            embeds.shape, as_array(inputs[IDS]).shape if IDS in inputs else None, architecture
        )
    ids, mask = map(as_array, ids_and_mask(inputs, padding_mask))
    if mask is not None and _differ(ids.shape, mask.shape):
        raise ValueError(f"{MASK} has the shape {mask.shape}, and {IDS} {ids.shape}.")
    if isinstance(ids, np.ndarray) and isinstance(mask, np.ndarray | None):
        real = ids if mask is None else ids[mask != 0]
        if real.size:
            check_ids([int(real.min()), int(real.max())], architecture.vocab_size, "The input")
    if mask is None:
        return {IDS: ids, **more} if (more := per_token(inputs)) else ids
    return {**(inputs if isinstance(inputs, Mapping) else {}), IDS: ids, MASK: mask}


def as_tensors(inputs: Any) -> Any:
    """Keras refuses a dict that holds both tensors and arrays."""
    if not isinstance(inputs, Mapping):
        return inputs
    return {
        k: ops.convert_to_tensor(v) if isinstance(v, np.ndarray) else v for k, v in inputs.items()
    }


def as_array(x: Any) -> Any:
    if not (isinstance(x, list) and x and isinstance(x[0], list)):
        return x
    if len(set(map(len, x))) > 1:
        raise ValueError(f"The rows differ in length. Pad them, and give a {MASK}.")
    return np.array(x)
