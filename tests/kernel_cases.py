"""Inputs and references that the kernels of the CPU and of the GPU are both held to."""

import numpy as np
from hypothesis import strategies as st
from keras import ops

from helpers import assert_close
from keras_llm.architecture import Kept
from keras_llm.backends import backend
from keras_llm.generation.cache.formats import decode, encode
from keras_llm.generation.cache.layout import PoolArray, blocks_for
from keras_llm.generation.cache.paged import PagedCache, PagedKV, Rows
from keras_llm.layers.attention import causal_attention
from keras_llm.layers.context import ForwardContext
from keras_llm.layers.storage.quantized import QuantizedMatrix
from keras_llm.quantization import GROUP, MXFP4
from keras_llm.quantization.stored import StoredPart


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype("float32")


def drawn(format, shape, random):
    """Any codes, with fields of the sizes that a checkpoint's have."""
    *lead, inputs = shape
    if not format.scales:
        return [normal(*shape)]
    codes = random.integers(256, size=(*lead, inputs * format.bits // 8), dtype="uint8")
    bounds = {"uint8": (100, 140) if format == MXFP4 else (0, 256), "int8": (-128, 128)}
    bounds["int16"], groups = (-8, 17), inputs // GROUP
    fields = [
        random.uniform(*bounds.get(f.dtype, (-1, 1)), (*lead, f.entries(groups))).astype(f.dtype)
        for f in format.fields
    ]
    return [codes.view(format.code_dtype), *fields]


def taken(parts, inputs, stack=()):
    random, matrix = np.random.default_rng(inputs), QuantizedMatrix("matrix")

    def stored(format, outputs, reordered):
        arrays = drawn(format, (4, outputs, inputs), random)
        orders = [random.permutation(inputs) for _ in range(4)]
        return StoredPart(
            format,
            outputs,
            lambda index, start, stop: [array[index, start:stop] for array in arrays],
            orders.__getitem__ if reordered else None,
        )

    matrix.allocate(parts, inputs, stack)
    matrix.take([stored(*part) for part in parts])
    return matrix


def paged_cases(widths, dtypes):
    sizes = {
        "batch": st.integers(1, 3),
        "kv_heads": st.integers(1, 3),
        "group": st.integers(1, 5),
        "length": st.sampled_from([1, 1, 2, 7, 31, 32, 96]),
        "longest": st.integers(100, 800),
        "width": st.sampled_from(widths),
        "window": st.sampled_from([None, 1, 5, 300]),
        "chunked": st.booleans(),
        "cap": st.sampled_from([None, 2.0]),
        "has_sinks": st.booleans(),
        "dtype": st.sampled_from(dtypes),
    }
    return st.fixed_dictionaries(sizes)


def check_paged_attention(
    run, batch, kv_heads, group, length, longest, width, window, chunked, cap, has_sinks, dtype
):
    """Blocks lie in any order, and all that no token has filled is NaN."""
    random, listed = np.random.default_rng(longest), blocks_for(longest)
    start = random.integers(longest - length + 1, size=batch, dtype="int32")
    count = random.integers(1, length + 1, size=batch, dtype="int32")
    is_filled = np.arange(32 * listed)[:, None] < (start + count)[:, None, None, None]
    both = np.where(is_filled, normal(2, batch, kv_heads, 32 * listed, width), np.nan)
    stored = backend.to_numpy(encode(ops.convert_to_tensor(both), dtype))
    order = random.permutation(batch * listed).astype("int32")
    pools = stored.reshape(2, batch, kv_heads, listed, 32, -1).swapaxes(2, 3)
    pools = pools.reshape(2, batch * listed, kv_heads, 32, -1)[:, np.argsort(order)]
    firsts = np.maximum(start - (window or longest) + 1, 0) // 32
    tables = np.array([[*map(np.roll, order.reshape(batch, -1), -firsts)]])
    query, sinks = normal(batch, kv_heads * group, length, width), 4 * normal(kv_heads * group)
    placed = dict.fromkeys(
        ("keys", "values"), PoolArray(Kept((kv_heads, None, width), "", window), 0, dtype)
    )
    positions = start[:, None] + np.arange(length, dtype="int32")

    def attention(query, sinks, positions, keys, values, *rows):
        cache = PagedCache({"keys": keys, "values": values}, placed, "float32", Rows(*rows))
        past, context = PagedKV(cache, length=length), ForwardContext(positions)
        rarer = window, chunked, cap, sinks if has_sinks else None
        return causal_attention(query, past, context, width**-0.5, *rarer)

    inputs = query, sinks, positions, *pools, start, count, tables
    results = run(attention, *inputs)

    # The same in NumPy, from the stored numbers.
    floats = ops.cast(decode(ops.convert_to_tensor(stored), width), "float32")
    keys, values = np.where(is_filled, backend.to_numpy(floats), 0.0).repeat(group, axis=2)
    scores = query.astype("float64") @ keys.swapaxes(2, 3) * width**-0.5
    ages = positions[:, None, :, None] - np.arange(32 * listed)
    oldest = positions[:, None, :, None] % window if window and chunked else (window or longest) - 1
    weights = np.exp(cap * np.tanh(scores / cap) if cap else scores) * (
        (ages >= 0) & (ages <= oldest)
    )
    totals = weights.sum(-1, keepdims=True) + has_sinks * np.exp(sinks)[:, None, None]
    is_real = np.arange(length) < count[:, None]
    for result in results:
        assert np.isfinite(result).all()
        assert_close(
            *(y.swapaxes(1, 2)[is_real] for y in (result, weights / totals @ values)), 1e-5
        )
