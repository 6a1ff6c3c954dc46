"""A batch's images. A frozen tower runs before the step, and one that is trained runs within it."""

import itertools
from collections.abc import Mapping, Sequence

import keras
import numpy as np
from keras import ops

from keras_llm.backends import Tensor
from keras_llm.data.packing import Batch, Text, plain_ids
from keras_llm.generation.tokens import power_of_two
from keras_llm.layers.context import ForwardContext, call_in
from keras_llm.layers.padding import take_tokens
from keras_llm.layers.vision.tower import VisionTower, finish
from keras_llm.models.decoder import Decoder
from keras_llm.models.vision.inputs import with_images
from keras_llm.training.remat import checkpointed
from keras_llm.vision.patches import patch_sequence
from keras_llm.vision.processor import PreparedImage
from keras_llm.vision.prompts import FIELDS, images_of

_TILES, _INDEX = "tiles_", "image_index"
Places = Sequence[tuple[int, int]]  # each text's row and start


def trained_tower(decoder: Decoder) -> VisionTower | None:
    tower = decoder.vision_tower
    return tower if tower and tower.trainable_weights else None


def text_of(decoder: Decoder, row: np.ndarray, images: Sequence[PreparedImage]) -> Text:
    """A row that was cut has lost its last images."""
    ids = plain_ids(row)
    if images:
        held = int(np.count_nonzero(ids == images[0].processor.image_token))
        ends = itertools.accumulate(image.token_count for image in images)
        images = images[: sum(end <= held for end in ends)]
    if not (own := images_of(ids := with_images(decoder, ids, images))):
        return Text(row)
    return Text(np.where(row < 0, ~own.token_ids, own.token_ids), images=own)


def add_images(batch: Batch, texts: Sequence[Text], places: Places, is_trained: bool) -> None:
    """The context's fields for its images. For a tower that `is_trained`, tiles for features."""
    shape = batch["tokens"].shape
    counted = batch.get("positions", np.broadcast_to(np.arange(shape[1], dtype="int32"), shape))
    for text, (row, start) in zip(texts, places, strict=True):
        fields = text.images.fields(0, len(text), {} if is_trained else None) if text.images else {}
        for name, array in fields.items():
            if name not in batch:
                batch[name] = np.zeros((*shape, *array.shape[1:]), array.dtype)
                batch[name][...] = counted[..., None] if name == "rope_positions" else 0
            batch[name][row, start : start + len(text)] = array
    if is_trained and "is_image" in batch:
        _add_tiles(batch, texts, places)


def _add_tiles(batch: Batch, texts: Sequence[Text], places: Places) -> None:
    """Each row gets as many tiles as any has, so that every array is split by its rows."""
    tiles: list[list[dict[str, np.ndarray]]] = [[] for _ in batch["tokens"]]
    wanted = []  # for each tile: its row, its tokens' places there, its number and their order
    for text, (row, start) in zip(texts, places, strict=True):
        for image, own in text.images.placed if text.images else ():
            assert text.images
            dials = text.images.encoder.dials
            for tile in image.tiles():
                arrays, order = patch_sequence(tile, image.processor.levels, dials)
                wanted.append((row, start + own[: len(order)], len(tiles[row]), order))
                tiles[row].append(arrays)
                own = own[len(order) :]
    length = max(len(arrays["pixels"]) for own in tiles for arrays in own)
    shape = len(tiles), power_of_two(max(map(len, tiles)), 1), length
    for row, own_tiles in enumerate(tiles):
        for number, arrays in enumerate(own_tiles):
            for name, array in arrays.items():
                if _TILES + name not in batch:
                    batch[_TILES + name] = np.zeros((*shape, *array.shape[1:]), array.dtype)
                batch[_TILES + name][row, number, : len(array)] = array
    batch[_INDEX] = np.zeros_like(batch["tokens"])
    for row, at, number, order in wanted:
        batch[_INDEX][row, at] = number * length // dials.projector.size**2 + order


def image_fields(
    batch: Mapping[str, Tensor], tower: VisionTower | None, recomputes: bool
) -> dict[str, Tensor]:
    """The `ForwardContext` fields for a batch's images. A trained `tower` runs here."""
    fields = {name: batch[name] for name in FIELDS if name in batch}
    if tower is None or _INDEX not in batch:
        return fields

    def run(layer: keras.Layer, x: Tensor, tensors: dict[str, Tensor]) -> Tensor:
        if recomputes and "positions" in tensors:  # a block
            return checkpointed(call_in, ForwardContext(**tensors), layer, x)
        return layer(x, **tensors)

    given = {k.removeprefix(_TILES): x for k, x in batch.items() if k.startswith(_TILES)}
    tiles = {name: ops.reshape(x, (-1, *x.shape[2:])) for name, x in given.items()}
    features = finish(tower.steps(tiles, run))
    by_row = ops.reshape(features, (batch[_INDEX].shape[0], -1, features.shape[-1]))
    is_image = ops.cast(batch["is_image"], features.dtype)[..., None]
    return fields | {"image_features": take_tokens(by_row, batch[_INDEX]) * is_image}
