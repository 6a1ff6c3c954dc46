"""From the images that a user gives with a prompt, to ids that carry them."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from keras_llm.backends import backend
from keras_llm.generation.options import PromptTooLongError
from keras_llm.models.changes.quantizing import cache_dtype_of
from keras_llm.models.decoder import Decoder
from keras_llm.models.inputs import IDS, MASK, as_array, ids_and_mask
from keras_llm.models.io.tower import required_vision, tower_of
from keras_llm.models.vision.encoder import ImageEncoder, key_of
from keras_llm.text.chat import parts
from keras_llm.text.chat.conversation import Chat
from keras_llm.text.tokenizer import Messages, codec_of
from keras_llm.vision.processor import PreparedImage
from keras_llm.vision.prompts import PromptImages, TokenIds, fields_of

_making = threading.Lock()


def encoder_of(decoder: Decoder) -> ImageEncoder:
    """The cached `ImageEncoder`. It is exact if the KV cache is in float32."""
    tower, may_round_inputs = tower_of(decoder), cache_dtype_of(decoder) != "float32"
    with _making:
        known, key = decoder.image_encoder, key_of(tower)
        if key is None:
            return ImageEncoder(tower, None, may_round_inputs)
        if not known or (known.key, known.may_round_inputs) != (key, may_round_inputs):
            decoder.image_encoder = ImageEncoder(tower, key, may_round_inputs)
        return decoder.image_encoder


def preparer(decoder: Decoder) -> Callable[[Any], PreparedImage]:
    """For the images of one prompt. It stops at the first that the context has no room for."""
    room = context = decoder.architecture.longest_text

    def prepare(image: Any) -> PreparedImage:
        nonlocal room
        processor = required_vision(decoder).processor
        if image is None:
            raise ValueError('An image part needs its image: {"type": "image", "image": ...}.')
        prepared = image if isinstance(image, PreparedImage) else processor.prepare(image)
        if (room := room - prepared.token_count) < 0:
            raise PromptTooLongError(f"{context - room} tokens or more in its images", context)
        return prepared

    return prepare


def with_prepared_images(decoder: Decoder, messages: Messages) -> Messages:
    return parts.with_images(messages, preparer(decoder))


def with_images(decoder: Decoder, ids: Any, images: Sequence[Any]) -> Any:
    """`ids` have the image token in the places of the `images`. Without any, they are returned."""
    if not (prepared := [*map(preparer(decoder), images)]):
        return ids
    own = PromptImages(ids, prepared, encoder_of(decoder), decoder.architecture.has_mrope)
    (carrying := TokenIds(own.token_ids.tolist())).images = own
    return carrying


def by_row(images: Any, rows: int) -> list[Sequence[Any]]:
    """A list of images for each row. One row's may be given as it is."""
    images = list(images) if isinstance(images, list | tuple) else [images]
    if rows == 1 and not any(isinstance(each, list | tuple) for each in images):
        images = [images]
    if len(images) != rows or not all(isinstance(each, list | tuple) for each in images):
        raise ValueError(f"images needs a list of images for each of the {rows} rows.")
    return images


def ids_of_text(decoder: Decoder, text: str, images: Sequence[Any]) -> list[int]:
    """The text has the family's marker in each image's place."""
    tokenizer = decoder.required_tokenizer()
    if prepared := [*map(preparer(decoder), images)]:
        text = parts.expanded(text, prepared, codec_of(tokenizer))
    return with_images(decoder, tokenizer.encode(text), prepared)


def ids_of_chat(decoder: Decoder, messages: Messages) -> list[int]:
    """It asks for a reply, unless it ends with one."""
    given = {"add_generation_prompt": messages[-1].get("role") != "assistant"}
    codec = codec_of(decoder.required_tokenizer())
    chat = Chat(codec, with_prepared_images(decoder, messages), given)
    return with_images(decoder, chat.ids(), chat.images)


def is_conversation(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], Mapping)


def batch_of(rows: Sequence[Sequence[int]]) -> dict[str, np.ndarray]:
    """What a plain call takes for these rows, padded on the right."""
    lengths = np.array([*map(len, rows)])
    real = np.arange(lengths.max()) < lengths[:, None]
    ids = np.zeros(real.shape, "int32")
    ids[real] = np.concatenate(rows)
    mask = {} if real.all() else {MASK: real.astype("int32")}
    return {IDS: ids, **mask, **fields_of(rows, real.shape[1])}


def batch_with_images(decoder: Decoder, inputs: Any, padding_mask: Any, images: Any) -> Any:
    """For a plain call with ids, which may be padded anywhere, and each row's `images`."""
    given = (as_array(x) for x in ids_and_mask(inputs, padding_mask))
    ids, mask = (x if x is None else np.array(backend.to_numpy(x)) for x in given)
    if ids is None or ids.ndim != 2 or (mask is not None and mask.shape != ids.shape):
        raise ValueError(f"With images, give {IDS} [batch, length], and any {MASK} of that shape.")
    real = np.ones(ids.shape, bool) if mask is None else mask != 0
    each = zip(ids, real, by_row(images, len(ids)), strict=True)
    packed = batch_of([with_images(decoder, row[own], images) for row, own, images in each])
    batch = {} if mask is None else {MASK: mask}
    is_packed = packed.pop(MASK, np.ones(packed[IDS].shape)) != 0
    for name, array in packed.items():
        batch[name] = np.zeros((*ids.shape, *array.shape[2:]), array.dtype)
        batch[name][real] = array[is_packed]
    return {**(inputs if isinstance(inputs, Mapping) else {}), **batch}
