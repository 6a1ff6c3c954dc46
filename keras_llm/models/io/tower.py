"""Reads a model's vision tower, when something first needs it."""

import threading
import warnings
from collections.abc import Callable
from typing import Any

import keras

from keras_llm.architecture.quantization import Quantization, tower_quantization
from keras_llm.architecture.vision import TOWER
from keras_llm.backends import backend
from keras_llm.checkpoints.base import Checkpoint, Floats, Weights
from keras_llm.checkpoints.opening import open_tower
from keras_llm.checkpoints.source import Source
from keras_llm.families.vision.config import VisionConfig
from keras_llm.layers.storage.blank import Blank
from keras_llm.layers.vision.tower import VisionTower
from keras_llm.models.building import make_quantized
from keras_llm.models.changes.quantizing import mode_of
from keras_llm.models.decoder import Decoder
from keras_llm.models.io.filling import DEQUANTIZED, kept_parts, quantization_of, read_weights
from keras_llm.utils.collector import collector_paused

_reading = threading.Lock()


def find_tower(
    decoder: Decoder, source: Source, checkpoint: Checkpoint | None, quantize: Any
) -> None:
    """Check it, and note where it is. Without a checkpoint it is random.

    One that cannot be used leaves a text model, and a warning.
    """
    try:
        if not (config := source.vision(decoder.config)):
            return
        config.processor  # noqa: B018  which checks it
        own = checkpoint and open_tower(source, checkpoint, config)
    except (OSError, ValueError) as error:
        message = f"{source.name} is multimodal, but only its text model is loaded. {error}"
        return warnings.warn(message, stacklevel=2)
    decoder.vision = config
    if own:
        decoder.provenance.tower = _Reader(own, quantize is DEQUANTIZED)


class _Reader:
    """Fills a decoder's tower, if the files are still those that its text model came from."""

    def __init__(self, checkpoint: Weights, dequantizes: bool) -> None:
        self._checkpoint, self._dequantizes = checkpoint, dequantizes
        self._stamps = self._stamps_now()

    def _stamps_now(self) -> list[Any]:
        stats = (file.stat() for file in sorted(self._checkpoint.files()) if file.exists())
        return [(stat.st_size, stat.st_mtime_ns) for stat in stats]

    def __call__(self, decoder: Decoder) -> None:
        if self._stamps_now() != self._stamps:
            raise FileNotFoundError(
                f"{self._checkpoint.name} has changed or gone since this model was loaded, and "
                "its vision tower had not been read yet. Load the model again."
            )
        assert decoder.vision
        checkpoint, table = self._checkpoint, list(decoder.vision.tower.weights())
        kept = kept_parts(checkpoint, table, DEQUANTIZED if self._dequantizes else None)
        mode, matrices = mode_of(decoder), (w for w in table if w.role and w.path not in kept)
        parts = (part for weight in matrices for part in checkpoint.parts(weight))
        if mode == "bf16" and not all(isinstance(p, Floats) and p.is_bfloat16 for p in parts):
            mode = None  # that mode is chosen to lose nothing
        quantization = tower_quantization(decoder.vision.tower, mode) | quantization_of(kept)
        build_tower(decoder, quantization, is_blank=True)
        read_weights(decoder, checkpoint, kept, table)


def tower_of(decoder: Decoder) -> VisionTower:
    required_vision(decoder)
    with _reading, decoder.on_its_device():
        if decoder.vision_tower is None:
            fill: Callable[[Decoder], None] = decoder.provenance.tower or _random
            try:
                fill(decoder)
            except BaseException:
                decoder.vision_tower = None  # it may be half read
                raise
        return decoder.vision_tower


def drop_tower(decoder: Decoder) -> None:
    decoder.vision = decoder.vision_tower = decoder.image_encoder = None
    decoder.frozen_for_lora = [p for p in decoder.frozen_for_lora if not p.startswith(TOWER)]


def required_vision(decoder: Decoder) -> VisionConfig:
    if decoder.vision is None:
        raise ValueError(
            "This model takes no images: its checkpoint has no vision tower that keras_llm reads, "
            "or it was loaded with vision=False."
        )
    return decoder.vision


def vision_to_save(decoder: Decoder) -> VisionConfig | None:
    """The vision config, once the tower is read. If its files are gone, None and a warning."""
    try:
        return decoder.vision if decoder.vision and tower_of(decoder) else None
    except FileNotFoundError as error:
        warnings.warn(f"Only the text model is saved. {error}", stacklevel=2)
        return None


def _random(decoder: Decoder) -> None:
    build_tower(decoder, {}, is_blank=False)


def build_tower(decoder: Decoder, quantization: Quantization, is_blank: bool) -> None:
    """Make the tower's layers. They start frozen."""
    dials = required_vision(decoder).tower
    initializer = (Blank if is_blank else keras.initializers.RandomNormal)(stddev=0.02)
    options = {"name": TOWER, "dtype": decoder.policy, "kernel_initializer": initializer}
    with collector_paused():
        decoder.vision_tower = tower = VisionTower(**vars(dials), **options)
        tower.build(None)
    for weight in dials.weights():
        if weight.path in quantization:
            make_quantized(decoder, weight, quantization[weight.path])
        elif weight.transposed:
            backend.lay_out(decoder.weight(weight.path))
    backend.retrack(tower)
    tower.trainable = False
