"""Plans the mmproj file that holds a model's vision tower."""

import functools
import warnings
from typing import Any

import ml_dtypes
import numpy as np

from keras_llm.architecture import Weight
from keras_llm.checkpoints.base import ReadRows
from keras_llm.checkpoints.gguf.mmproj.settings import projector_type, settings_of
from keras_llm.checkpoints.gguf.mmproj.table import Piece, mmproj_table
from keras_llm.models.changes import lora
from keras_llm.models.decoder import Decoder
from keras_llm.models.io.gguf_tensors import Planned, rounded
from keras_llm.models.io.saving import fits
from keras_llm.models.io.tower import vision_to_save
from keras_llm.quantization import BF16, F32, GROUP, Q8
from keras_llm.text.tokenizer import codec_of


def plan_mmproj(
    decoder: Decoder, in_q8: bool, embedding: ReadRows | None = None
) -> tuple[dict[str, Any], list[Planned]] | None:
    """Its settings and its tensors. None if there is no tower, or none that such a file holds.

    A decoder that does not hold its token embedding needs a reader for the `embedding`.
    """
    if not (decoder.tokenizer and (vision := vision_to_save(decoder))):
        return None
    kind, token_id = projector_type(vision), codec_of(decoder.tokenizer).pipeline.token_to_id
    table = list(mmproj_table(vision.tower, kind))
    shapes = {piece.name: piece.shape for _, pieces in table for piece in pieces}
    try:
        settings = settings_of(vision, shapes, decoder.config, token_id)
    except ValueError as error:
        warnings.warn(f"No mmproj file is written, only the text model: {error}", stacklevel=2)
        return None
    merged = lora.Merged(decoder)

    def planned(weight: Weight, piece: Piece) -> Planned:
        def floats() -> np.ndarray:
            return piece.of(merged(weight))

        own = functools.partial(Planned, piece.name, piece.shape)
        if weight.adapted and in_q8 and not piece.shape[-1] % GROUP:  # a block's matrix
            return own(Q8, lambda: rounded(floats(), Q8, piece.name))
        if weight.adapted and fits(floats(), "bfloat16"):
            return own(BF16, lambda: floats().astype(ml_dtypes.bfloat16))
        return own(F32, floats)

    tensors = [planned(weight, piece) for weight, pieces in table for piece in pieces]
    if kind == "pixtral":  # llama.cpp ends each row of an image itself
        at = token_id("[IMG_BREAK]")
        row = embedding(at, at + 1)[0] if embedding else merged(decoder.table()[0])[at]
        row = row.astype("float32")
        tensors.append(Planned("v.token_embd.img_break", row.shape, F32, row.copy))
    return settings, tensors
