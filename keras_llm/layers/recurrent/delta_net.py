"""Gated DeltaNet: linear attention with a fixed-size state."""

import functools

import numpy as np
from keras import initializers, ops

from keras_llm.architecture import DeltaNet
from keras_llm.architecture.convolution import CHUNK
from keras_llm.backends import Tensor, backend
from keras_llm.layers.base import (
    ACTIVATIONS,
    DialledLayer,
    built,
    from_heads,
    register,
    split,
    to_heads,
)
from keras_llm.layers.context import ForwardContext
from keras_llm.layers.norm import make_norm
from keras_llm.layers.recurrent.chunks import (
    decay_factors,
    from_chunks,
    starts_of_segments,
    to_chunks,
    transposed,
)
from keras_llm.layers.recurrent.convolution import add_conv1d, convolve

# In what follows, q and k are [B, H, T, K], v is [B, H, T, V], beta and log_decay are
# [B, H, T, 1], and the state is [B, H, K, V].


def delta_step(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor
) -> tuple[Tensor, Tensor]:
    """The rule, for one token: fade the state, then move what it holds for `k` towards `v`."""
    state = state * ops.exp(log_decay)
    correction = beta * (v - k @ state)
    state = state + transposed(k) * correction
    return state, q @ state


def delta_chunks(
    state: Tensor, *inputs: Tensor, segment_starts: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The same rule for many tokens: matrix products within a chunk, a loop only across chunks."""
    q, k, v, beta = map(to_chunks, inputs[:4])
    from_start, to_end, between = decay_factors(inputs[4], segment_starts)

    # A token's correction depends on the earlier ones in its chunk: a triangular system, whose
    # solution is `own - carried @ state` for whatever state the chunk starts from.
    inverse = _inverse_of_unit_lower(beta * k @ transposed(k) * between)
    own, carried = inverse @ (beta * v), inverse @ (beta * k * from_start)

    def advance(state: Tensor, chunk: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        own, carried, keys_at_end, decay = chunk
        return state * decay + keys_at_end @ (own - carried @ state), state

    keys_at_end, total = transposed(k * to_end), from_start[..., -1:, :]
    state, starts = backend.scan(advance, state, [own, carried, keys_at_end, total])
    y = q * from_start @ starts + (q @ transposed(k) * between) @ (own - carried @ starts)
    return state, from_chunks(y, like=inputs[2])


def _inverse_of_unit_lower(matrix: Tensor) -> Tensor:
    """`(I + L)⁻¹` for the part L of `matrix` below its diagonal, in blocks that double in size."""
    row, column = np.indices((CHUNK, CHUNK))
    inverse = ops.eye(CHUNK, dtype="float32")
    for level in range(CHUNK.bit_length() - 1):
        joins_two_blocks = backend.constant((row > column) & ((row ^ column) >> level == 1))
        inverse = inverse - inverse @ ops.where(joins_two_blocks, matrix, 0.0) @ inverse
    return inverse


def _unit(x: Tensor) -> Tensor:
    return x * ops.rsqrt(ops.sum(x * x, axis=-1, keepdims=True) + 1e-6)


@register
class GatedDeltaNet(DialledLayer[DeltaNet]):
    """Causal token mixing over `[batch, length, width]` whose memory does not grow with length."""

    dials_class = DeltaNet
    site_name = "delta_net"

    def build(self, input_shape: tuple[int, ...]) -> None:
        d, width = self.dials, input_shape[-1]
        heads = (d.num_value_heads,)
        self.in_proj = self.dense("in_proj", width, sum(d.projections.values()))
        add_conv1d(self, d.conv_channels, d.conv_width)
        self.dt_bias = self.add_weight(heads, "ones", name="dt_bias")
        self.A_log = self.add_weight(heads, initializers.RandomUniform(-2.0, 2.8), name="A_log")
        self.norm = built(make_norm(d.norm, **self.options("norm")), d.value_dim)
        self.out_proj = self.dense("out_proj", d.num_value_heads * d.value_dim, width)

    def call(self, x: Tensor, context: ForwardContext | None = None) -> Tensor:
        d, context = self.dials, context or ForwardContext()
        cache, starts = context.cache, starts_of_segments(context)
        qkv, gate, write, forget = split(self.in_proj(x), list(d.projections.values()))
        keys_width, values_width = d.num_key_heads * d.key_dim, d.num_value_heads * d.value_dim
        qkv = ACTIVATIONS[d.activation](convolve(self, qkv, context))
        q, k, v = split(qkv, [keys_width, keys_width, values_width])
        # On Torch, ops.repeat would wait for the device to learn its result's size.
        key_heads = (
            ops.arange(d.num_value_heads, dtype="int32") * d.num_key_heads // d.num_value_heads
        )
        q, k = (ops.take(_unit(to_heads(t, d.num_key_heads)), key_heads, axis=1) for t in (q, k))
        q, k = context.head_site("delta_net.query", q), context.head_site("delta_net.key", k)
        v = context.head_site("delta_net.value", to_heads(v, d.num_value_heads))

        write, forget, dt_bias, log_rate = (
            ops.cast(t, "float32") for t in (write, forget, self.dt_bias, self.A_log)
        )
        beta, log_decay = ops.sigmoid(write), -ops.exp(log_rate) * ops.softplus(forget + dt_bias)
        if cache is None:
            shape = (ops.shape(x)[0], d.num_value_heads, d.key_dim, d.value_dim)
            state = ops.zeros(shape, "float32")
        else:
            state = cache.get("state")
            real = cache.is_real(x.shape[1])[..., None]
            # Padding neither writes to the state nor fades it.
            beta, log_decay = ops.where(real, beta, 0.0), ops.where(real, log_decay, 0.0)

        beta, log_decay, gate = (to_heads(t, d.num_value_heads) for t in (beta, log_decay, gate))
        in_chunks = functools.partial(delta_chunks, segment_starts=starts)
        rule = delta_step if x.shape[1] == 1 else in_chunks
        state, y = rule(state, q * d.key_dim**-0.5, k, v, beta, log_decay)
        if cache is not None:
            cache.put("state", state)
        gate = ops.silu(gate) if d.gate_activation == "silu" else ops.sigmoid(gate)
        y = context.head_site("delta_net.heads", self.norm(y) * gate)
        return self.out_proj(from_heads(y))
