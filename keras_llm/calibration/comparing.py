"""KL divergence and top-1 agreement of a quantized file with its source model."""

import numpy as np
from keras import ops

from keras_llm.backends import Tensor, backend
from keras_llm.calibration.streaming import StreamedModel, hooked

_LOGITS = 2**25  # the most that each model computes at once


def compare(source: StreamedModel, rounded: StreamedModel, rows: np.ndarray) -> tuple[float, float]:
    """The mean KL divergence, and the share of places at which both find one token likeliest."""
    states = []
    for model in (source, rounded):
        with hooked(model.exactly):
            states.append(ops.reshape(model.hidden(rows), (1, rows.size, -1)))
    step, divergence, same = max(_LOGITS // source.decoder.architecture.vocab_size, 1), 0.0, 0
    for start in range(0, rows.size, step):
        exact, ours = (
            _logprobs(model, hidden[:, start : start + step])
            for model, hidden in zip((source, rounded), states, strict=True)
        )
        divergence += float((np.exp(exact) * (exact - ours)).sum(dtype="float64"))
        same += int((exact.argmax(-1) == ours.argmax(-1)).sum())
    return max(divergence / rows.size, 0.0), same / rows.size


def _logprobs(model: StreamedModel, hidden: Tensor) -> np.ndarray:
    with hooked(model.exactly), backend.no_gradients():
        return backend.to_numpy(ops.log_softmax(model.logits(hidden)))
