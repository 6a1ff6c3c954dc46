"""The formats in which a matrix is stored in 16, 8 or 4 bits, and their arithmetic in NumPy."""

from keras_llm.packing.formats import BF16, BY_NAME, FORMATS, GROUP, MXFP4, Q4, Q8, Format, Part
from keras_llm.packing.rounding import Packed, pack, unpack

__all__ = [
    "BF16",
    "BY_NAME",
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
