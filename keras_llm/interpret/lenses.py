"""What one sequence's forward pass holds: each layer's prediction, and where the heads look."""

from typing import Any

import numpy as np
from keras import ops

from keras_llm.backends import backend
from keras_llm.interpret.heatmap import Heatmap, token_labels
from keras_llm.layers.context import ForwardContext
from keras_llm.models import CausalLM
from keras_llm.models.decoder import decoder_of
from keras_llm.models.introspection.traces import Trace


def logit_lens(model: CausalLM, prompt: Any) -> Heatmap:
    """Put each block's output through the final norm and the head (nostalgebraist, 2020).

    Args:
        model: A language model.
        prompt: A text, a conversation or a row of token ids.

    Returns:
        By layer and position, the likeliest next token as `texts`, and its probability.

    Example:
        >>> guesses = keras_llm.interpret.logit_lens(model, "The river").texts
    """
    decoder, trace = decoder_of(model), _of_one(model, prompt, "layers.*.output")
    probabilities, guesses = [], []
    with decoder.on_its_device(), backend.no_gradients():
        for stream in trace.values():
            logits = decoder.logits(ops.convert_to_tensor(stream), ForwardContext())[0]
            own = backend.to_numpy(ops.softmax(ops.cast(logits, "float32")))
            probabilities.append(own.max(-1))
            guesses.append(token_labels(model, own.argmax(-1)))
    axes = {"layer": range(len(trace)), "token": token_labels(model, trace.token_ids[0])}
    return Heatmap("The likeliest next token", np.stack(probabilities), axes, guesses)


def attention_maps(model: CausalLM, prompt: Any, layer: int) -> Heatmap:
    """How each token divides its attention.

    Args:
        model: A language model.
        prompt: A text, a conversation or a row of token ids.
        layer: The index of a block with softmax attention.

    Returns:
        The weights, by head, query and key.

    Example:
        >>> weights = keras_llm.interpret.attention_maps(model, "The river", layer=0).values
    """
    trace = _of_one(model, prompt, name := f"layers.{layer}.attention.weights")
    weights, tokens = trace[name][0], token_labels(model, trace.token_ids[0])
    axes = {"head": range(len(weights)), "query": tokens, "key": tokens}
    return Heatmap(f"Attention in layer {layer}", weights, axes)


def _of_one(model: CausalLM, prompt: Any, sites: str) -> Trace:
    if len((trace := model.trace(prompt, sites)).lengths) > 1:
        raise ValueError(f"Give one prompt, not {len(trace.lengths)}.")
    return trace
