"""A decoder as the config of a `.keras` file, and back."""

from __future__ import annotations

import contextlib
import json
from typing import Any

from keras_llm.families import read_config
from keras_llm.layers import alterations
from keras_llm.models import lora, quantizing
from keras_llm.models.decoder import Decoder
from keras_llm.models.network import zero_weights
from keras_llm.packing import Part
from keras_llm.sizing.packed import Packing

# A file has the lowest version that can hold it, so that an older release opens all that it can.
PLAIN, PACKED, ADAPTED, BROUGHT = 1, 2, 3, 4
_OF_PACKED = {"bf16", "q8", "q4", "mxfp4"}  # the other formats came with BROUGHT


def describe(decoder: Decoder, head: bool) -> dict[str, Any]:
    def kept(by_path: dict[str, Any]) -> dict[str, Any]:
        return {k: v for k, v in by_path.items() if v and (head or not k.startswith("lm_head"))}

    config: dict[str, Any] = {
        "format_version": PLAIN,
        "dtype": decoder.policy.name,
        # As text, because Keras would take a nested dict for an object to rebuild.
        "config_json": json.dumps(decoder.config.fields),
        "generation_config_json": json.dumps(decoder.generation_config),
        "stored_dtypes": kept(decoder.provenance.stored_dtypes),
        "quantized": kept(quantizing.describe_quantization(decoder)),
    }
    layers = decoder.top_layers().items()
    if altered := kept({path: alterations.describe(one, storage=False) for path, one in layers}):
        config["alterations_json"] = json.dumps(altered)
    if packed := kept(_describe_packing(decoder)):
        config |= {"format_version": PACKED, "packed": packed}
    if lora.in_use(decoder):
        frozen = list(kept(dict.fromkeys(decoder.frozen_for_lora, True)))
        config |= {"format_version": ADAPTED, "frozen_for_lora": frozen}
    if any(part[0] not in _OF_PACKED or part[2:] for parts in packed.values() for part in parts):
        config["format_version"] = BROUGHT
    return config


def decoder_from(config: dict[str, Any], head: bool) -> Decoder:
    if config["format_version"] > BROUGHT:
        raise ValueError("This model was saved by a later keras_llm. Upgrade keras_llm.")
    parsed = read_config(json.loads(config["config_json"]))
    packing = _read_packing(config.get("packed", {}))
    with zero_weights(packing) if packing else contextlib.nullcontext():
        decoder = Decoder(parsed if head else parsed.without_head(), config["dtype"])
    decoder.generation_config = json.loads(config["generation_config_json"])
    decoder.provenance.stored_dtypes = dict(config["stored_dtypes"])
    decoder.frozen_for_lora = list(config.get("frozen_for_lora", ()))
    quantizing.restore_quantization(decoder, config["quantized"])
    return decoder


def restore_alterations(model: Any, decoder: Decoder, config: dict[str, Any]) -> None:
    """After the model's own flag, which Keras passes on to every layer."""
    if not config["trainable"]:
        model.trainable = False
    if "alterations_json" in config:
        altered = json.loads(config["alterations_json"])
        for path, layer in decoder.top_layers().items():
            layer.trainable = True
            alterations.restore(layer, altered.get(path, {}))
        decoder.changed()


def _describe_packing(decoder: Decoder) -> dict[str, Any]:
    return {path: [part.describe() for part in parts] for path, parts in decoder.packing().items()}


def _read_packing(description: dict[str, Any]) -> Packing:
    return {path: tuple(Part.described(*p) for p in parts) for path, parts in description.items()}
