"""Reads a checkpoint's multi-token-prediction layer, when a call first drafts with it."""

from dataclasses import replace

import numpy as np
from keras import ops

from keras_llm.architecture.parameters import weights
from keras_llm.backends import Tensor, backend
from keras_llm.checkpoints.base import Checkpoint
from keras_llm.generation.engine import Engine
from keras_llm.generation.speculative.mtp import PredictionLayer
from keras_llm.layers.base import built
from keras_llm.layers.linear import Linear
from keras_llm.layers.norm import make_norm
from keras_llm.models.building import zero_weights
from keras_llm.models.changes.quantizing import cache_dtype_of, mode_of
from keras_llm.models.decoder import Decoder
from keras_llm.models.io.filling import kept_parts, quantization_for, quantization_of, read_weights


def prediction_layer_of(model: Decoder) -> PredictionLayer | None:
    if model.provenance.mtp and not model.prediction_layer:
        with model.on_its_device():
            model.prediction_layer = _load(model, *model.provenance.mtp())
    return model.prediction_layer


def _load(model: Decoder, checkpoint: Checkpoint, joining: list[np.ndarray]) -> PredictionLayer:
    config, a = checkpoint.config, model.architecture
    table = [w for w in weights(config.architecture) if not w.path.startswith("embed_tokens")]
    kept = kept_parts(checkpoint, table, None)
    quantization = quantization_for(config, mode_of(model)) | quantization_of(kept)
    with zero_weights(quantization):
        own = Decoder(config, model.policy)
    read_weights(own, checkpoint, kept, table)
    own.embed_tokens, own.lm_head = model.embed_tokens, model.lm_head
    own.architecture = replace(a, blocks=config.architecture.blocks)

    enorm, hnorm = (
        built(make_norm(a.norm, dtype=model.policy, name=name), a.hidden_size)
        for name in ("enorm", "hnorm")
    )
    eh_proj = built(Linear(a.hidden_size, use_bias=False, dtype=model.policy), 2 * a.hidden_size)
    for layer, value in zip((enorm, hnorm, eh_proj), joining, strict=True):
        if (variable := layer.weights[0]).shape != value.T.shape:
            raise ValueError(f"{checkpoint.name} has an MTP layer of another width than its model.")
        backend.assign(variable, np.ascontiguousarray(value.T, "float32"))

    def join(token_ids: Tensor, hidden: Tensor, is_own: bool) -> Tensor:
        hidden = (own if is_own else model).norm(hidden)
        return eh_proj(ops.concatenate([enorm(model.embed_tokens(token_ids)), hnorm(hidden)], -1))

    layers = [*own.top_layers().values(), model.norm, enorm, hnorm, eh_proj]
    variables = [variable for layer in layers for variable in layer.weights]
    return PredictionLayer(Engine(own, variables, cache_dtype_of(model)), join)
