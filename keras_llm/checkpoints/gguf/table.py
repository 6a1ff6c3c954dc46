"""Which tensors of a GGUF file each of our weights becomes."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np

from keras_llm.architecture import Architecture, Attention, StateSpace, Weight
from keras_llm.architecture.parameters import weights
from keras_llm.checkpoints.gguf.kinds import Kind

# By the end of a weight's path, without what says that it is a weight or a bias.
_NAMES = {
    "embed_tokens.table": "token_embd",
    "embed_positions": "position_embd",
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
    "to_latent": "ffn_latent_down",
    "from_latent": "ffn_latent_up",
    # Latent attention's.
    **{f"{x}_proj": f"attn_{x}" for x in ("q_a", "q_b", "k_b", "v_b")},
    **{f"{x}_a_layernorm": f"attn_{x}_a_norm" for x in ("q", "kv")},
    "kv_a_proj_with_mqa": "attn_kv_a_mqa",
    # Gated DeltaNet's, Mamba-2's and the short convolutions'.
    "in_proj": "ssm_in",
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
    # Gemma 3n's.
    "spread.projection": "altup_proj",
    "merge.projection": "altup_unembd_proj",
    "linear_left": "laurel_l",
    "linear_right": "laurel_r",
    "laurel.norm": "laurel_post_norm",
    "correct_output_scale": "altup_correct_scale",
    "correction_coefs": "altup_correct_coef",
    "prediction_coefs": "altup_predict_coef",
    "modality_router": "altup_router",
    "altup.router_norm": "altup_router_norm",
    "norm": "output_norm",
}
_WHOLE_NAMES = {
    "A_log": "ssm_a",
    "dt_bias": "ssm_dt.bias",
    "D": "ssm_d",
    "e_score_correction_bias": "exp_probs_b.bias",
    "mlp.router_norm": "ffn_gate_inp.scale",
    "per_expert_scale": "ffn_down_exps.scale",
}


# A tensor that stands for neighbouring ones, in their order.
FUSIONS = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "ffn_up": ("ffn_gate", "ffn_up"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    # In these, each head's rows lie together.
    "attn_kv_b": ("attn_k_b", "attn_v_b"),
    "ssm_ba": ("ssm_beta", "ssm_alpha"),
    "ssm_in": ("attn_qkv", "attn_gate"),
}


@dataclass(frozen=True)
class Piece:
    """A tensor is these `rows` of a weight's outputs, with its inputs in the order of `columns`.

    Attributes:
        shape: The tensor's. It may divide the rows further, or hold other weights' too.
        first: How many rows of other weights precede these.
        added: What the tensor has above the weight.
    """

    name: str
    shape: tuple[int, ...]
    rows: np.ndarray
    columns: np.ndarray | None = None
    first: int = 0
    added: float = 0.0

    def floats(self, weight: Weight, value: np.ndarray) -> np.ndarray:
        """The tensor, from the weight's value."""
        value = _by_outputs(weight, value).take(self.rows, axis=-2)
        value = value if self.columns is None else value[:, self.columns]
        if ".attn_k_b." in self.name:
            return value.reshape(self.shape[0], -1, self.shape[1]).swapaxes(1, 2)
        if weight.path.endswith("A_log"):
            value = -np.exp(value.astype("float32"))
        return (value.astype("float32") + self.added if self.added else value).reshape(self.shape)

    def restore(self, weight: Weight, tensor: np.ndarray, value: np.ndarray) -> None:
        """The reverse, into `value`, for a weight that is not a large matrix."""
        if ".attn_k_b." in self.name:
            tensor = tensor.swapaxes(1, 2)
        tensor = np.log(-tensor) if weight.path.endswith("A_log") else tensor - self.added
        target = _by_outputs(weight, value)
        target[..., self.rows, :] = tensor.reshape(*target.shape[:-2], len(self.rows), -1)


def scale_name(name: str) -> str:
    """Of the tensor that multiplies each matrix of an NVFP4 tensor."""
    return f"{name.removesuffix('.weight')}.scale"


def _by_outputs(weight: Weight, value: np.ndarray) -> np.ndarray:
    """A view that is [..., outputs, inputs]. A vector has one input."""
    if weight.path.endswith("conv1d"):
        return value[:, 0]
    if weight.transposed:
        return value.T
    return value if weight.role or weight.path.endswith(".embeddings") else value[..., None]


def gguf_table(
    architecture: Architecture, kind: Kind, present: Collection[str] | None = None
) -> Iterator[tuple[Weight, list[Piece]]]:
    """`present` are the tensors of a file at hand, which may be fused otherwise than we write."""
    for weight in weights(architecture):
        layer = re.match(r"layers\.(\d+)\.", weight.path)
        mixer = architecture.blocks[int(layer[1])].bodies[0] if layer else None
        stem = re.sub(r"\.(weight|kernel|embeddings|bias)$|(?<=proj|nv1d)_bias$", "", weight.path)
        prefix = f"blk.{layer[1]}." if layer else ""
        ending = ".bias" if weight.path.endswith("bias") else ".weight"
        ending = "" if stem.endswith(tuple(_WHOLE_NAMES)) else ending
        rows = {_name(path, kind): own for path, own in _parts(weight, stem, mixer, kind)}
        for fused, names in FUSIONS.items():
            if rows.keys() >= {*names} and (
                fused in kind.fused
                if present is None
                else prefix + names[0] + ending not in present
                and prefix + fused + ending in present
            ):
                rows[fused] = _joined(fused, [rows.pop(name) for name in names], mixer)
        adds_one = architecture.norm.scale == "one_plus_weight" and stem.endswith("norm")
        pieces = []
        for name, own in sorted(rows.items(), key=lambda pair: pair[1].min()):
            piece = Piece(prefix + name + ending, _shape(weight, name, len(own), mixer), own)
            if stream := re.search(r"\.projection_(\d+)$", stem):  # Gemma 3n's are one stack
                assert architecture.streams
                shape = (architecture.streams.count - 1, *piece.shape)
                piece = replace(piece, shape=shape, first=int(stream[1]) * len(own))
            if name == "ssm_out" and kind.name.startswith("qwen35"):
                columns = _tiled_heads(np.arange(weight.shape[0]), mixer)
                piece = replace(piece, columns=columns if (np.diff(columns) != 1).any() else None)
            pieces.append(replace(piece, added=float(adds_one and name != "ssm_norm")))
        yield weight, pieces


def _parts(weight: Weight, stem: str, mixer: Any, kind: Kind) -> Iterator[tuple[str, np.ndarray]]:
    owner, _, leaf = re.sub(r"(?<=\.projection)_\d+$", "", stem).rpartition(".")
    outputs, parts = _outline(weight)[-2], dict(weight.parts)
    if leaf == "kv_b_proj":
        by_head = np.arange(outputs).reshape(mixer.num_heads, -1)
        keys, values = np.split(by_head, [mixer.content_dim], axis=1)
        yield from (("k_b_proj", keys.ravel()), ("v_b_proj", values.ravel()))
        return
    if owner.endswith(".experts"):
        leaf += "_exps"
        halves = dict.fromkeys(("gate_proj_exps", "up_proj_exps"), outputs // 2)
        parts = halves if leaf.startswith("gate_up") else {}
    parts = parts or {leaf: outputs}
    for (part, width), end in zip(parts.items(), accumulate(parts.values()), strict=True):
        yield f"{owner}.{part}", _ordered(part, np.arange(end - width, end), mixer, kind)


def _outline(weight: Weight) -> tuple[int, ...]:
    return _by_outputs(weight, np.broadcast_to(False, weight.shape)).shape


def _shape(weight: Weight, name: str, rows: int, mixer: Any) -> tuple[int, ...]:
    *stack, _, inputs = _outline(weight)
    if name in ("attn_k_b", "attn_v_b"):
        heads = mixer.num_heads
        return (heads, inputs, rows // heads) if "k_b" in name else (heads, rows // heads, inputs)
    if name == "ffn_gate_inp_shexp":
        return (inputs,)
    if isinstance(mixer, StateSpace) and name == "ssm_norm":
        return mixer.num_groups, rows // mixer.num_groups
    is_column = isinstance(mixer, StateSpace) and name in ("ssm_a", "ssm_d")
    return (*stack, rows, inputs) if inputs > 1 or weight.role or is_column else (*stack, rows)


def _name(path: str, kind: Kind) -> str:
    names = _NAMES | _WHOLE_NAMES
    name = names[max((end for end in names if path.endswith(f".{end}") or path == end), key=len)]
    return kind.renames.get(name, name)


def _joined(fused: str, parts: list[np.ndarray], mixer: Any) -> np.ndarray:
    if fused == "ssm_in":
        keys = mixer.num_key_heads * mixer.key_dim
        parts = [*np.split(parts[0], [keys, 2 * keys]), parts[1]]
    heads = mixer.num_key_heads if fused in ("ssm_in", "ssm_ba") else 1
    heads = mixer.num_heads if fused == "attn_kv_b" else heads
    return np.hstack([part.reshape(heads, -1) for part in parts]).ravel()


def _ordered(leaf: str, rows: np.ndarray, mixer: Any, kind: Kind) -> np.ndarray:
    if isinstance(mixer, Attention) and kind.pairs_neighbours and leaf in ("q_proj", "k_proj"):
        if mixer.head_dim % 2:  # which only a head without RoPE may have
            return rows
        return rows.reshape(-1, 2, mixer.head_dim // 2).swapaxes(1, 2).ravel()
    by_value = leaf.startswith(("in_proj_", "conv1d", "A_log", "dt_bias"))
    if not (by_value and kind.name.startswith("qwen35")):
        return rows
    keys = 2 * mixer.num_key_heads * mixer.key_dim if leaf in ("in_proj_qkv", "conv1d") else 0
    return np.concatenate([rows[:keys], _tiled_heads(rows[keys:], mixer)])


def _tiled_heads(values: np.ndarray, mixer: Any) -> np.ndarray:
    """Our value heads are grouped by their key head, and llama.cpp's take those in turn."""
    shared = mixer.num_value_heads // mixer.num_key_heads
    return values.reshape(mixer.num_key_heads, shared, -1).swapaxes(0, 1).ravel()
