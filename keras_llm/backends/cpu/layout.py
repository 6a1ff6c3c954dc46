"""What the kernels and their callers agree on: the shapes of panels, scratch and the pool."""

from dataclasses import replace
from enum import IntEnum

from keras_llm.quantization import BF16, BY_NAME, GROUP, MXFP4, Format

# A quantized matrix lies in panels of 16 outputs. A cache line of a panel holds the same four bytes
# of each of those rows, so a product reads memory in order and never sums across a vector.
PANEL, WORD = 16, 4
LINE = PANEL * WORD
WIDEST_TILE = 4  # panels read side by side. One stream alone gets two thirds of the bandwidth.

BLOCK = 32  # the tokens in a block of the KV cache
QUERIES = 32  # in a task of a prompt's attention
# What an array of keys or values holds, by its own dtype.
CACHE_DTYPES = {"float32": "float32", "float16": "float16", "int16": "bfloat16", "int8": "q8"}
WIDEST_HEAD = 640
NOTES = 16  # floats that end a query's record of a segment: a line, of which two are used
STRIP = 8  # the rows of a float matrix, or the slots of a cache, that are read together
DIGIT_BITS = 11  # that one pass of a radix sort orders by

MOST_ARGUMENTS, MOST_BUFFERS = 16, 64  # of a kernel, and of a call
MOST_FIELDS = 4  # of a format

# bfloat16 weights whose inputs are rounded to bfloat16 too, for each kind of instruction.
BF16_DOT, BF16_AMX = (replace(BF16, name=name) for name in ("bf16_dot", "bf16_amx"))
MULTIPLIED = BY_NAME | {format.name: format for format in (BF16_DOT, BF16_AMX)}


class Pool(IntEnum):
    """The 64-bit words of the pool's state. Those that threads contend for have a line each."""

    RUN, ACQUIRE, RELEASE, YIELD, WORKERS = range(5)
    BUSY, LEFT, DONE = 16, 32, 48
    KERNEL, TASKS, ARGUMENTS = 33, 34, 35
    KERNELS = 64  # the address of each that is loaded
    SLEEPERS = 256  # for each worker: whether it sleeps, and its lock


ENTRY = "keras_llm_entry"
POOL_SYMBOL = "keras_llm_pool"


def rounds_inputs(format: Format) -> bool:
    """Codes are multiplied as integers, but for MXFP4's: in gpt-oss, those are the original."""
    return format != MXFP4 if format.scales else format in (BF16_DOT, BF16_AMX)


def input_bytes(format: Format) -> int:
    """Of a group of inputs, as `format` multiplies them.

    Integers have 16 bits for codes of 8, and else 8. That adds little to the codes' own error.
    After them come their scale, and a sum for each span.
    """
    if not rounds_inputs(format):
        return GROUP * 4
    if not format.scales:
        return GROUP * 2
    return GROUP * (2 if format.bits == 8 else 1) + WORD * (1 + GROUP // format.span)
