"""An mmproj file's settings, as the config and the image processor of a multimodal checkpoint."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from keras_llm.checkpoints.gguf.mmproj.table import OWN_NAMES
from keras_llm.families import ModelConfig
from keras_llm.families.vision.config import IMAGE_PROCESSOR, VisionConfig
from keras_llm.families.vision.family import Fields
from keras_llm.utils.fields import MAX_LAYERS, Config

Shapes = Mapping[str, tuple[int, ...]]
TokenId = Callable[[str], int | None]
_QWEN = {
    "qwen2": "qwen2_5_vl",
    "qwen3": "qwen3_vl",
    "qwen3_moe": "qwen3_vl_moe",
    "qwen3_5_text": "qwen3_5",
    "qwen3_5_moe_text": "qwen3_5_moe",
}
_GEMMA3 = {"boi": "<start_of_image>", "eoi": "<end_of_image>", "image": "<image_soft_token>"}
_GEMMA4 = {"boi": "<|image>", "eoi": "<image|>", "image": "<|image|>"}
# No file says which tokens stand for an image. The first set that the tokenizer has is taken.
_TOKENS = {
    "idefics3": [{"image": "<image>"}],
    "gemma3": [_GEMMA3, _GEMMA3 | {"image": "<pad>"}],
    "gemma4v": [_GEMMA4, _GEMMA3],
    "gemma4uv": [_GEMMA4, _GEMMA3],
    "pixtral": [{"image": "[IMG]"}],
    "llama4": [{"image": "<|patch|>"}],
    "qwen2.5vl_merger": [{"image": "<|image_pad|>"}],
    "qwen3vl_merger": [{"image": "<|image_pad|>"}],
}


def kind_of(settings: Mapping[str, Any]) -> str:
    given = Config(settings)
    return given.choice(
        given.spelling("clip.vision.projector_type", "clip.projector_type"), OWN_NAMES
    )


def vision_of(
    settings: Mapping[str, Any], shapes: Shapes, text: ModelConfig, token_id: TokenId
) -> VisionConfig:
    """What the file does not say is as it was published, which llama.cpp assumes too."""
    kind, width = kind_of(settings), text.architecture.hidden_size
    listed = {k: v.tolist() if hasattr(v, "tolist") else v for k, v in settings.items()}
    own = Config({k.removeprefix("clip.vision."): v for k, v in listed.items()}, {}, "clip.vision.")
    if own.count("projection_dim") != width:
        raise ValueError(f"it is for a model of width {own.get('projection_dim')}, not {width}.")
    outer, tower, processor = _particular(kind, own, _Shapes(shapes), text)
    ids = ({f"{k}_token_id": token_id(v) for k, v in each.items()} for each in _TOKENS[kind])
    if not (tokens := next((each for each in ids if None not in each.values()), None)):
        raise ValueError(f"the tokenizer lacks {' or '.join(_TOKENS[kind][0].values())}.")
    if not kind.startswith("gemma4"):
        colours = ("image_mean", "image_std")
        processor |= {k: [round(x, 8) for x in own.numbers(k, zero=True)] for k in colours}
    fields = outer | tokens | {"vision_config": tower}
    config = VisionConfig(fields, Config(text.fields, text.family.defaults))
    return VisionConfig(
        fields, config.text, {IMAGE_PROCESSOR: {**config.family.settings, **processor}}
    )


class _Shapes(dict[str, tuple[int, ...]]):
    def size(self, name: str, axis: int) -> int:
        if len(shape := self.get(name, ())) < abs(axis):
            raise ValueError(f"it is missing the tensor {name}.")
        return shape[axis]


def _particular(
    kind: str, own: Config, shapes: _Shapes, text: ModelConfig
) -> tuple[Fields, Fields, Fields]:
    """The fields at the top of config.json, those of vision_config, and the image processor's."""
    width, size = own.count("embedding_length"), own.count("patch_size")
    side, merge = own.count("image_size"), own.optional_count("projector.scale_factor")
    epsilon = own.number("attention.layer_norm_epsilon")
    tower: Fields
    if kind == "gemma4uv":
        tower = {"patch_size": size, "pooling_kernel_size": merge or 3, "rms_norm_eps": epsilon}
        tower |= {"mm_embed_dim": width, "output_proj_dims": width}
        tower["mm_posemb_size"] = shapes.size("v.position_embd.weight", -2)
        return {"model_type": "gemma4_unified"}, tower, {}
    depth, heads = own.count("block_count", most=MAX_LAYERS), own.count("attention.head_count")
    # Some files have the two matrices of the MLP swapped, and some say 0 for its width.
    inner = math.prod(shapes.size("v.blk.0.ffn_up.weight", axis) for axis in (-1, -2)) // width
    tower = {"hidden_size": width, "intermediate_size": inner, "patch_size": size}
    if kind.startswith("qwen"):
        return _of_qwen(own, text, tower | {"depth": depth, "num_heads": heads})
    tower |= {"num_hidden_layers": depth, "num_attention_heads": heads}
    square = {"size": {"height": side, "width": side}}
    match kind:
        case "idefics3":
            longest = own.optional_count("preproc_image_size") or side
            processor = {
                "size": {"longest_edge": longest},
                "max_image_size": {"longest_edge": side},
            }
            tower |= {"image_size": side, "layer_norm_eps": epsilon}
            return {"model_type": kind, "scale_factor": merge or 2}, tower, processor
        case "gemma3":
            tower |= {"image_size": side, "layer_norm_eps": epsilon, "vision_use_head": False}
            tokens = (side // size // (merge or 4)) ** 2
            return {"model_type": kind, "mm_tokens_per_image": tokens}, tower, square
        case "pixtral":
            outer = {"model_type": "mistral3", "multimodal_projector_bias": "mm.1.bias" in shapes}
            activation = "silu" if own.flag("clip.use_silu") else "gelu"
            tower |= {"model_type": kind, "image_size": side, "hidden_act": activation}
            longest = own.optional_count("preproc_image_size") or side
            outer["spatial_merge_size"] = own.count("spatial_merge_size")
            return outer, tower, {"size": {"longest_edge": longest}, "patch_size": size}
        case "llama4":
            first, second = (shapes.size(f"mm.model.mlp.{n}.weight", -2) for n in (1, 2))
            tower |= {"projector_input_dim": first, "projector_output_dim": second}
            tower |= {"vision_output_dim": second, "pixel_shuffle_ratio": 1 / (merge or 2)}
            return {"model_type": kind}, tower | {"image_size": side}, square
    head_dim = shapes.size("v.blk.0.attn_q_norm.weight", -1)
    tower |= {
        "head_dim": head_dim,
        "num_key_value_heads": shapes.size("v.blk.0.attn_k.weight", -2) // head_dim,
        "rms_norm_eps": epsilon,
        "pooling_kernel_size": merge or 3,
        "position_embedding_size": shapes.size("v.position_embd.weight", -2),
        "use_clipped_linears": "v.blk.0.attn_q.input_max" in shapes,
        "standardize": "v.std_bias" in shapes,
    }
    return {"model_type": "gemma4"}, tower, {}


def _of_qwen(own: Config, text: ModelConfig, tower: Fields) -> tuple[Fields, Fields, Fields]:
    if text.family.model_type not in _QWEN or not text.architecture.has_mrope:
        raise ValueError("it is Qwen's, and the model has no M-RoPE.")
    tower |= {"out_hidden_size": text.architecture.hidden_size}
    if period := own.optional_count("n_wa_pattern"):
        tower["fullatt_block_indexes"] = list(range(period - 1, tower["depth"], period))
        tower["window_size"] = own.optional_count("window_size") or 112
    else:
        tower["num_position_embeddings"] = (own.count("image_size") // tower["patch_size"]) ** 2
        listed = own.entries("is_deepstack_layers") if own.get("is_deepstack_layers") else []
        tower["deepstack_visual_indexes"] = [i for i, (k, e) in enumerate(listed) if e.flag(k)]
    processor = {"patch_size": tower["patch_size"]}
    processor |= {f"{end}_pixels": own.get(f"image_{end}_pixels") for end in ("min", "max")}
    return {"model_type": _QWEN[text.family.model_type]}, tower, processor
