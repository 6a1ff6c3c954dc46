"""Mamba-2 (Dao and Gu, 2024): a state space whose every token sets its own time step."""

import functools

from keras import initializers, ops

from keras_llm.architecture import StateSpace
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

# In what follows there are G groups, each of R heads and C channels. x is [B, G, T, C], write and
# read are [B, G, T, N], log_decay is [B, G, T, R], and the state is [B, G, N, C].


def mamba_step(
    state: Tensor, x: Tensor, write: Tensor, read: Tensor, log_decay: Tensor
) -> tuple[Tensor, Tensor]:
    """The rule, for one token: fade the state, add `x` along `write`, and look along `read`."""
    state = state * _by_channel(ops.exp(log_decay), x.shape[-1]) + transposed(write) * x
    return state, read @ state


def mamba_chunks(
    state: Tensor, *inputs: Tensor, segment_starts: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The same rule for many tokens. Within a chunk it is attention without a softmax."""
    x, write, read = map(to_chunks, inputs[:3])
    channels, heads = inputs[0].shape[-1], inputs[3].shape[-1]
    from_start, to_end, between = decay_factors(inputs[3], segment_starts)
    from_start, to_end = _by_channel(from_start, channels), _by_channel(to_end, channels)

    def advance(state: Tensor, chunk: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        write, x, read, decay = chunk
        return state * decay + transposed(write) @ x, read @ state

    state, carried = backend.scan(
        advance, state, [write, x * to_end, read, from_start[..., -1:, :]]
    )

    scores = ops.reshape(read @ transposed(write), (-1, 1, CHUNK, CHUNK))
    between = ops.reshape(between, (-1, heads, CHUNK, CHUNK))
    own = from_heads(scores * between @ to_heads(ops.reshape(x, (-1, CHUNK, channels)), heads))
    return state, from_chunks(ops.reshape(own, ops.shape(x)) + carried * from_start, inputs[0])


def _by_channel(x: Tensor, channels: int) -> Tensor:
    """Repeat each head's number for its channels."""
    repeated = x[..., None] * ops.ones((channels // x.shape[-1],), "float32")
    return ops.reshape(repeated, (*ops.shape(x)[:-1], channels))


@register
class Mamba2(DialledLayer[StateSpace]):
    """Causal token mixing over `[batch, length, width]` whose memory does not grow with length.

    `Mamba2(num_heads=16, head_dim=64, state_dim=128)(x)`
    """

    dials_class = StateSpace
    site_name = "mamba"

    def build(self, input_shape: tuple[int, ...]) -> None:
        d, width, heads = self.dials, input_shape[-1], (self.dials.num_heads,)
        self.in_proj = self.dense("in_proj", width, sum(d.projections), d.bias)
        add_conv1d(self, d.conv_channels, d.conv_width, d.conv_bias)
        # As in the paper, steps start between 0.001 and 0.1, and rates between 1 and 16.
        self.dt_bias = self.add_weight(
            heads, initializers.RandomUniform(-6.9, -2.3), name="dt_bias"
        )
        self.A_log = self.add_weight(heads, initializers.RandomUniform(0.0, 2.8), name="A_log")
        self.D = self.add_weight(heads, "ones", name="D")
        self.norm = built(make_norm(d.grouped_norm, **self.options("norm")), d.channels)
        self.out_proj = self.dense("out_proj", d.channels, width, d.bias)

    def call(self, x: Tensor, context: ForwardContext | None = None) -> Tensor:
        d, shared = self.dials, self.dials.num_groups * self.dials.state_dim
        gate, mixed, step = split(self.in_proj(x), d.projections)
        context = context or ForwardContext()
        cache, starts = context.cache, starts_of_segments(context)
        mixed = ACTIVATIONS[d.activation](convolve(self, mixed, context))
        x, write, read = split(mixed, [d.channels, shared, shared])

        gate, step, dt_bias, log_rate, skip = (
            ops.cast(t, "float32") for t in (gate, step, self.dt_bias, self.A_log, self.D)
        )
        step = ops.softplus(step + dt_bias)
        if d.least_step or d.most_step:
            step = ops.clip(step, d.least_step, d.most_step or 1e30)
        step = context.site("mamba.step", step)
        if cache is None:
            state = ops.zeros((ops.shape(x)[0], *d.state_shape), "float32")
        else:  # no time passes during padding
            state = cache.get("state")
            step = ops.where(cache.is_real(x.shape[1])[..., None], step, 0.0)

        inputs = x * _by_channel(step, d.channels), write, read, -ops.exp(log_rate) * step
        in_chunks = functools.partial(mamba_chunks, segment_starts=starts)
        rule = mamba_step if x.shape[1] == 1 else in_chunks
        state, y = rule(state, *(to_heads(t, d.num_groups) for t in inputs))
        if cache is not None:
            cache.put("state", state)
        y = from_heads(y) + x * _by_channel(skip, d.channels)
        return self.out_proj(context.site("mamba.hidden", self.norm(y * ops.silu(gate))))
