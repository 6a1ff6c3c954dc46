"""The formats in which a matrix is stored in 16 bits or fewer, and their arithmetic in NumPy."""

from keras_llm.packing.formats import (
    BF16,
    BY_NAME,
    F32,
    FORMATS,
    GROUP,
    MXFP4,
    Q4,
    Q8,
    Format,
    Packed,
    Part,
)
from keras_llm.packing.rounding import pack, unpack

__all__ = [
    "BF16",
    "BY_NAME",
    "F32",
    "FORMATS",
    "GROUP",
    "MXFP4",
    "Q4",
    "Q8",
    "Format",
    "Packed",
    "Part",
    "pack",
    "unpack",
]
