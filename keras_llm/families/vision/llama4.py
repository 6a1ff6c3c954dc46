"""Llama 4: square tiles on the canvas that fits the image best, and the whole as one more."""

import math
from typing import Any

import ml_dtypes
import numpy as np

from keras_llm.architecture import FeedForward, Norm
from keras_llm.architecture.vision import Merger, MergerLayer, Patches, Tower
from keras_llm.families.vision import common
from keras_llm.families.vision.family import TowerNames, VisionFamily
from keras_llm.utils.fields import Config
from keras_llm.vision.processor import ImageProcessor, Layout, Size, Tile, Token

DEFAULTS = {"image_token_id": 200_092}
TOWER = {
    "hidden_size": 768,
    "num_hidden_layers": 34,
    "num_attention_heads": 16,
    "intermediate_size": 5632,
    "image_size": 448,
    "patch_size": 14,
    "pixel_shuffle_ratio": 0.5,
    "projector_input_dim": 4096,
    "projector_output_dim": 4096,
}
SETTINGS = common.HALVES | {"resample": common.BILINEAR, "max_patches": 16}
NAMES = TowerNames(
    {
        "^layers": "model.layers",
        "pre_feedforward_layernorm": "post_attention_layernorm",
        "up_proj": "fc1",
        "down_proj": "fc2",
        r"^embeddings\.projection": "patch_embedding.linear",
        r"^embeddings\.position_table": "positional_embedding_vlm",
        r"^embeddings\.class": "class",
        r"^embeddings\.norm": "layernorm_pre",
        r"^projector\.norm": "layernorm_post",
        r"^projector\.linear_3": "multi_modal_projector.linear_1",
        r"^projector\.linear_": "vision_adapter.mlp.fc",
        "^(?!multi)": "vision_model.",
    },
    prefixes=("", "language_model.model.", "language_model."),
    module_prefix="",
)
_MARKER = "<|image|>"


def tower(config: Config, text: Config) -> Tower:
    vision, norm = common.vision_config(config, TOWER), Norm(1e-5, kind="layer")
    size, head_dim = vision.count("patch_size"), common.attention(vision).head_dim
    side = vision.count("image_size", least=size) // size
    rope = common.axial_rope(vision, 10_000.0, head_dim, interleaved=True)
    attention = common.attention(vision, rope=rope, qkv_bias=True, output_bias=True)
    mlp = FeedForward(vision.count("intermediate_size"), "gelu", bias=True)
    widths = (vision.count(f"projector_{end}_dim") for end in ("input", "output"))
    layers = [MergerLayer(width, activation="gelu") for width in widths]
    merged = round(1 / vision.number("pixel_shuffle_ratio", most=1))
    merged = common.merge_size(vision, "pixel_shuffle_ratio", merged, side)
    return Tower(
        vision.count("hidden_size"),
        Patches(size, "channels_first", positions="grid", side=side, class_token=True, norm=norm),
        common.blocks(vision, attention, mlp, norm),
        Merger(merged, (*layers, MergerLayer(text.count("hidden_size"))), norm),
        columns_first=True,
    )


def _canvas(size: Size, side: int, most: int, fills: bool) -> Size:
    """The smallest that holds the image, or if it `fills` the largest. Else the nearest."""
    grids = [(r, c) for r in range(1, most + 1) for c in range(1, most // r + 1)]
    canvases = np.array(sorted(grids, key=math.prod)) * side
    scales = (canvases.astype("float32") / np.array(size, "float32")).min(axis=1)
    enough = scales[scales >= 1]
    chosen = enough.min() if len(enough) and not fills else scales.max()
    return tuple(canvases[scales == chosen][0].tolist())


def _fitted(size: Size, canvas: Size, least: int | None) -> Size:
    """In its proportions, and grown only to the `least` side, if there is one."""
    # transformers' canvas is in float32, and its rounding can cost a pixel.
    room: list[Any] = [*np.array(canvas, "float32")]
    if least:
        room = [min(max(own, least), most) for own, most in zip(size, room, strict=True)]
    down, across = room[0] / size[0], room[1] / size[1]
    if across < down:
        return max(int(min(size[0] * across, room[0])), 1), int(room[1])
    return int(room[0]), max(int(min(size[1] * down, room[1])), 1)


def processor(config: Config, text: Config, settings: Config, tower: Tower) -> ImageProcessor:
    side, image = tower.patches.side * tower.patches.size, common.token_id(config, "image")
    common.same(settings, "size", {"height": side, "width": side})
    settings.choice("resample", [common.BILINEAR, common.BICUBIC])
    most, fills = settings.count("max_patches", most=256), settings.flag("resize_to_max_canvas")
    tokens: list[Token] = [image] * (side // tower.token_size) ** 2

    def lay_out(height: int, width: int) -> Layout:
        canvas = _canvas((height, width), side, most, fills)
        fitted = _fitted((height, width), canvas, None if fills else side)
        tiles, words = list[Tile](), list[Token](["<|image_start|>"])
        for top in range(0, canvas[0], side):
            for left in range(0, canvas[1], side):
                tiles.append(Tile((fitted,), (side, side), (top, left)))
                words += [*tokens, "<|tile_x_separator|>"]
            words[-1] = "<|tile_y_separator|>"
        ending: list[Token] = [_MARKER, *tokens, "<|image_end|>"]
        if len(tiles) == 1:
            return Layout(tiles, [words[0], *ending])
        return Layout([*tiles, Tile.whole((side, side))], [*words, *ending])

    pixels = common.pixels(settings, ml_dtypes.bfloat16)  # as it was trained
    return ImageProcessor(lay_out, _MARKER, image, like_torchvision=True, **pixels)


FAMILIES = [
    VisionFamily(
        "llama4",
        "Llama4ForConditionalGeneration",
        DEFAULTS,
        tower,
        processor,
        SETTINGS,
        NAMES,
        text_module="language_model.model.",
    )
]
