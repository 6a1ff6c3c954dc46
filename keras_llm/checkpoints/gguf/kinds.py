"""llama.cpp's architectures, and the families that each stands for."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from keras_llm.families import ModelConfig


@dataclass(frozen=True)
class Kind:
    """One value of `general.architecture`.

    Attributes:
        model_types: The families that are written as it. It is read as the first.
        fields: What llama.cpp takes for granted, as fields of a config.
        period: Every so many layers one has no window, unless the file says otherwise.
        pairs_neighbours: Its RoPE does, so the rows of queries and keys are dealt anew.
        divided: The kinds of RoPE for which it reads a tensor of divisors.
        whole: The fused projections that stay one tensor, and its name.
        renames: Where its tensors' names are not the usual ones.
    """

    name: str
    model_types: tuple[str, ...]
    fields: Mapping[str, Any] = field(default_factory=dict)
    period: int | None = None
    pairs_neighbours: bool = False
    divided: tuple[str, ...] = ()
    whole: Mapping[str, str] = field(default_factory=dict)
    renames: Mapping[str, str] = field(default_factory=dict)


_LATE_NORM = {"ffn_norm": "post_attention_norm"}
_TIED = {"tie_word_embeddings": True}
KINDS = (
    Kind(
        "llama",
        ("llama", "mistral", "ministral", "mixtral"),
        pairs_neighbours=True,
        divided=("llama3",),
    ),
    Kind("qwen2", ("qwen2",)),
    Kind("qwen3", ("qwen3",)),
    Kind("qwen3moe", ("qwen3_moe",), {"norm_topk_prob": True}),
    Kind("qwen35", ("qwen3_5_text",), renames=_LATE_NORM),
    Kind("qwen35moe", ("qwen3_5_moe_text",), renames=_LATE_NORM),
    Kind("gemma", ("gemma",), _TIED),
    Kind("gemma2", ("gemma2",), _TIED, period=2),
    Kind("gemma3", ("gemma3_text",), period=6),
    Kind(
        "gemma4",
        ("gemma4_text",),
        period=6,
        divided=("proportional",),
        whole={"gate_up_proj_exps": "ffn_gate_up_exps"},
    ),
    Kind(
        "phi3",
        ("phi3",),
        divided=("longrope",),
        whole={"qkv_proj": "attn_qkv", "gate_up_proj": "ffn_up"},
    ),
    Kind("gpt-oss", ("gpt_oss",), {"tie_word_embeddings": False}, period=2, renames=_LATE_NORM),
)


def kind_of(config: ModelConfig) -> Kind:
    family = config.family
    if found := next((kind for kind in KINDS if family.model_type in kind.model_types), None):
        return found
    known = ", ".join(name for kind in KINDS for name in kind.model_types)
    raise ValueError(f"{family.name} cannot be written as GGUF. These can: {known}.")
