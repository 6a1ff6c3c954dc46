"""The formats in which a matrix is stored in 16 bits or fewer, and their arithmetic in NumPy."""

from keras_llm.quantization.decoding import dequantize
from keras_llm.quantization.formats import (
    BF16,
    BY_NAME,
    F32,
    GROUP,
    MXFP4,
    Q4,
    Q8,
    ROUNDED,
    Format,
    Part,
    QuantizedRows,
)

__all__ = [
    "BF16",
    "BY_NAME",
    "F32",
    "GROUP",
    "MXFP4",
    "Q4",
    "Q8",
    "ROUNDED",
    "Format",
    "Part",
    "QuantizedRows",
    "dequantize",
]
