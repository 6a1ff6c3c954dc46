"""A kernel's first use in a process: it is built, and tried on a small case against NumPy.

Where that fails, one warning says so, and the reference implementation runs in its place.
"""

import functools
from collections.abc import Iterator

import ml_dtypes
import numpy as np

from keras_llm.backends.cpu import calls, panels
from keras_llm.backends.cpu.calls import Call
from keras_llm.backends.cpu.layout import BLOCK, MULTIPLIED, QUERIES
from keras_llm.backends.cpu.runtime import runtime
from keras_llm.backends.fallback import warn_of_fallback
from keras_llm.quantization import MXFP4, Part, dequantize
from keras_llm.quantization.formats import groups_in

POOL = "pool"
Cases = Iterator[tuple[np.ndarray, np.ndarray]]  # what a kernel gave, and what it should have


def usable(call: Call) -> bool:
    return passes_self_check(POOL) and all(passes_self_check(stage.kernel) for stage in call.stages)


@functools.cache
def passes_self_check(kernel: str) -> bool:
    if kernel != POOL and not passes_self_check(POOL):
        return False
    try:
        for found, expected in _CHECKS[kernel.partition(".")[0]](kernel):
            if not np.abs(found - expected).max() <= 1e-3 * np.abs(expected).max():
                raise ArithmeticError("its result is wrong")
    except Exception as error:  # Numba and LLVM raise many kinds
        what = "The CPU kernels" if kernel == POOL else f"The CPU kernel {kernel}"
        warn_of_fallback(what, error)
        return False
    return True


def _normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).normal(size=shape).astype("float32")


def _run(call: Call | None, *operands: np.ndarray) -> np.ndarray:
    assert call
    results = [np.zeros(*each) for each in call.results]
    call.run(*map(np.ascontiguousarray, operands), *results)
    return results[0]


def _pool(kernel: str) -> Cases:
    runtime().load("pool.handle")
    Call(()).run()
    yield from ()


def _products(kernel: str) -> Cases:
    """Inputs of -1, 0 and 1 lose nothing when they are rounded."""
    format, random, inputs = MULTIPLIED[kernel.rpartition(".")[2]], np.random.default_rng(0), 256
    codes = random.integers(256, size=(32, inputs * format.bits // 8), dtype="uint8")
    rows = [codes.view(format.code_dtype) if format.scales else _normal(32, inputs)]
    rows[0] = rows[0].astype(format.code_dtype)
    for field in format.fields:
        low = 120 if format == MXFP4 else 1  # its scales are exponents
        shape = 32, field.entries(groups_in(inputs))
        rows.append(random.integers(low, low + 8, shape).astype(field.dtype))
    for count in (1, 17):  # a token's code, and a prompt's
        x = np.sign(_normal(count, inputs).round())
        call = calls.multiply((Part(format, 32),), (count,), groups_in(inputs), False)
        yield _run(call, x, *panels.to_panels(rows)), x @ dequantize(rows, format, inputs).T


def _floats(kernel: str) -> Cases:
    x, stack = _normal(5 if kernel == "floats.in_tiles" else 2, 64), _normal(2, 64, 64)
    if kernel == "floats.by_expert":
        found = _run(calls.multiply_stacked_floats(2, 64, 64), x, stack, np.array([1, 1], "int32"))
    else:
        transposed = kernel == "floats.by_outputs"
        call = calls.multiply_floats((len(x),), 64, 64, transposed)
        found = _run(call, x, stack[1] if transposed else stack[1].T)
    yield found, x @ stack[1].T


def _rows(kernel: str) -> Cases:
    x, (a, b) = _normal(1, 1, 2, 128), _normal(2, 1, 1, 2, 128)
    first, second = np.split(x, 2, axis=-1)
    if kernel == "rows.rms_norm":
        expected = x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True)) * a[0, 0, 0]
        yield _run(calls.rms_norm(x.shape, 0, 0.0), x, a), expected
    elif kernel == "rows.gate":
        yield _run(calls.gate(x.shape, "silu"), x), first / (1 + np.exp(-first)) * second
    else:
        expected = x * a + np.concatenate([second, first], axis=-1) * b
        yield _run(calls.rotate(x.shape, x.shape), x, a, b), expected


def _attention(kernel: str) -> Cases:
    """One head over one block, of whole numbers that every dtype of the cache holds."""
    way, function, dtype = (*kernel.split("."), "")[:3]
    if function != "attend":  # it joins the segments, and is tried with them
        return
    query = _normal(1, 1, QUERIES if way == "flash" else 1, 32)
    keys, values = both = _normal(2, 1, 1, BLOCK, 32).round()
    stored = both.astype({"q8": "int8", "bfloat16": ml_dtypes.bfloat16}.get(dtype, dtype))
    if dtype == "q8":  # a scale of 2 ** 0 follows each 32
        stored = np.pad(stored, [*[(0, 0)] * 4, (0, 1)])
    bounds = np.array([[[0], [BLOCK - 1]]], "int32").repeat(query.shape[2], axis=2)
    call = calls.attend(query.shape, (1, 1, BLOCK), dtype, 0.25, 0, False)
    weights = np.exp(0.25 * query @ keys.swapaxes(2, 3))
    expected = weights / weights.sum(axis=-1, keepdims=True) @ values
    yield _run(call, query, *stored, np.array([[0]], "int32"), bounds), expected


def _logits(kernel: str) -> Cases:
    count, logits = 8 if kernel == "logits.likeliest" else 512, _normal(1, 1024)
    changes = np.array([[1]], "float32"), 0 * logits, np.zeros(logits.shape, bool), 0 * logits
    found = _run(calls.likeliest(1, 1024, count), logits, *changes)
    yield found[0, count:], np.argsort(-logits[0])[:count]


def _low_rank(kernel: str) -> Cases:
    dtype, x, y = kernel.rpartition(".")[2], _normal(1, 1, 32), _normal(1, 1, 16)
    a, b = _normal(8, 1, 32).astype(dtype), _normal(8, 16).astype(dtype)
    found = _run(
        calls.add_low_rank(x.shape, (16,), 8, dtype), y, x, a, b, np.array([[0, 8]], "int32")
    )
    yield found, y + x @ a[:, 0].T @ b


_CHECKS = {
    POOL: _pool,
    "products": _products,
    "floats": _floats,
    "rows": _rows,
    "segments": _attention,
    "flash": _attention,
    "logits": _logits,
    "low_rank": _low_rank,
}
