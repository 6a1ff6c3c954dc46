"""Adds tokens to a model: to its tokenizer, and if need be rows to its embedding and head."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from keras_llm.architecture import Weight
from keras_llm.architecture.parameters import weights
from keras_llm.backends import backend
from keras_llm.backends.cpu import panels
from keras_llm.families import read_config
from keras_llm.layers.base import built
from keras_llm.models.building import make_embedding, make_head, make_quantized, zero_weights
from keras_llm.models.decoder import Decoder
from keras_llm.quantization import ROUNDED, QuantizedRows
from keras_llm.quantization.stored import StoredPart
from keras_llm.text.pipelines import decode_as_written
from keras_llm.text.tokenizer import Tokenizer, codec_of


def checked_tokens(tokens: Sequence[str] | None) -> list[str]:
    listed = [tokens] if isinstance(tokens, str) else list(tokens or ())
    if not all(isinstance(token, str) and token.strip() for token in listed):
        raise ValueError(f"new_tokens is {tokens!r:.60}, but must list strings that are not blank.")
    return list(dict.fromkeys(listed))


def with_tokens(tokenizer: Tokenizer, tokens: Sequence[str]) -> Tokenizer:
    import tokenizers

    codec = codec_of(tokenizer)
    pipeline = copy.deepcopy(codec.pipeline)
    known = {token.content for token in pipeline.get_added_tokens_decoder().values()}
    new = [token for token in tokens if token not in known]
    for token in new:
        index = pipeline.token_to_id(token)
        if index is not None and not token.isascii() and pipeline.decode([index]) != token:
            raise ValueError(
                f"{token!r} cannot be added: token {index} is stored in those letters."
            )
    pipeline.add_tokens([tokenizers.AddedToken(token, normalized=False) for token in new])
    decode_as_written(pipeline, new)
    return Tokenizer(pipeline, dict(codec.settings), dict(codec.templates))


def tables(decoder: Decoder) -> list[Weight]:
    """The embedding, and a head that has a matrix of its own."""
    first, *others = weights(decoder.architecture)
    return [first, *(weight for weight in others if weight.role == "head")]


def rows_of(decoder: Decoder, weight: Weight, ids: Sequence[int]) -> np.ndarray:
    if matrix := decoder.quantized(weight):
        return backend.to_numpy(matrix.rows(np.array(ids, "int32"), "float32"))
    value = decoder.value(weight)
    return (value.T if weight.transposed else value)[list(ids)].astype("float32")


def add_tokens(decoder: Decoder, tokens: Sequence[str]) -> list[int]:
    """Gives their ids. A new one starts as the mean of the tokens that spelled it."""
    if not tokens:
        return []
    before = decoder.required_tokenizer()
    after = with_tokens(before, tokens)
    ids = [codec_of(after).pipeline.token_to_id(token) for token in tokens]
    new = {
        i: t
        for i, t in zip(ids, tokens, strict=True)
        if codec_of(before).pipeline.token_to_id(t) is None
    }
    if new:
        spellings = [before.encode(token, add_special_tokens=False) for token in new.values()]
        means = [[rows_of(decoder, w, own).mean(0) for own in spellings] for w in tables(decoder)]
        set_rows(decoder, list(new), np.array(means))
    decoder.tokenizer = after
    return ids


def set_rows(decoder: Decoder, ids: Sequence[int], values: np.ndarray) -> None:
    """`values` has the rows of each of `tables`. They grow to hold them, and so are made anew."""
    size = max(decoder.architecture.vocab_size, max(ids) + 1)
    if decoder.architecture.blocks_read_token_ids and size > decoder.architecture.vocab_size:
        raise ValueError(f"{decoder.config.family.name} cannot grow. Use its <unused> tokens.")
    old = [
        (decoder.quantized(w), None if decoder.quantized(w) else decoder.value(w))
        for w in tables(decoder)
    ]
    trainable = [decoder.embed_tokens.trainable, decoder.lm_head and decoder.lm_head.trainable]
    config = read_config(decoder.config.fields | {"vocab_size": size})
    decoder.config = config.without_head() if decoder.architecture.headless else config
    decoder.architecture, decoder.backbone = replace(decoder.architecture, vocab_size=size), None
    with zero_weights(), decoder.on_its_device():
        decoder.embed_tokens = built(make_embedding(decoder), decoder.architecture.hidden_size)
        decoder.lm_head = decoder.lm_head and built(make_head(decoder), values.shape[-1])
        for layer, flag in zip((decoder.embed_tokens, decoder.lm_head), trainable, strict=True):
            if layer is not None:
                layer.trainable = flag
        for weight, (matrix, floats), rows in zip(tables(decoder), old, values, strict=True):
            if matrix:
                ((arrays, order),), format = matrix.plain(), matrix.parts[0].format
                # We cannot round to a checkpoint's own format. There the rows start as zeros.
                own = panels.quantize(rows, format) if format in ROUNDED else [0] * len(arrays)
                grown = [_grown(a, size, ids, b) for a, b in zip(arrays, own, strict=True)]
                stored = StoredPart(
                    format, size, _reader(grown), None if order is None else [order].__getitem__
                )
                make_quantized(decoder, weight, [stored.part]).take([stored])
            else:
                variable, value = decoder.weight(weight.path), np.asarray(floats)
                whole = _grown(value.T if weight.transposed else value, size, ids, rows)
                if weight.transposed:
                    backend.lay_out(variable)
                backend.assign(
                    variable, np.array(whole.T if weight.transposed else whole, order="C")
                )
    for layer in filter(None, (decoder.embed_tokens, decoder.lm_head)):
        backend.retrack(layer)
    decoder.provenance.stored_dtypes = {}


def _grown(rows: np.ndarray, size: int, ids: Sequence[int], values: object) -> np.ndarray:
    whole = np.pad(rows, [(0, size - len(rows)), (0, 0)])
    whole[list(ids)] = values
    return whole


def _reader(arrays: QuantizedRows) -> Callable[[int, int, int], QuantizedRows]:
    return lambda matrix, start, stop: [array[start:stop] for array in arrays]
