"""The fields that most towers and image processors spell alike."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_llm.architecture import Attention, Block, Body, FeedForward, Norm, Rope
from keras_llm.architecture.block import sequential_stages
from keras_llm.architecture.vision import Patches
from keras_llm.families import common
from keras_llm.utils.fields import MAX_LAYERS, Config

LANCZOS, BILINEAR, BICUBIC = 1, 2, 3  # as preprocessor_config.json numbers them
HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
CLIP = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
SIGLIP_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "image_size": 224,
    "patch_size": 16,
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
}
SIGLIP_NAMES = {
    "^layers": "encoder.layers",
    "input_layernorm": "layer_norm1",
    "pre_feedforward_layernorm": "layer_norm2",
    "o_proj": "out_proj",
    "up_proj": "fc1",
    "down_proj": "fc2",
    r"^embeddings\.projection": "embeddings.patch_embedding",
    "position_table": "position_embedding.weight",
    r"^projector\.norm": "post_layernorm",
}


def vision_config(config: Config, defaults: Mapping[str, Any]) -> Config:
    vision = Config(config.section("vision_config"), defaults, "vision_config.")
    for name in ("num_channels", "in_channels"):
        vision.choice(name, [3, None])
    return vision


def attention(vision: Config, heads: str = "num_attention_heads", **dials: Any) -> Attention:
    count, width = vision.count(heads), vision.count("hidden_size")
    if "head_dim" not in dials and width % count:
        vision.refuse("hidden_size", f"a multiple of {heads} ({count})")
    read: dict[str, Any] = {"num_kv_heads": count, "head_dim": width // count, "rope": None}
    return Attention(count, **read | dials)


def axial_rope(vision: Config, theta: float, head_dim: int, **dials: Any) -> Rope:
    """Half of a head turns with a patch's row, and half with its column."""
    usual = {"rope_theta": vision.get("rope_theta") or theta}
    own = Config(vision.section("rope_parameters"), usual, f"{vision.prefix}rope_parameters.")
    own.choice("rope_type", [None, "default", "axial"])
    if head_dim % 4:
        raise ValueError(f"The tower's heads have {head_dim} channels, which 4 does not divide.")
    read: dict[str, Any] = {"kind": "axial", "sections": (head_dim // 4,) * 2}
    return Rope(own.number("rope_theta"), **read | dials)


def blocks(
    vision: Config,
    attention: Attention,
    mlp: Body,
    norm: Norm,
    after: Norm | None = None,
    depth: str = "num_hidden_layers",
) -> tuple[Block, ...]:
    return (Block(sequential_stages(attention, mlp, norm, after)),) * vision.count(
        depth, most=MAX_LAYERS
    )


def siglip(vision: Config) -> tuple[Patches, tuple[Block, ...], Norm]:
    """The tower of Gemma 3 and SmolVLM, with its last norm."""
    size, norm = vision.count("patch_size"), Norm(vision.number("layer_norm_eps"), kind="layer")
    side = vision.count("image_size", least=size) // size
    mlp = FeedForward(vision.count("intermediate_size"), common.activation(vision), bias=True)
    each = blocks(vision, attention(vision, qkv_bias=True, output_bias=True), mlp, norm)
    return Patches(size, bias=True, positions="grid", side=side), each, norm


def merge_size(config: Config, name: str, size: int, side: int) -> int:
    if not size or side % size:
        config.refuse(name, f"such that tokens are squares, of a tile's {side} by {side} patches")
    return size


def same(settings: Config, name: str, wanted: Any) -> None:
    """Refuse a setting of the image processor that differs from what the tower needs."""
    if settings.get(name) is not None and name in settings:
        settings.choice(name, [wanted])


def sizes(settings: Config, name: str = "size") -> Config:
    return Config(settings.section(name), settings.defaults.get(name, {}), f"{name}.")


def pixels(settings: Config, dtype: Any = "float32") -> dict[str, Any]:
    """The `levels` and `resample` of an `ImageProcessor`. Each step is rounded to `dtype`."""
    settings.choice("do_resize", [True, None])
    settings.choice("do_center_crop", [False, None])

    def by_colour(name: str) -> np.ndarray:
        is_list = isinstance(settings.get(name), list | tuple)
        each = settings.entries(name) if is_list else [(name, settings)]
        values = [own.signed_number(key) for key, own in each]
        if len(values) not in (1, 3) or (name == "image_std" and 0 in values):
            settings.refuse(name, "a number for each of the three colours")
        return np.array(values).astype(dtype)

    levels = np.arange(256.0)[:, None].repeat(3, axis=1)
    if settings.get("do_rescale") is not False:
        levels *= settings.optional_number("rescale_factor") or 1 / 255
    levels = levels.astype(dtype)
    if settings.get("do_normalize") is not False:
        levels = (levels - by_colour("image_mean")) / by_colour("image_std")
    return {"levels": levels.astype("float32"), "resample": settings.choice("resample", range(6))}


def token_id(config: Config, name: str) -> int:
    """Older configs end the name with `_index`."""
    return config.count(config.spelling(f"{name}_token_index", f"{name}_token_id"), least=0)
