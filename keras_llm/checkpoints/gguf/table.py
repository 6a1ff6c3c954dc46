"""Which tensors of a GGUF file each of our weights becomes."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from keras_llm.architecture import Architecture, Attention, DeltaNet, Weight
from keras_llm.architecture.parameters import weights
from keras_llm.checkpoints.gguf.kinds import Kind

# By the end of a weight's path, without what says that it is a weight or a bias.
_NAMES = {
    "embed_tokens.table": "token_embd",
    "lm_head.project": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    **{f"{x}_proj": f"attn_{x}" for x in "qkv"},
    **{f"{x}_norm": f"attn_{x}_norm" for x in "qk"},
    "o_proj": "attn_output",
    "sinks": "attn_sinks",
    **{
        f"{x}_proj{kind}": f"ffn_{x}{kind}"
        for x in ("gate", "up", "down")
        for kind in ("", "_exps")
    },
    **{f"shared_experts.{x}_proj": f"ffn_{x}_shexp" for x in ("gate", "up", "down")},
    "gate": "ffn_gate_inp",
    "shared_expert_gate": "ffn_gate_inp_shexp",
    # Gated DeltaNet's.
    "in_proj_qkv": "attn_qkv",
    "in_proj_z": "attn_gate",
    "in_proj_b": "ssm_beta",
    "in_proj_a": "ssm_alpha",
    "conv1d": "ssm_conv1d",
    "self_attn.norm": "ssm_norm",
    "out_proj": "ssm_out",
    # Gemma 4's.
    "embed_tokens_per_layer.table": "per_layer_token_embd",
    "per_layer_model_projection": "per_layer_model_proj",
    "per_layer_projection_norm": "per_layer_proj_norm",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    "layer_scalar": "layer_output_scale",
    "pre_dense_norm": "ffn_norm",
    "post_dense_norm": "post_ffw_norm_1",
    "pre_sparse_norm": "pre_ffw_norm_2",
    "post_sparse_norm": "post_ffw_norm_2",
    "norm": "output_norm",
}
_WHOLE_NAMES = {
    "A_log": "ssm_a",
    "dt_bias": "ssm_dt.bias",
    "router_norm": "ffn_gate_inp.scale",
    "per_expert_scale": "ffn_down_exps.scale",
}


@dataclass(frozen=True)
class Piece:
    """A tensor is these `rows` of a weight's outputs, with its inputs in the order of `columns`."""

    name: str
    rows: np.ndarray
    columns: np.ndarray | None = None
    added: float = 0.0

    def floats(self, weight: Weight, value: np.ndarray) -> np.ndarray:
        value = value.T if weight.path.endswith(".kernel") else value
        if weight.path.endswith("conv1d"):
            value = value[:, 0]
        is_matrix = weight.role or weight.path.endswith((".kernel", "conv1d"))
        value = value.take(self.rows, axis=-2 if is_matrix else -1)
        value = value if self.columns is None else value[:, self.columns]
        if weight.path.endswith("A_log"):
            return -np.exp(value.astype("float32"))
        if weight.path.endswith("shared_expert_gate.kernel"):
            return value[0]
        return value.astype("float32") + self.added if self.added else value


def gguf_table(architecture: Architecture, kind: Kind) -> Iterator[tuple[Weight, list[Piece]]]:
    for weight in weights(architecture):
        layer = re.match(r"layers\.(\d+)\.", weight.path)
        mixer = architecture.blocks[int(layer[1])].bodies[0] if layer else None
        stem = re.sub(r"\.(weight|kernel|embeddings|bias)$|(?<=proj)_bias$", "", weight.path)
        ending = ".bias" if weight.path.endswith("bias") else ".weight"
        adds_one = architecture.norm.scale == "one_plus_weight" and stem.endswith("norm")
        pieces = []
        for path, rows in _parts(weight, stem, kind):
            leaf = path.rpartition(".")[2]
            name = _WHOLE_NAMES.get(leaf) or _name(path, kind) + ending
            rows, columns = _orders(leaf, rows, mixer, kind)
            added = float(adds_one and not name.startswith("ssm_norm"))
            pieces.append(Piece(f"blk.{layer[1]}.{name}" if layer else name, rows, columns, added))
        yield weight, pieces


def _parts(weight: Weight, stem: str, kind: Kind) -> Iterator[tuple[str, np.ndarray]]:
    owner, _, leaf = stem.rpartition(".")
    outputs = weight.shape[-1]
    if not weight.path.endswith(".kernel") and (weight.role or leaf == "conv1d"):
        outputs = weight.shape[weight.role == "experts"]
    parts = dict(weight.parts)
    if owner.endswith(".experts"):
        leaf += "_exps"
        halves = dict.fromkeys(("gate_proj_exps", "up_proj_exps"), outputs // 2)
        parts = halves if leaf.startswith("gate_up") else {}
    if not parts or leaf in kind.whole:
        parts = {leaf: outputs}
    for (part, width), end in zip(parts.items(), accumulate(parts.values()), strict=True):
        yield f"{owner}.{part}", np.arange(end - width, end)


def _name(path: str, kind: Kind) -> str:
    names = _NAMES | dict(kind.whole)
    name = names[max((end for end in names if path.endswith(f".{end}") or path == end), key=len)]
    return kind.renames.get(name, name)


def _orders(
    leaf: str, rows: np.ndarray, mixer: object, kind: Kind
) -> tuple[np.ndarray, np.ndarray | None]:
    if isinstance(mixer, Attention) and kind.pairs_neighbours and leaf in ("q_proj", "k_proj"):
        return rows.reshape(-1, 2, mixer.head_dim // 2).swapaxes(1, 2).ravel(), None
    if not isinstance(mixer, DeltaNet):
        return rows, None

    def in_turn(values: np.ndarray) -> np.ndarray:
        """Our value heads are grouped by their key head, and llama.cpp's take those in turn."""
        shared = mixer.num_value_heads // mixer.num_key_heads
        return values.reshape(mixer.num_key_heads, shared, -1).swapaxes(0, 1).ravel()

    if leaf == "out_proj":
        return rows, in_turn(np.arange(mixer.num_value_heads * mixer.value_dim))
    if not leaf.startswith(("in_proj_", "conv1d", "A_log", "dt_bias")):
        return rows, None
    keys = 2 * mixer.num_key_heads * mixer.key_dim * (leaf in ("in_proj_qkv", "conv1d"))
    return np.concatenate([rows[:keys], in_turn(rows[keys:])]), None
