"""From a tower's dials to an mmproj file's settings."""

from dataclasses import fields
from typing import Any

from keras_llm.checkpoints.gguf.mmproj.fields import Shapes, TokenId, vision_of
from keras_llm.families import ModelConfig
from keras_llm.families.vision.config import VisionConfig
from keras_llm.utils.fields import Config

_KINDS = {"smolvlm": "idefics3", "gemma4": "gemma4v", "gemma4_unified": "gemma4uv"}
_KINDS |= {"mistral3": "pixtral", "qwen2_5_vl": "qwen2.5vl_merger"}


def projector_type(vision: VisionConfig) -> str:
    name = vision.family.model_type
    return _KINDS.get(name, "qwen3vl_merger" if name.startswith("qwen") else name)


def settings_of(
    vision: VisionConfig, shapes: Shapes, text: ModelConfig, token_id: TokenId
) -> dict[str, Any]:
    """They are read back, to refuse a tower that llama.cpp would run otherwise than we do."""
    tower, kind = vision.tower, projector_type(vision)
    attention: Any = tower.blocks[0].bodies[0] if tower.blocks else None
    mlp: Any = tower.blocks[0].bodies[1] if tower.blocks else None
    norm: Any = tower.blocks[0].branches[0].before if tower.blocks else tower.projector.norm
    given = {name: value for name, value in vision.settings.items() if value is not None}
    processor = Config(given, vision.family.settings)
    own = {
        "projection_dim": text.architecture.hidden_size,
        "image_size": tower.patches.side * tower.patches.size,
        "patch_size": tower.patches.size,
        "embedding_length": tower.width,
        "feed_forward_length": mlp.width if mlp else 0,
        "block_count": len(tower.blocks),
        "attention.head_count": attention.num_heads if attention else 0,
        "attention.layer_norm_epsilon": float(norm.epsilon),
        **{name: _by_colour(processor.get(name)) for name in ("image_mean", "image_std")},
    }
    own |= _particular(vision, kind, processor)
    settings = {f"clip.vision.{key}": value for key, value in own.items() if value is not None}
    activation = "silu" if mlp and mlp.activation == "silu" else "gelu"
    settings |= {"general.type": "mmproj", "clip.has_vision_encoder": True}
    settings |= {"clip.projector_type": kind, f"clip.use_{activation}": True}
    theirs = vision_of(settings, shapes, text, token_id)
    for field in fields(tower):
        if getattr(tower, field.name) != getattr(theirs.tower, field.name):
            raise ValueError(f"llama.cpp's {kind} cannot have this tower's {field.name}.")
    if kind.startswith("gemma4"):
        _check_gemma4(vision, text)
    return settings


def _check_gemma4(vision: VisionConfig, text: ModelConfig) -> None:
    is_small = bool(text.architecture.per_layer_inputs)
    if is_small == bool(vision.processor.two_way) or (is_small and vision.processor.stand_in):
        raise ValueError(
            "a file cannot say this Gemma 4's use_bidirectional_attention or pad_token_id."
        )


def _by_colour(value: Any) -> list[float]:
    listed = [*map(float, value)] if isinstance(value, list | tuple) else [float(value)]
    return listed * (3 // len(listed))


def _particular(vision: VisionConfig, kind: str, processor: Config) -> dict[str, Any]:
    tower, size = vision.tower, processor.section("size")
    merge = tower.projector.size
    if kind.startswith("gemma4"):
        merge = vision.fields["vision_config"].get("pooling_kernel_size", 3)
        attention: Any = tower.blocks[0].bodies[0] if tower.blocks else None
        return {
            "image_size": 224,  # it has to be there, and is not used
            "patch_size": tower.token_size // merge,
            "projector.scale_factor": merge,
            "attention.head_count_kv": attention and attention.num_kv_heads,
        }
    if kind == "pixtral":
        longest = size.get("longest_edge") or vision.fields["vision_config"].get("image_size", 1024)
        return {"image_size": longest, "spatial_merge_size": merge}
    if not kind.startswith("qwen"):
        longest = size.get("longest_edge", 4 * tower.patches.side * tower.patches.size)
        own = {"preproc_image_size": longest} if kind == "idefics3" else {}
        return own | {"projector.scale_factor": merge}
    own = {
        "spatial_merge_size": merge,
        "image_min_pixels": processor.get("min_pixels") or size.get("shortest_edge"),
        "image_max_pixels": processor.get("max_pixels") or size.get("longest_edge"),
    }
    blocks = range(len(tower.blocks))
    if tower.window is None:
        return own | {"is_deepstack_layers": [index in tower.deepstack for index in blocks]}
    period = next((index for index in blocks if index not in tower.windowed), len(blocks)) + 1
    window = tower.window * tower.token_size
    return own | {"image_size": 560, "n_wa_pattern": period, "window_size": window}
