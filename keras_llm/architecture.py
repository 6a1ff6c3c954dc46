"""The dials of a decoder. A family sets them; the layers and the weight table read them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]
# The arrays that a layer keeps for one sequence. One named "state" is always float32.
Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Norm:
    """A normalisation over the last axis.

    Attributes:
        epsilon: Added to the mean square before the root.
        scale: How the learned weight `w` acts: `"weight"` multiplies by `w`, `"one_plus_weight"`
            by `1 + w`, and `"none"` has no weight.
        kind: `"rms"`, or `"layer"`, which also subtracts the mean and adds a bias.
    """

    epsilon: float = 1e-6
    scale: Literal["weight", "one_plus_weight", "none"] = "weight"
    kind: Literal["rms", "layer"] = "rms"


@dataclass(frozen=True)
class Rope:
    """Rotary position embedding: pair `i` of `d` channels turns `theta^(-2i/d)` per position.

    Attributes:
        theta: The base of the frequencies.
        kind: Which frequencies are divided by `factor` to stretch the context: none
            (`"default"`), all (`"linear"`), or the slow ones (`"llama3"`, `"yarn"`).
            `"proportional"` is linear, with `fraction` applied to the frequencies.
        factor: The stretch.
        fraction: The share of a head's channels that turn.
        interleaved: Pair neighbouring channels, instead of channel `i` with `i + d/2`.
        original_context: The context before stretching.
        slow_turns: A pair that turns fewer times than this in `original_context` is stretched.
        fast_turns: One that turns more often than this is kept. Those between are blended.
        truncate: Round YaRN's bounds outwards to whole pairs.
        amplitude: Multiplies the cosine and the sine.
    """

    theta: float = 10_000.0
    kind: Literal["default", "linear", "llama3", "yarn", "proportional"] = "default"
    factor: float = 1.0
    fraction: float = 1.0
    interleaved: bool = False
    original_context: int = 8192
    slow_turns: float = 1.0
    fast_turns: float = 32.0
    truncate: bool = True
    amplitude: float = 1.0

    def channels(self, head_dim: int) -> int:
        """How many leading channels of a head are paired up."""
        return head_dim if self.kind == "proportional" else int(head_dim * self.fraction)


@dataclass(frozen=True)
class Attention:
    """Causal attention in which groups of query heads share one key and value head.

    Attributes:
        num_heads: Query heads.
        num_kv_heads: Key and value heads. It divides `num_heads`.
        head_dim: Channels in a head.
        rope: The position encoding, or None for none.
        window: A token sees this many tokens, itself included. None sees them all.
        scale: Multiplies the scores. None means `head_dim ** -0.5`.
        soft_cap: Scores become `soft_cap * tanh(scores / soft_cap)`.
        qkv_bias: The query, key and value projections have a bias.
        output_bias: The output projection has one.
        qk_norm: Normalises each query and key head before RoPE.
        value_norm: Normalises each value head.
        output_gate: The query projection also yields a sigmoid gate for each head's output.
        values: `"projected"` from the input; `"keys"` reuses the key projection; `"borrowed"`
            takes keys and values from an earlier layer.
        query_growth: Queries grow by `1 + query_growth * ln(1 + position // original_context)`.
        dropout: The rate on the attention weights, in training.
    """

    num_heads: int
    num_kv_heads: int
    head_dim: int
    rope: Rope | None = Rope()
    window: int | None = None
    scale: float | None = None
    soft_cap: float | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: Norm | None = None
    value_norm: Norm | None = None
    output_gate: bool = False
    values: Literal["projected", "keys", "borrowed"] = "projected"
    query_growth: float = 0.0
    dropout: float = 0.0

    def __post_init__(self) -> None:
        if self.num_heads % self.num_kv_heads:
            raise ValueError(
                f"num_attention_heads ({self.num_heads}) must be a multiple of "
                f"num_key_value_heads ({self.num_kv_heads})."
            )
        if self.rope and self.rope.channels(self.head_dim) % 2:
            raise ValueError(
                f"RoPE turns pairs of channels, but head_dim ({self.head_dim}) gives it "
                f"{self.rope.channels(self.head_dim)}, an odd number."
            )

    @property
    def projections(self) -> dict[str, int]:
        """The widths of the projections that lie side by side in one kernel."""
        query = self.num_heads * self.head_dim * (2 if self.output_gate else 1)
        key = self.num_kv_heads * self.head_dim
        return {
            "projected": {"q_proj": query, "k_proj": key, "v_proj": key},
            "keys": {"q_proj": query, "k_proj": key},
            "borrowed": {"q_proj": query},
        }[self.values]

    def cache_shapes(self, tokens: int) -> Shapes:
        shape = (self.num_kv_heads, min(tokens, self.window or tokens), self.head_dim)
        return {} if self.values == "borrowed" else {"keys": shape, "values": shape}


@dataclass(frozen=True)
class Latent:
    """Causal attention whose keys and values all come from one small latent per token.

    Attributes:
        num_heads: Query heads.
        kv_rank: The width of the latent.
        content_dim: Channels of a query or key head that RoPE leaves alone.
        rope_dim: Channels that it turns. All heads share this part of the key.
        value_dim: Channels of a value head.
        query_rank: The width of the queries' own bottleneck, or None for none.
        rope: The position encoding.
        scale: Multiplies the scores. None means `(content_dim + rope_dim) ** -0.5`.
        bias: The two down-projections and the output projection have a bias.
        dropout: The rate on the attention weights, in training.
    """

    num_heads: int
    kv_rank: int
    content_dim: int
    rope_dim: int
    value_dim: int
    query_rank: int | None = None
    rope: Rope = Rope(interleaved=True)
    scale: float | None = None
    bias: bool = False
    dropout: float = 0.0

    def __post_init__(self) -> None:
        if self.rope_dim % 2:
            raise ValueError(f"qk_rope_head_dim ({self.rope_dim}) must be even.")

    def cache_shapes(self, tokens: int) -> Shapes:
        return {"latents": (1, tokens, self.kv_rank + self.rope_dim)}


@dataclass(frozen=True)
class DeltaNet:
    """Linear attention: each head keeps a matrix that maps keys to values, and edits it.

    Attributes:
        num_key_heads: Query and key heads. It divides `num_value_heads`.
        num_value_heads: Value heads, each with a state of its own.
        key_dim: Channels of a query or key head.
        value_dim: Channels of a value head.
        conv_width: Tokens seen by the causal convolution over queries, keys and values.
        activation: Follows the convolution.
        norm: Normalises each head's output.
    """

    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int = 4
    activation: Activation = "silu"
    norm: Norm = Norm()

    def __post_init__(self) -> None:
        if self.num_value_heads % self.num_key_heads:
            raise ValueError(
                f"linear_num_value_heads ({self.num_value_heads}) must be a multiple of "
                f"linear_num_key_heads ({self.num_key_heads})."
            )

    @property
    def conv_channels(self) -> int:
        return 2 * self.num_key_heads * self.key_dim + self.num_value_heads * self.value_dim

    @property
    def projections(self) -> dict[str, int]:
        """The widths of the projections that lie side by side in one kernel."""
        return {
            "in_proj_qkv": self.conv_channels,
            "in_proj_z": self.num_value_heads * self.value_dim,
            "in_proj_b": self.num_value_heads,
            "in_proj_a": self.num_value_heads,
        }

    def cache_shapes(self, tokens: int) -> Shapes:
        return {
            "recent": (self.conv_width - 1, self.conv_channels),
            "state": (self.num_value_heads, self.key_dim, self.value_dim),
        }


@dataclass(frozen=True)
class FeedForward:
    """A two-layer MLP.

    Attributes:
        width: The width between the two layers.
        activation: `"silu"`, `"gelu"` (exact), `"gelu_tanh"` or `"relu"`.
        bias: Every projection has a bias.
    """

    width: int
    activation: Activation = "silu"
    bias: bool = False


@dataclass(frozen=True)
class GatedFeedForward(FeedForward):
    """An MLP whose activated gate multiplies a second projection: SwiGLU or GeGLU."""


@dataclass(frozen=True)
class Experts:
    """Many gated MLPs, of which a router picks a few for each token.

    Attributes:
        num_experts: How many there are.
        top_k: How many a token uses.
        width: The inner width of each.
        activation: That of each expert's gate.
        scoring: How the router's logits become scores.
        normalize: The chosen scores are divided by their sum.
        scale: Then they are multiplied by this.
        learned_scales: And by a learned number for each expert.
        groups: `(kept, total)`: the experts form `total` groups, and a token chooses within its
            best `kept`. An untrained bias steers that choice. None chooses among all.
        shared_width: The width of an MLP that every token also passes through, or 0.
        shared_gate: A sigmoid of the input scales that MLP's output.
    """

    num_experts: int
    top_k: int
    width: int
    activation: Activation = "silu"
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalize: bool = True
    scale: float = 1.0
    learned_scales: bool = False
    groups: tuple[int, int] | None = None
    shared_width: int = 0
    shared_gate: bool = False

    def __post_init__(self) -> None:
        kept, total = self.groups or (1, 1)
        if self.groups and (self.num_experts % total or self.num_experts < 2 * total):
            raise ValueError(
                f"n_group ({total}) must split the {self.num_experts} experts into equal groups "
                "of at least 2."
            )
        if kept > total:
            raise ValueError(f"topk_group ({kept}) exceeds n_group ({total}).")
        if self.top_k > (available := self.num_experts // total * kept):
            raise ValueError(
                f"num_experts_per_tok ({self.top_k}) exceeds the {available} experts on offer."
            )


@dataclass(frozen=True)
class DenseAndExperts:
    """A dense MLP and routed experts side by side, each between norms of its own."""

    dense: GatedFeedForward
    experts: Experts
    norm: Norm = Norm()


@dataclass(frozen=True)
class PerLayerInputs:
    """A second, narrow embedding of each token for every block."""

    vocab_size: int
    width: int
    activation: Activation = "gelu_tanh"
    norm: Norm = Norm()


@dataclass(frozen=True)
class Block:
    """Attention, then an MLP, each added to the residual stream.

    Attributes:
        attention: What mixes tokens.
        mlp: What mixes channels.
        output_norms: The outputs of both are normalised too, not only their inputs.
        output_scalar: A stored number multiplies the block's output.
        borrows_from: The index of the block whose keys and values this one reads.
        dropout: The rate on both outputs, in training.
    """

    attention: Attention | Latent | DeltaNet
    mlp: FeedForward | Experts | DenseAndExperts
    output_norms: bool = False
    output_scalar: bool = False
    borrows_from: int | None = None
    dropout: float = 0.0


@dataclass(frozen=True)
class Architecture:
    """A whole decoder.

    Attributes:
        vocab_size: Rows of the embedding.
        hidden_size: The width of the residual stream.
        context: The most tokens that a sequence may have.
        blocks: One entry for each layer.
        norm: The norm inside the blocks and after them.
        tied: The output head reuses the embedding.
        embedding_scale: Multiplies the embeddings.
        learned_positions: A learned vector for each position is added to them.
        embedding_dropout: The rate on them, in training.
        per_layer_inputs: A further embedding for each block.
        logit_soft_cap: Logits become `cap * tanh(logits / cap)`.
        initializer_range: The standard deviation of fresh weights.
    """

    vocab_size: int
    hidden_size: int
    context: int
    blocks: tuple[Block, ...]
    norm: Norm = Norm()
    tied: bool = False
    embedding_scale: float = 1.0
    learned_positions: bool = False
    embedding_dropout: float = 0.0
    per_layer_inputs: PerLayerInputs | None = None
    logit_soft_cap: float | None = None
    initializer_range: float = 0.02
