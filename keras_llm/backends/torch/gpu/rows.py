"""Work on one row at a time. A kernel stands for several of Torch's, and reads views in place."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.overrides import wrap_torch_function
from triton.language import constexpr, tensor

_GATED_AT_ONCE = 512
_as_one_call = wrap_torch_function(lambda x, *_: (x,))  # for a recording


def _view(x: Tensor) -> tuple[Any, ...]:
    """A tensor of up to four axes, for `_load`."""
    x = x[(None,) * (4 - x.ndim)]
    return x, x.shape[1], x.shape[2], *x.stride()


@triton.jit
def _load(view: tl.tuple, channel: tensor, width: tensor) -> tensor:
    """From the row whose number is this program's, in float32."""
    x, heads, length, by_batch, by_head, by_token, by_channel = view
    row = tl.program_id(0).to(tl.int64)
    batch, head, token = row // length // heads, row // length % heads, row % length
    x += batch * by_batch + head * by_head + token * by_token
    return tl.load(x + channel * by_channel, channel < width, 0.0).to(tl.float32)


@triton.jit
def _store(y: tensor, values: tensor, channel: tensor, width: tensor) -> None:
    tl.store(y + tl.program_id(0).to(tl.int64) * width + channel, values, channel < width)


@triton.jit
def normalize(
    x: tl.tuple,
    weight: tensor,
    y: tensor,
    width: tensor,
    epsilon: tensor,
    PLUS: constexpr,
    CHANNELS: constexpr,
) -> None:
    channel = tl.arange(0, CHANNELS)
    row = _load(x, channel, width)
    weights = tl.load(weight + channel, channel < width).to(tl.float32) + PLUS
    _store(y, row * tl.rsqrt(tl.sum(row * row) / width + epsilon) * weights, channel, width)


@triton.jit
def turn(
    x: tl.tuple,
    cos: tl.tuple,
    sin: tl.tuple,
    y: tensor,
    width: tensor,
    INTERLEAVED: constexpr,
    CHANNELS: constexpr,
) -> None:
    channel = tl.arange(0, CHANNELS)
    partner = channel ^ 1 if INTERLEAVED else (channel + width // 2) % width
    rotated = _load(x, channel, width) * _load(cos, channel, width)
    _store(y, rotated + _load(x, partner, width) * _load(sin, channel, width), channel, width)


@triton.jit
def open_gate(
    x: tl.tuple, y: tensor, width: tensor, ACTIVATION: constexpr, CHANNELS: constexpr
) -> None:
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    gate, up = _load(x, channel, width), _load(x, width + channel, 2 * width)
    if ACTIVATION == "silu":
        share = tl.sigmoid(gate)
    else:  # (1 + tanh(z)) / 2 is sigmoid(2 z)
        share = tl.sigmoid(2 * 0.7978845608028654 * (gate + 0.044715 * gate * gate * gate))
    _store(y, gate * share * up, channel, width)


@triton.jit
def scatter(x: tl.tuple, rows: tensor, y: tensor, width: tensor, CHANNELS: constexpr) -> None:
    channel = tl.arange(0, CHANNELS)
    y += tl.load(rows + tl.program_id(0)) * width
    tl.store(y + channel, _load(x, channel, width), channel < width)


@_as_one_call
def rms_norm(x: Tensor, weight: Tensor, epsilon: float, plus_one: bool) -> Tensor:
    y, channels = x.new_empty(x.shape), triton.next_power_of_2(width := x.shape[-1])
    operands = _view(x), weight, y, width, float(epsilon), int(plus_one), channels
    normalize[(x.numel() // width,)](*operands, num_warps=min(max(channels // 256, 1), 16))
    return y


@_as_one_call
def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    y, channels = x.new_empty(x.shape), triton.next_power_of_2(width := x.shape[-1])
    views = map(_view, torch.broadcast_tensors(x, cos, sin))
    turn[(x.numel() // width,)](*views, y, width, interleaved, channels, num_warps=1)
    return y


@_as_one_call
def gate(x: Tensor, activation: str) -> Tensor:
    y = x.new_empty((*x.shape[:-1], width := x.shape[-1] // 2))
    grid = y.numel() // width, triton.cdiv(width, _GATED_AT_ONCE)
    open_gate[grid](_view(x), y, width, activation, _GATED_AT_ONCE)
    return y


@_as_one_call
def put_(pool: Tensor, rows: Tensor, x: Tensor) -> Tensor:
    """`pool.view(-1, width)[rows] = x`"""
    channels = triton.next_power_of_2(width := x.shape[-1])
    scatter[(rows.numel(),)](_view(x), rows, pool, width, channels, num_warps=1)
    return pool
