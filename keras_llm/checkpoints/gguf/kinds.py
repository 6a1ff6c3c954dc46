"""llama.cpp's architectures, and the families that each stands for."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from keras_llm.architecture import Experts, StateSpace
from keras_llm.families import ModelConfig


@dataclass(frozen=True)
class Kind:
    """One value of `general.architecture`.

    Attributes:
        model_types: The families that it stands for. It is read as the first, unless its settings
            call for another.
        fields: What llama.cpp takes for granted, as fields of a config.
        period: Every so many layers one has no window, unless the file says otherwise.
        pairs_neighbours: Its RoPE is interleaved, so the rows of q_proj and k_proj are permuted.
        divided: The kinds of RoPE for which it reads a tensor of divisors.
        fused: The names in `table.FUSIONS` that it is written with.
        renames: Where its tensors' names are not the usual ones.
        is_written: We write it, as well as read it.
    """

    name: str
    model_types: tuple[str, ...]
    fields: Mapping[str, Any] = field(default_factory=dict)
    period: int | None = None
    pairs_neighbours: bool = False
    divided: tuple[str, ...] = ()
    fused: tuple[str, ...] = ()
    renames: Mapping[str, str] = field(default_factory=dict)
    is_written: bool = True


_LATE_NORM = {"ffn_norm": "post_attention_norm"}
_TIED, _UNTIED = {"tie_word_embeddings": True}, {"tie_word_embeddings": False}
_NORMALIZED = {"norm_topk_prob": True}
_LFM2 = {"output_norm": "token_embd_norm", "ssm_conv1d": "shortconv.conv"}
_LFM2 |= {"ssm_in": "shortconv.in_proj", "ssm_out": "shortconv.out_proj"}
_NEMOTRON: dict[str, Any] = {"pairs_neighbours": True, "renames": {"ffn_norm": "attn_norm"}}
_KINDS = (
    Kind("gpt2", ("gpt2",), fused=("attn_qkv",)),
    Kind("gptneox", ("gpt_neox",), _UNTIED, fused=("attn_qkv",)),
    Kind(
        "llama",
        ("llama", "mistral", "ministral", "mixtral"),
        pairs_neighbours=True,
        divided=("llama3",),
    ),
    Kind("llama4", ("llama4_text",), divided=("llama3",), is_written=False),
    Kind("smollm3", ("smollm3",), pairs_neighbours=True),
    Kind("mistral3", ("ministral3",), pairs_neighbours=True),
    Kind("mistral4", ("mistral4",)),
    Kind("qwen2", ("qwen2",)),
    Kind("qwen2moe", ("qwen2_moe",)),
    Kind("qwen3", ("qwen3",)),
    Kind("qwen3moe", ("qwen3_moe",), _NORMALIZED),
    Kind("qwen2vl", ("qwen2",)),
    Kind("qwen3vl", ("qwen3",)),
    Kind("qwen3vlmoe", ("qwen3_moe",), _NORMALIZED),
    Kind("qwen3next", ("qwen3_next",), _NORMALIZED, fused=("ssm_ba",), renames=_LATE_NORM),
    Kind("qwen35", ("qwen3_5_text",), renames=_LATE_NORM),
    Kind("qwen35moe", ("qwen3_5_moe_text",), renames=_LATE_NORM),
    Kind("gemma", ("gemma",), _TIED),
    Kind("gemma2", ("gemma2",), _TIED, period=2),
    Kind("gemma3", ("gemma3_text",), period=6),
    Kind("gemma3n", ("gemma3n_text",), period=5, is_written=False),
    Kind(
        "gemma4",
        ("gemma4_text", "gemma4_unified_text"),
        period=6,
        divided=("proportional",),
        fused=("ffn_gate_up_exps",),
    ),
    Kind("phi3", ("phi3",), divided=("longrope",), fused=("attn_qkv", "ffn_up")),
    Kind("gpt-oss", ("gpt_oss",), _UNTIED, period=2, renames=_LATE_NORM),
    Kind("deepseek2", ("deepseek_v3", "glm4_moe_lite")),
    Kind("glm4", ("glm4",), fused=("ffn_up",)),
    Kind("glm4moe", ("glm4_moe",), renames=_LATE_NORM),
    Kind("olmo2", ("olmo2", "olmo3"), period=4),
    Kind("exaone4", ("exaone4",), period=4, divided=("llama3",)),
    Kind("granite", ("granite",), pairs_neighbours=True),
    Kind("granitehybrid", ("granitemoehybrid",), pairs_neighbours=True),
    Kind("granitemoe", ("granitemoehybrid",), pairs_neighbours=True),
    Kind("lfm2", ("lfm2",), {"block_auto_adjust_ff_dim": False}, renames=_LFM2),
    Kind("lfm2moe", ("lfm2_moe",), _NORMALIZED, renames=_LFM2),
    Kind("nemotron_h", ("nemotron_h",), **_NEMOTRON),
    Kind("nemotron_h_moe", ("nemotron_h",), **_NEMOTRON),
)
KINDS = {kind.name: kind for kind in _KINDS}
WITH_MROPE = ("qwen2vl", "qwen3vl", "qwen35")  # how their names begin


def kind_named(name: object) -> Kind:
    if name == "clip":
        raise ValueError("it holds only a model's vision or audio part. Give the main file.")
    if not isinstance(name, str) or name not in KINDS:
        raise ValueError(
            f"the architecture {name!r:.40} is not supported. These are: {', '.join(KINDS)}."
        )
    return KINDS[name]


def kind_of(config: ModelConfig) -> Kind:
    family, written = config.family, [kind for kind in _KINDS if kind.is_written]
    bodies = set(map(type, config.architecture.bodies))
    if family.model_type == "granitemoehybrid" and StateSpace not in bodies:
        return KINDS["granitemoe" if Experts in bodies else "granite"]
    if family.model_type == "nemotron_h" and Experts in bodies:
        return KINDS["nemotron_h_moe"]
    if config.architecture.has_mrope:
        written.sort(key=lambda kind: not kind.name.startswith(WITH_MROPE))
    if found := next((kind for kind in written if family.model_type in kind.model_types), None):
        return found
    known = ", ".join(dict.fromkeys(name for kind in written for name in kind.model_types))
    raise ValueError(f"{family.name} cannot be written as GGUF. These can: {known}.")
