"""Mistral 3: Pixtral's tower over the image in its own proportions, written row by row."""

import math

from keras_llm.architecture import GatedFeedForward, Norm
from keras_llm.architecture.vision import Merger, MergerLayer, Patches, Tower
from keras_llm.families.common import activation
from keras_llm.families.vision import common
from keras_llm.families.vision.family import TowerNames, VisionFamily
from keras_llm.utils.fields import Config
from keras_llm.vision.processor import ImageProcessor, Layout, Tile, Token

DEFAULTS = {
    "image_token_id": 10,
    "projector_hidden_act": "gelu",
    "vision_feature_layer": -1,
    "spatial_merge_size": 2,
}
TOWER = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "image_size": 1024,
    "patch_size": 16,
    "hidden_act": "gelu",
}
SETTINGS = common.CLIP | {"resample": common.BICUBIC}
NAMES = TowerNames(
    {
        "^layers": "transformer.layers",
        "input_layernorm": "attention_norm",
        "pre_feedforward_layernorm": "ffn_norm",
        "self_attn": "attention",
        r"\.mlp\.": ".feed_forward.",
        r"^embeddings\.projection": "patch_conv",
        r"^embeddings\.norm": "ln_pre",
        "linear_1": "patch_merger.merging_layer",
        "linear_2": "linear_1",
        "linear_3": "linear_2",
        "^projector": "multi_modal_projector",
        "^(?!multi)": "vision_tower.",
    },
    prefixes=("", "language_model.model.", "language_model."),
)


def tower(config: Config, text: Config) -> Tower:
    vision, norm = common.vision_config(config, TOWER), Norm(1e-5)
    vision.choice("model_type", ["pixtral", None])
    config.choice("vision_feature_layer", [-1])
    width, head_dim = vision.count("hidden_size"), common.attention(vision).head_dim
    rope = common.axial_rope(vision, 10_000.0, head_dim, kind="staggered")
    mlp = GatedFeedForward(vision.count("intermediate_size"), activation(vision))
    outputs, bias = text.count("hidden_size"), config.flag("multimodal_projector_bias")
    layers = (
        MergerLayer(width),
        MergerLayer(outputs, bias, activation(config, "projector_hidden_act")),
        MergerLayer(outputs, bias),
    )
    size, last_norm = config.count("spatial_merge_size"), Norm(text.number("rms_norm_eps"))
    return Tower(
        width,
        Patches(vision.count("patch_size"), norm=norm),
        common.blocks(vision, common.attention(vision, rope=rope), mlp, norm),
        Merger(size, layers, last_norm, "interleave"),
    )


def processor(config: Config, text: Config, settings: Config, tower: Tower) -> ImageProcessor:
    image, unit = common.token_id(config, "image"), tower.token_size
    longest = common.sizes(settings).optional_count("longest_edge")
    longest = longest or common.vision_config(config, TOWER).count("image_size")

    def lay_out(height: int, width: int) -> Layout:
        ratio = max(height / longest, width / longest, 1)
        rows, columns = (math.ceil(max(side / ratio // 1, 1) / unit) for side in (height, width))
        line: list[Token] = [*[image] * columns, "[IMG_BREAK]"]
        words = [*(line * rows)[:-1], "[IMG_END]"]
        return Layout([Tile.whole((rows * unit, columns * unit))], words)

    return ImageProcessor(lay_out, image, image, **common.pixels(settings))


FAMILIES = [
    VisionFamily(
        "mistral3", "Mistral3ForConditionalGeneration", DEFAULTS, tower, processor, SETTINGS, NAMES
    )
]
