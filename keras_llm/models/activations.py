"""What happens inside a model as it reads one sequence."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from keras import ops

from keras_llm.backends import Tensor, backend
from keras_llm.layers import probes
from keras_llm.models.decoder import Decoder


@dataclass(frozen=True)
class Activations:
    """NumPy arrays, for a sequence of T tokens.

    Attributes:
        token_ids: `[T]`.
        hidden_states: `[blocks + 1, T, width]`: the residual stream as it enters the first block,
            and as it leaves each. The final norm is not applied. Several streams lie side by side.
        attention: By block, `[heads, T, T]`: row t is how token t divides its attention. Blocks
            without softmax attention have no entry.
        experts: By block, `[T, top_k]`: the experts chosen. Dense blocks have no entry.
        logits: `[T, vocab]`.
    """

    token_ids: np.ndarray
    hidden_states: np.ndarray
    attention: dict[int, np.ndarray]
    experts: dict[int, np.ndarray]
    logits: np.ndarray


def read_activations(decoder: Decoder, token_ids: list[int]) -> Activations:
    attention, experts = {}, {}

    def only_row(tensor: Tensor) -> np.ndarray:
        return backend.to_numpy(ops.cast(tensor, "float32"))[0]

    def run(block: Any, x: Tensor, **inputs: Any) -> Any:
        with probes.recording("attention") as weights, probes.recording("routing") as routings:
            output = block(x, **inputs)
        index = decoder.layers.index(block)
        if weights:
            attention[index] = only_row(weights[0])
        if routings:
            experts[index] = backend.to_numpy(routings[0][1])
        return output

    ids = np.array(token_ids, "int32")
    streams = list(decoder.walk(ops.convert_to_tensor(ids[None]), run=run))
    logits = only_row(decoder.logits(streams[-1]))
    return Activations(ids, np.stack([only_row(x) for x in streams]), attention, experts, logits)
