"""Qwen2.5-VL to Qwen4: the image at its own size, and positions in three axes (M-RoPE).

Qwen2.5-VL's tower attends within windows. The later ones add learned positions, and Qwen3-VL's
features also enter the text model after its first blocks (deepstack).
"""

import functools
import math
from dataclasses import replace
from typing import Any

from keras_llm.architecture import Attention, FeedForward, GatedFeedForward, Norm
from keras_llm.architecture.vision import Merger, MergerLayer, Patches, Tower
from keras_llm.families.common import activation
from keras_llm.families.vision import common, qwen_text
from keras_llm.families.vision.family import TowerNames, VisionFamily
from keras_llm.utils.fields import Config
from keras_llm.vision.processor import ImageProcessor, Layout, Tile

TOWER = {
    "depth": 27,
    "hidden_size": 1152,
    "hidden_act": "gelu_pytorch_tanh",
    "intermediate_size": 4304,
    "num_heads": 16,
    "patch_size": 16,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
    "num_position_embeddings": 2304,
    "deepstack_visual_indexes": [8, 16, 24],
}
WINDOWED_TOWER = TOWER | {
    "depth": 32,
    "hidden_size": 3584,
    "hidden_act": "silu",
    "intermediate_size": 3420,
    "patch_size": 14,
    "window_size": 112,
    "fullatt_block_indexes": [7, 15, 23, 31],
}
_SHARED_NAMES = {
    "^layers": "blocks",
    "input_layernorm": "norm1",
    "pre_feedforward_layernorm": "norm2",
    r"self_attn\.[qkv]_proj": "attn.qkv",
    r"self_attn\.o_proj": "attn.proj",
    r"^embeddings\.projection": "patch_embed.proj",
    r"^embeddings\.position_table": "pos_embed.weight",
    "^projector": "merger",
    "^deepstack": "deepstack_merger_list",
    "^": "visual.",
}
NAMES = TowerNames(
    {"linear_": "linear_fc", "up_proj": "linear_fc1", "down_proj": "linear_fc2", "merged_": ""}
    | _SHARED_NAMES
)
WINDOWED_NAMES = TowerNames(
    {r"(?<=^projector\.)norm": "ln_q", "linear_1": "mlp.0", "linear_2": "mlp.2"} | _SHARED_NAMES,
    prefixes=("", "model.", ""),
)


def _parts(vision: Config, text: Config, norm: Norm) -> tuple[Patches, Attention, Merger]:
    head_dim = common.attention(vision, "num_heads").head_dim
    rope = common.axial_rope(vision, 10_000.0, head_dim)
    attention = common.attention(vision, "num_heads", rope=rope, qkv_bias=True, output_bias=True)
    size = vision.count("spatial_merge_size")
    inner = MergerLayer(vision.count("hidden_size") * size**2, True, "gelu")
    projector = Merger(size, (inner, MergerLayer(text.count("hidden_size"), True)), norm)
    patches = Patches(vision.count("patch_size"), frames=vision.count("temporal_patch_size"))
    return patches, attention, projector


def tower(config: Config, text: Config, has_deepstack: bool = False) -> Tower:
    vision, norm = common.vision_config(config, TOWER), Norm(1e-6, kind="layer")
    patches, attention, projector = _parts(vision, text, norm)
    side = math.isqrt(vision.count("num_position_embeddings"))
    mlp = FeedForward(vision.count("intermediate_size"), activation(vision), bias=True)
    listed = vision.entries("deepstack_visual_indexes") if has_deepstack else []
    return Tower(
        vision.count("hidden_size"),
        replace(patches, bias=True, positions="interpolated", side=side),
        common.blocks(vision, attention, mlp, norm, depth="depth"),
        projector,
        deepstack=tuple(each.count(key, least=0) for key, each in listed),
        deepstack_projector=replace(projector, norm=None, merged_norm=norm) if listed else None,
    )


def windowed_tower(config: Config, text: Config) -> Tower:
    vision, norm = common.vision_config(config, WINDOWED_TOWER), Norm(1e-6)
    patches, attention, projector = _parts(vision, text, norm)
    mlp = GatedFeedForward(vision.count("intermediate_size"), activation(vision), bias=True)
    blocks = common.blocks(vision, attention, mlp, norm, depth="depth")
    unit = patches.size * projector.size
    return Tower(
        vision.count("hidden_size"),
        patches,
        blocks,
        projector,
        window=vision.count("window_size", least=unit) // unit,
        windowed=tuple(sorted({*range(len(blocks))} - vision.indices("fullatt_block_indexes"))),
    )


def processor(config: Config, text: Config, settings: Config, tower: Tower) -> ImageProcessor:
    image, unit, size = common.token_id(config, "image"), tower.token_size, common.sizes(settings)
    common.same(settings, "patch_size", tower.patches.size)
    common.same(settings, "merge_size", tower.projector.size)
    # Despite their names, both edges count pixels.
    least = settings.optional_count("min_pixels", most=2**30) or size.count("shortest_edge")
    most = settings.optional_count("max_pixels", most=2**30)
    most = most or size.count("longest_edge", most=2**30)

    def lay_out(height: int, width: int) -> Layout:
        grid, area = [round(side / unit) for side in (height, width)], height * width
        if math.prod(grid) * unit**2 > most:
            grid = [math.floor(side / math.sqrt(area / most) / unit) for side in (height, width)]
        elif math.prod(grid) * unit**2 < least:
            grid = [math.ceil(side * math.sqrt(least / area) / unit) for side in (height, width)]
        if max(height, width) > 200 * min(height, width):  # which transformers refuses
            grid = [min(count, most // unit**2) for count in grid]
        rows, columns = (max(count, 1) for count in grid)
        return Layout([Tile.whole((rows * unit, columns * unit))], [image] * (rows * columns))

    return ImageProcessor(lay_out, image, image, **common.pixels(settings))


def _family(model_type: str, stem: str, **own: Any) -> VisionFamily:
    size = {"shortest_edge": 2**16, "longest_edge": 2**24}
    usual: dict[str, Any] = {
        "defaults": {"image_token_id": 151_655 if "vl" in model_type else 248_056},
        "tower": functools.partial(tower, has_deepstack="vl" in model_type),
        "settings": common.HALVES | {"resample": common.BICUBIC, "size": size},
        "tensors": NAMES,
    }
    if model_type in qwen_text.TEXT:
        nested = functools.partial(qwen_text.nested, model_type)
        usual |= {"nested": nested, "text_type": f"{model_type}_text"}
    name = f"{stem}ForConditionalGeneration"
    return VisionFamily(model_type, name, processor=processor, **usual | own)


_SIZE = {"shortest_edge": 56**2, "longest_edge": 3584**2}
FAMILIES = [
    _family(
        "qwen2_5_vl",
        "Qwen2_5_VL",
        tower=windowed_tower,
        settings=common.CLIP | {"resample": common.BICUBIC, "size": _SIZE},
        tensors=WINDOWED_NAMES,
    ),
    _family("qwen3_vl", "Qwen3VL"),
    _family("qwen3_vl_moe", "Qwen3VLMoe", stacks_experts=True),
    _family("qwen3_5", "Qwen3_5"),
    _family("qwen3_5_moe", "Qwen3_5Moe"),
    _family("qwen4", "Qwen4"),
    _family("qwen4_moe", "Qwen4Moe"),
]
