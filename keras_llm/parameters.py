"""Every weight of an architecture and its shape, known without building or allocating it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

from keras_llm import architecture as dials


@dataclass(frozen=True)
class Weight:
    """One Keras variable.

    Attributes:
        path: The attributes that lead to it from the decoder: `layers.0.mlp.down_proj.kernel`.
        shape: Its shape. Kernels are `[in, out]`.
        parts: For a fused projection, the name and width of each part along the last axis.
        float32: It stays in float32 whatever the model's dtype.
        learned: Gradients train it. The few others do not count as parameters.
        role: What a large matrix does. Only those are packed. A tied embedding is a head.
    """

    path: str
    shape: tuple[int, ...]
    parts: dict[str, int] = field(default_factory=dict)
    float32: bool = False
    learned: bool = True
    role: Literal["embedding", "head", "projection", "experts"] | None = None

    @property
    def transposed(self) -> bool:
        """Whether it is a kernel, whose rows are inputs."""
        return self.path.endswith(".kernel")

    @property
    def matrix_shape(self) -> tuple[int, ...]:
        """[..., outputs, inputs]"""
        return self.shape[::-1] if self.transposed else self.shape


def count_parameters(architecture: dials.Architecture) -> int:
    return sum(math.prod(weight.shape) for weight in weights(architecture) if weight.learned)


def lora_targets(architecture: dials.Architecture) -> Iterator[Weight]:
    """The kernels of the blocks' plain projections: not those of routers, experts or latents."""
    for weight in weights(architecture):
        owner, _, leaf = weight.path.rpartition(".")
        plain = leaf == "kernel" and not owner.endswith((".gate", "_gate", "kv_b_proj"))
        if plain and (".self_attn." in owner or ".mlp." in owner):
            yield weight


def weights(architecture: dials.Architecture) -> Iterator[Weight]:
    hidden, vocab = architecture.hidden_size, architecture.vocab_size
    yield Weight(
        "embed_tokens.table.embeddings",
        (vocab, hidden),
        role="head" if architecture.tied else "embedding",
    )
    if not architecture.tied:
        yield Weight("lm_head.project.kernel", (hidden, vocab), role="head")
    if architecture.learned_positions:
        yield Weight("embed_positions.embeddings", (architecture.context, hidden))
    if side := architecture.per_layer_inputs:
        total = len(architecture.blocks) * side.width
        yield Weight(
            "per_layer.embed_tokens_per_layer.table.embeddings",
            (side.vocab_size, total),
            role="embedding",
        )
        yield from _dense("per_layer.per_layer_model_projection", hidden, total)
        yield from _norm("per_layer.per_layer_projection_norm", side.norm, side.width)
    for index, block in enumerate(architecture.blocks):
        yield from _under(f"layers.{index}", _block(block, architecture))
    yield from _norm("norm", architecture.norm, hidden)


def _block(block: dials.Block, architecture: dials.Architecture) -> Iterator[Weight]:
    hidden, norm = architecture.hidden_size, architecture.norm
    yield from _norm("input_layernorm", norm, hidden)
    yield from _under("self_attn", _attention(block.attention, hidden))
    if not isinstance(block.mlp, dials.DenseAndExperts):
        yield from _norm("pre_feedforward_layernorm", norm, hidden)
    yield from _under("mlp", _mlp(block.mlp, hidden))
    if block.output_norms:
        yield from _norm("post_attention_layernorm", norm, hidden)
        yield from _norm("post_feedforward_layernorm", norm, hidden)
    if side := architecture.per_layer_inputs:
        yield from _dense("per_layer.per_layer_input_gate", hidden, side.width)
        yield from _dense("per_layer.per_layer_projection", side.width, hidden)
        yield from _norm("per_layer.post_per_layer_input_norm", side.norm, hidden)
    if block.output_scalar:
        yield Weight("layer_scalar", (1,), learned=False)


def _attention(d: dials.Attention | dials.Latent | dials.DeltaNet, hidden: int) -> Iterator[Weight]:
    match d:
        case dials.Attention():
            yield from _dense("qkv_proj", hidden, d.projections, d.qkv_bias)
            yield from _dense("o_proj", d.num_heads * d.head_dim, hidden, d.output_bias)
            yield from _norm("q_norm", d.qk_norm, d.head_dim)
            if d.values != "borrowed":
                yield from _norm("k_norm", d.qk_norm, d.head_dim)
                yield from _norm("v_norm", d.value_norm, d.head_dim)
        case dials.Latent():
            queries = d.num_heads * (d.content_dim + d.rope_dim)
            if d.query_rank:
                yield from _dense("q_a_proj", hidden, d.query_rank, d.bias)
                yield from _norm("q_a_layernorm", dials.Norm(), d.query_rank)
                yield from _dense("q_b_proj", d.query_rank, queries)
            else:
                yield from _dense("q_proj", hidden, queries)
            yield from _dense("kv_a_proj_with_mqa", hidden, d.kv_rank + d.rope_dim, d.bias)
            yield from _norm("kv_a_layernorm", dials.Norm(), d.kv_rank)
            # Decoding folds this one into the queries, so it stays in floats.
            yield Weight(
                "kv_b_proj.kernel", (d.kv_rank, d.num_heads * (d.content_dim + d.value_dim))
            )
            yield from _dense("o_proj", d.num_heads * d.value_dim, hidden, d.bias)
        case dials.DeltaNet():
            yield from _dense("in_proj", hidden, d.projections)
            yield Weight("conv1d", (d.conv_channels, 1, d.conv_width))
            yield Weight("dt_bias", (d.num_value_heads,))
            yield Weight("A_log", (d.num_value_heads,))
            yield from _norm("norm", d.norm, d.value_dim)
            yield from _dense("out_proj", d.num_value_heads * d.value_dim, hidden)


def _mlp(
    d: dials.FeedForward | dials.Experts | dials.DenseAndExperts, hidden: int
) -> Iterator[Weight]:
    match d:
        case dials.GatedFeedForward():
            parts = {"gate_proj": d.width, "up_proj": d.width}
            yield from _dense("gate_up_proj", hidden, parts, d.bias)
            yield from _dense("down_proj", d.width, hidden, d.bias)
        case dials.FeedForward():
            yield from _dense("up_proj", hidden, d.width, d.bias)
            yield from _dense("down_proj", d.width, hidden, d.bias)
        case dials.Experts():
            yield Weight("gate.kernel", (hidden, d.num_experts))
            if d.groups:
                yield Weight(
                    "gate.e_score_correction_bias", (d.num_experts,), float32=True, learned=False
                )
            if d.learned_scales:
                yield Weight("gate.per_expert_scale", (d.num_experts,))
            yield Weight(
                "experts.gate_up_proj", (d.num_experts, 2 * d.width, hidden), role="experts"
            )
            yield Weight("experts.down_proj", (d.num_experts, hidden, d.width), role="experts")
            if d.shared_width:
                shared = dials.GatedFeedForward(d.shared_width)
                yield from _under("shared_experts", _mlp(shared, hidden))
            if d.shared_gate:
                yield Weight("shared_expert_gate.kernel", (hidden, 1))
        case dials.DenseAndExperts():
            yield from _under("dense_mlp", _mlp(d.dense, hidden))
            yield from _under("sparse", _mlp(d.experts, hidden))
            for name in ("pre_dense", "post_dense", "pre_sparse", "post_sparse", "router"):
                yield from _norm(f"{name}_norm", d.norm, hidden)


def _dense(
    name: str, inputs: int, outputs: int | dict[str, int], bias: bool = False
) -> Iterator[Weight]:
    parts, width = ({}, outputs) if isinstance(outputs, int) else (outputs, sum(outputs.values()))
    yield Weight(f"{name}.kernel", (inputs, width), parts, role="projection")
    if bias:
        yield Weight(f"{name}.bias", (width,), parts)


def _norm(name: str, norm: dials.Norm | None, width: int) -> Iterator[Weight]:
    if norm and norm.scale != "none":
        yield Weight(f"{name}.weight", (width,))
    if norm and norm.kind == "layer":
        yield Weight(f"{name}.bias", (width,))


def _under(prefix: str, inner: Iterable[Weight]) -> Iterator[Weight]:
    return (replace(weight, path=f"{prefix}.{weight.path}") for weight in inner)
