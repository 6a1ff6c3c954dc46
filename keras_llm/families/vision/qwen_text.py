"""The text models of Qwen2.5-VL and Qwen3-VL are Qwen2, Qwen3 and Qwen3-MoE, with M-RoPE."""

import re
from typing import Any

from keras_llm.families.vision.family import Fields
from keras_llm.utils.fields import Config

_QWEN3 = {"max_position_embeddings": 128_000, "rope_theta": 5e5}
# Each one's family, where its defaults differ from that family's, and its sections of RoPE.
TEXT: dict[str, tuple[Fields, list[int]]] = {
    "qwen2_5_vl": (
        {
            "model_type": "qwen2",
            "vocab_size": 152_064,
            "hidden_size": 8192,
            "intermediate_size": 29_568,
            "num_hidden_layers": 80,
            "num_attention_heads": 64,
            "num_key_value_heads": 8,
            "rms_norm_eps": 1e-5,
            "max_window_layers": 80,
            "rope_theta": 1e6,
        },
        [16, 24, 24],
    ),
    "qwen3_vl": (_QWEN3 | {"model_type": "qwen3"}, [24, 20, 20]),
    "qwen3_vl_moe": (
        _QWEN3
        | {
            "model_type": "qwen3_moe",
            "intermediate_size": 5632,
            "num_attention_heads": 16,
            "num_key_value_heads": 16,
            "moe_intermediate_size": 1408,
            "num_experts_per_tok": 4,
            "num_experts": 60,
        },
        [24, 20, 20],
    ),
}
_OF_IMAGES = re.compile(r"(vision|image|video)_.*|model_type|architectures")


def nested(model_type: str, fields: Fields) -> Fields:
    text, (defaults, sections) = Config(fields).section("text_config"), TEXT[model_type]
    if not text:  # Qwen2.5-VL was published with the text model's fields at the top
        text = {name: value for name, value in fields.items() if not _OF_IMAGES.fullmatch(name)}
        fields = {name: value for name, value in fields.items() if name not in text}
    given = Config(text)
    name = "rope_scaling" if given.section("rope_scaling") else "rope_parameters"
    rope: dict[str, Any] = {"mrope_section": sections} | given.section(name)
    rope = {key: "default" if value == "mrope" else value for key, value in rope.items()}
    # transformers decides these by the class, whatever the config says.
    fixed = {"model_type": defaults["model_type"], name: rope}
    if model_type != "qwen2_5_vl":
        rope["mrope_interleaved"] = True
    if model_type == "qwen3_vl_moe":
        fixed["norm_topk_prob"] = True
    is_counted = "num_local_experts" in text  # another name for num_experts
    defaults = {k: v for k, v in defaults.items() if not (is_counted and k == "num_experts")}
    return fields | {"text_config": defaults | text | fixed}
