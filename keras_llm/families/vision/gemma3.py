"""Gemma 3: SigLIP over the image as one square, pooled to tokens that attend to each other."""

import math
from dataclasses import replace

from keras_llm.architecture.vision import Merger, MergerLayer, Tower
from keras_llm.families.vision import common
from keras_llm.families.vision.family import TowerNames, VisionFamily
from keras_llm.utils.fields import Config
from keras_llm.vision.processor import ImageProcessor, Layout, Tile, Token

DEFAULTS = {
    "mm_tokens_per_image": 256,
    "boi_token_id": 255_999,
    "eoi_token_id": 256_000,
    "image_token_id": 262_144,
}
SETTINGS = common.HALVES | {"resample": common.BILINEAR}
NAMES = TowerNames(
    common.SIGLIP_NAMES
    | {
        r"^projector\.merged_norm": "multi_modal_projector.mm_soft_emb_norm",
        r"^projector\.linear_1\.weight": "multi_modal_projector.mm_input_projection_weight",
        "^(?!multi)": "vision_tower.vision_model.",
    },
    prefixes=("", "language_model.model.", "language_model."),
    modules={"vision_tower.vision_model.": "vision_tower."},
    by_input="mm_input_projection_weight",
)


def tower(config: Config, text: Config) -> Tower:
    vision = common.vision_config(config, common.SIGLIP_DEFAULTS)
    patches, blocks, norm = common.siglip(vision)
    pooled = patches.side // math.isqrt(config.count("mm_tokens_per_image"))
    projector = Merger(
        common.merge_size(config, "mm_tokens_per_image", pooled, patches.side),
        (MergerLayer(text.count("hidden_size")),),
        norm,
        "average",
        merged_norm=replace(norm, kind="rms", scale="one_plus_weight"),
    )
    return Tower(vision.count("hidden_size"), patches, blocks, projector)


def processor(config: Config, text: Config, settings: Config, tower: Tower) -> ImageProcessor:
    side = tower.patches.side * tower.patches.size
    common.same(settings, "size", {"height": side, "width": side})
    settings.choice("do_pan_and_scan", [False, None])
    begin, image, end = (common.token_id(config, name) for name in ("boi", "image", "eoi"))
    words: list[Token] = ["\n\n", begin, *[image] * (side // tower.token_size) ** 2, end, "\n\n"]
    layout = Layout([Tile.whole((side, side))], words)
    stand_in = None if image < text.count("vocab_size") else 0
    own = common.pixels(settings)
    return ImageProcessor(
        lambda *_: layout, begin, image, stand_in=stand_in, two_way=("lookahead",), **own
    )


FAMILIES = [
    VisionFamily(
        "gemma3", "Gemma3ForConditionalGeneration", DEFAULTS, tower, processor, SETTINGS, NAMES
    )
]
