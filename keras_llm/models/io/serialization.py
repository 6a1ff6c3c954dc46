"""A decoder as the config of a `.keras` file, and back."""

import contextlib
import json
from typing import Any

import keras

from keras_llm.architecture.parameters import weights
from keras_llm.architecture.quantization import Quantization
from keras_llm.architecture.vision import TOWER
from keras_llm.families import read_config
from keras_llm.layers.patches import is_replacement
from keras_llm.layers.storage import alterations
from keras_llm.migrations import formats_of_keras_quantized
from keras_llm.models.building import is_about_to_load, zero_weights
from keras_llm.models.changes import replacing
from keras_llm.models.decoder import Decoder
from keras_llm.models.io import tower_files
from keras_llm.quantization import Part

# A file has the lowest version that can hold it, so that an older release opens all that it can.
PLAIN, QUANTIZED, ADAPTED, BROUGHT, REPLACED, LOW_BITS, VISION = range(1, 8)
# The version that each format needs, if that is not BROUGHT.
_VERSIONS = dict.fromkeys(("bf16", "q8", "q4", "mxfp4"), QUANTIZED) | dict.fromkeys(
    "q2_k q3_k iq2_xxs iq2_xs iq2_s iq3_xxs iq3_s iq4_nl iq4_xs nvfp4".split(), LOW_BITS
)


def describe(decoder: Decoder, head: bool) -> dict[str, Any]:
    def kept(by_path: dict[str, Any]) -> dict[str, Any]:
        left_out = () if head else ("lm_head", TOWER)
        return {k: v for k, v in by_path.items() if v and not k.startswith(left_out)}

    config: dict[str, Any] = {
        "format_version": PLAIN,
        "dtype": decoder.policy.name,
        # As text, because Keras would take a nested dict for an object to rebuild.
        "config_json": json.dumps(decoder.config.fields),
        "generation_config_json": json.dumps(decoder.generation_config),
        "stored_dtypes": kept(decoder.provenance.stored_dtypes),
        "quantized": {},  # which older releases look for
    }
    layers = decoder.top_layers().items()
    if altered := kept({path: _describe_layer(layer) for path, layer in layers}):
        config["alterations_json"] = json.dumps(altered)
    replaced = tuple(kept({f"{path}.": True for path in replacing.replaced_paths(decoder)}))
    formats = {k: v for k, v in _describe_formats(decoder).items() if not k.startswith(replaced)}
    if quantized := kept(formats):
        config |= {"format_version": QUANTIZED, "packed": quantized}
    if decoder.lora_layers():
        frozen = list(kept(dict.fromkeys(decoder.frozen_for_lora, True)))
        config |= {"format_version": ADAPTED, "frozen_for_lora": frozen}
    every_part = (part for parts in quantized.values() for part in parts)
    needed = [BROUGHT if part[2:] else _VERSIONS.get(part[0], BROUGHT) for part in every_part]
    needed += [config["format_version"], REPLACED if replaced else PLAIN]
    if head and (tower := tower_files.describe(decoder)):
        config["vision_json"], needed = tower, [VISION]
    return config | {"format_version": max(needed)}


def _describe_layer(layer: keras.Layer) -> alterations.Alterations:
    if is_replacement(layer):
        return {"": {"whole": keras.saving.serialize_keras_object(layer)}}
    return alterations.describe(layer, storage=False)


def decoder_from(config: dict[str, Any], head: bool) -> Decoder:
    if config["format_version"] > VISION:
        raise ValueError("This model was saved by a later keras_llm. Upgrade keras_llm.")
    parsed = read_config(json.loads(config["config_json"]))
    quantization = _read_quantization(
        config.get("packed") or formats_of_keras_quantized(config, weights(parsed.architecture))
    )
    with zero_weights(quantization) if quantization else contextlib.nullcontext():
        decoder = Decoder(parsed if head else parsed.without_head(), config["dtype"])
    decoder.generation_config = json.loads(config["generation_config_json"])
    decoder.provenance.stored_dtypes = dict(config["stored_dtypes"])
    decoder.frozen_for_lora = list(config.get("frozen_for_lora", ()))
    if "vision_json" in config:
        tower_files.restore(decoder, config["vision_json"], is_blank=is_about_to_load())
    for path, described in json.loads(config.get("alterations_json", "{}")).items():
        if whole := described.get("", {}).get("whole"):
            replacing.put_top_layer(
                decoder, path, alterations.load_replacement(decoder.layer(path), whole)
            )
    return decoder


def restore_alterations(model: Any, decoder: Decoder, config: dict[str, Any]) -> None:
    """After the model's own flag, which Keras passes on to every layer."""
    if not config["trainable"]:
        model.trainable = False
    if "alterations_json" in config:
        altered = json.loads(config["alterations_json"])
        for path, layer in decoder.top_layers().items():
            if not is_replacement(layer):
                layer.trainable = True
                alterations.restore(layer, altered.get(path, {}))
        replacing.follow_dials(decoder)
        decoder.changed()


def _describe_formats(decoder: Decoder) -> dict[str, Any]:
    return {
        path: [part.describe() for part in parts] for path, parts in decoder.quantization().items()
    }


def _read_quantization(description: dict[str, Any]) -> Quantization:
    return {path: tuple(Part.described(*p) for p in parts) for path, parts in description.items()}
