"""SmolVLM and Idefics3: SigLIP over square tiles, and over the whole image as one more."""

import math

from keras_llm.architecture.vision import Merger, MergerLayer, Tower
from keras_llm.families.vision import common
from keras_llm.families.vision.family import Fields, TowerNames, VisionFamily
from keras_llm.utils.fields import Config
from keras_llm.vision.processor import ImageProcessor, Layout, Size, Tile, Token

DEFAULTS = {"image_token_id": 128_257, "scale_factor": 2}
TOWER = common.SIGLIP_DEFAULTS | {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}
SETTINGS = common.HALVES | {"resample": common.LANCZOS, "do_image_splitting": True}
NAMES = TowerNames(
    common.SIGLIP_NAMES
    | {r"^projector\.linear_1": "connector.modality_projection.proj", "^(?!conn)": "vision_model."},
    prefixes=("model.", "model.text_model.", ""),
)
_AROUND, _LONGEST = "<fake_token_around_image>", 4096
# What its text_config keeps of the code that it was trained with.
_LEFT_OVER = (
    "perceiver_config pixel_shuffle_factor use_resampler qk_layer_norms neftune_noise_alpha"
).split()


def nested(fields: Fields) -> Fields:
    text = Config(fields).section("text_config")
    text = {"model_type": "llama"} | {k: v for k, v in text.items() if k not in _LEFT_OVER}
    return fields | {"text_config": text}


def tower(config: Config, text: Config) -> Tower:
    vision = common.vision_config(config, TOWER)
    patches, blocks, norm = common.siglip(vision)
    size = common.merge_size(config, "scale_factor", config.count("scale_factor"), patches.side)
    projector = Merger(size, (MergerLayer(text.count("hidden_size")),), norm)
    return Tower(vision.count("hidden_size"), patches, blocks, projector)


def _with_longest(size: Size, longest: int, unit: int) -> Size:
    """In the same proportions. The shorter side is rounded down, and then up to the unit."""
    height, width = size
    shorter = int(longest / (width / height) if width >= height else longest * (width / height))
    shorter = max(shorter + -shorter % unit, 1 if unit <= 2 else unit)
    return (shorter, longest) if width >= height else (longest, shorter)


def processor(config: Config, text: Config, settings: Config, tower: Tower) -> ImageProcessor:
    side, image = tower.patches.side * tower.patches.size, common.token_id(config, "image")
    common.same(settings, "max_image_size", {"longest_edge": side})
    longest = common.sizes(settings).optional_count("longest_edge") or 4 * side
    tokens, splits = [image] * (side // tower.token_size) ** 2, settings.flag("do_image_splitting")

    def lay_out(height: int, width: int) -> Layout:
        resizes = [_with_longest((height, width), longest, 2)]
        if max(resizes[0]) > _LONGEST:
            resizes[0] = _with_longest(resizes[0], _LONGEST, 1)
        tiles, words = list[Tile](), list[Token]()
        if splits and max(resizes[0]) > side:
            whole_tiles = math.ceil(max(resizes[0]) / side) * side
            resizes.append(_with_longest(resizes[0], whole_tiles, side))
            for row in range(resizes[1][0] // side):
                for column in range(resizes[1][1] // side):
                    tiles.append(Tile((*resizes,), (side, side), (row * side, column * side)))
                    words += [_AROUND, f"<row_{row + 1}_col_{column + 1}>", *tokens]
                words += ["\n"]
            words += ["\n"]
        tiles.append(Tile.whole(*resizes, (side, side)))
        return Layout(tiles, [*words, _AROUND, "<global-img>", *tokens, _AROUND])

    return ImageProcessor(lay_out, image, image, **common.pixels(settings))


FAMILIES = [
    VisionFamily(
        model_type,
        f"{stem}ForConditionalGeneration",
        DEFAULTS,
        tower,
        processor,
        SETTINGS,
        NAMES,
        nested,
        text_module="model.text_model.",
    )
    for model_type, stem in {"idefics3": "Idefics3", "smolvlm": "SmolVLM"}.items()
]
