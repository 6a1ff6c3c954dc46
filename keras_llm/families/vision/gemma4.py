"""Gemma 4: the image in its own proportions, within a budget of tokens. Unified has no blocks."""

import math
from dataclasses import replace

import numpy as np

from keras_llm.architecture import Attention, GatedFeedForward, Norm
from keras_llm.architecture.vision import Merger, MergerLayer, Patches, Tower
from keras_llm.families.common import activation
from keras_llm.families.vision import common
from keras_llm.families.vision.family import TowerNames, VisionFamily
from keras_llm.utils.fields import Config
from keras_llm.vision.processor import ImageProcessor, Layout, Tile

DEFAULTS = {"boi_token_id": 255_999, "eoi_token_id": 258_882, "image_token_id": 258_880}
TOWER = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 16,
    "num_attention_heads": 12,
    "num_key_value_heads": 12,
    "head_dim": 64,
    "hidden_activation": "gelu_pytorch_tanh",
    "rms_norm_eps": 1e-6,
    "pooling_kernel_size": 3,
    "patch_size": 16,
    "position_embedding_size": 10_240,
}
UNIFIED = TOWER | {"mm_embed_dim": 3840, "mm_posemb_size": 1120}
SETTINGS = {
    "resample": common.BICUBIC,
    "do_normalize": False,
    "max_soft_tokens": 280,
    "image_mean": [0.0] * 3,
    "image_std": [1.0] * 3,
}


def _rope_orders(tower: Tower) -> dict[str, np.ndarray]:
    """Its RoPE pairs channels within each half of a head. Swapping two quarters gives the usual."""
    d, orders = tower.blocks[0].bodies[0], dict[str, np.ndarray]()
    assert isinstance(d, Attention)
    for name, heads in (("q", d.num_heads), ("k", d.num_kv_heads)):
        order = np.arange(heads * d.head_dim).reshape(heads, 2, 2, -1).swapaxes(1, 2)
        orders |= {f"{name}_proj.linear": order.ravel(), f"{name}_norm": order[0].ravel()}
    return orders


NAMES = TowerNames(
    {
        "^layers": "encoder.layers",
        r"\w+_proj\.(?=\w+_proj)": "",  # the parts of a clipped projection
        r"_proj\.weight": "_proj.linear.weight",
        r"^embeddings\.projection": "patch_embedder.input_proj",
        r"^embeddings\.position_table": "patch_embedder.position_embedding_table",
        r"^projector\.std": "std",
        r"^projector\.linear_1": "embed_vision.embedding_projection",
        "^(?!embed_vision)": "vision_tower.",
    },
    orders=_rope_orders,
)
UNIFIED_NAMES = TowerNames(
    {
        "pixel_norm": "patch_ln1",
        "projection": "patch_dense",
        "projected_norm": "patch_ln2",
        "position_table": "pos_embedding",
        r"\.norm": ".pos_norm",
        "^embeddings": "vision_embedder",
        r"^projector\.linear_1": "embed_vision.embedding_projection",
    },
    modules={
        "vision_embedder.": "embed_vision.",
        "embed_vision.": "embed_vision.multimodal_embedder.",
    },
)


def tower(config: Config, text: Config) -> Tower:
    vision = common.vision_config(config, TOWER)
    width, head_dim = vision.count("hidden_size"), vision.count("head_dim")
    norm = Norm(vision.number("rms_norm_eps"))
    plain = replace(norm, scale="none")
    attention = common.attention(
        vision,
        num_kv_heads=vision.count("num_key_value_heads"),
        head_dim=head_dim,
        rope=common.axial_rope(vision, 100.0, head_dim),
        scale=1.0,
        qk_norm=norm,
        value_norm=plain,
    )
    gate = activation(vision, "hidden_activation")
    mlp = GatedFeedForward(vision.count("intermediate_size"), gate)
    size, side = vision.count("patch_size"), vision.count("position_embedding_size")
    projector = Merger(
        vision.count("pooling_kernel_size"),
        (MergerLayer(text.count("hidden_size")),),
        merge="average",
        scale=width**0.5,
        standardize=vision.flag("standardize"),
        merged_norm=plain,
    )
    return Tower(
        width,
        Patches(size, "channels_last", centred=True, positions="axes_first", side=side),
        common.blocks(vision, attention, mlp, norm, after=norm),
        projector,
        columns_first=True,
        clipped=vision.flag("use_clipped_linears"),
    )


def unified_tower(config: Config, text: Config) -> Tower:
    vision, norm = common.vision_config(config, UNIFIED), Norm(1e-5, kind="layer")
    patches = Patches(
        vision.count("patch_size") * vision.count("pooling_kernel_size"),
        "channels_last",
        bias=True,
        pixel_norm=norm,
        projected_norm=norm,
        positions="axes_last",
        side=vision.count("mm_posemb_size"),
        norm=norm,
    )
    plain = Norm(vision.number("rms_norm_eps"), "none")
    projector = Merger(1, (MergerLayer(text.count("hidden_size")),), plain)
    return Tower(vision.count("mm_embed_dim"), patches, (), projector)


def processor(config: Config, text: Config, settings: Config, tower: Tower) -> ImageProcessor:
    vision, unit = common.vision_config(config, TOWER), tower.token_size
    for name in ("patch_size", "pooling_kernel_size"):
        common.same(settings, name, vision.get(name))
    begin, image, end = (common.token_id(config, name) for name in ("boi", "image", "eoi"))
    most = settings.count("max_soft_tokens", most=1120)

    def lay_out(height: int, width: int) -> Layout:
        factor = math.sqrt(most * unit**2 / (height * width))
        rows, columns = (math.floor(factor * side / unit) for side in (height, width))
        if not (rows and columns):  # one line of tokens
            length = min(max(height, width) // min(height, width), most)
            rows, columns = (length, 1) if height > width else (1, length)
        if max(rows, columns) * tower.projector.size > tower.patches.side:
            raise ValueError(f"The tower has positions for {tower.patches.side} patches a side.")
        tile = Tile.whole((rows * unit, columns * unit))
        return Layout([tile], [begin, *[image] * (rows * columns), end])

    is_unified = not tower.blocks
    if is_unified:
        settings.choice("resample", [common.BILINEAR, common.BICUBIC])
    # Unified is as in transformers' forward. With a static cache, that treats it as the other.
    two_way = ("lookahead", "lookbehind") if is_unified else ("window_lookahead",)
    asked = text.fields.get("use_bidirectional_attention", "vision" if is_unified else None)
    return ImageProcessor(
        lay_out,
        image,
        image,
        like_torchvision=is_unified,
        stand_in=text.get("pad_token_id") or 0,
        two_way=two_way if asked == "vision" else (),
        **common.pixels(settings),
    )


FAMILIES = [
    VisionFamily(
        kind,
        f"{stem}ForConditionalGeneration",
        DEFAULTS,
        own,
        processor,
        SETTINGS,
        names,
        text_type=f"{kind}_text",
    )
    for kind, stem, own, names in [
        ("gemma4", "Gemma4", tower, NAMES),
        ("gemma4_unified", "Gemma4Unified", unified_tower, UNIFIED_NAMES),
    ]
]
