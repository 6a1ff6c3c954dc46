"""Sizes as people type them, and as they are printed."""

import numbers
import re
from decimal import Decimal

_BITS = {"float32": 32, "bfloat16": 16, "float16": 16, "float8": 8, "int8": 8, "int4": 4}
_SHORT = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "fp8": "float8"}
_NUMBER = r"(\d{1,3}(?:[,_]\d{3}){1,6}|\d{1,20}(?:\.\d{0,9})?|\.\d{1,9})"


def parse_dtype(name: str, what: str = "dtype", also: tuple[str, ...] = ()) -> str:
    dtype, known = _SHORT.get(str(name).lower(), str(name).lower()), (*_BITS, *also)
    if dtype not in known:
        raise ValueError(f"{what} is {name!r}, but must be one of {', '.join(known)}.")
    return dtype


def size_of(elements: int, dtype: str) -> int:
    return -(-elements * _BITS[dtype] // 8)


def parse_bytes(value: str | float, what: str) -> int:
    """`24GB` and `24g` are 24 * 10⁹ bytes; `24GiB` is 24 * 2³⁰. A rate may end in `/s`."""
    text = str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)
    match = re.fullmatch(rf"{_NUMBER}\s*(?:([kmgtp])(i?))?b?(?:/s|ps)?", text.strip().lower())
    if match and re.search(r"[KMGT]i?b(/s|ps)$", text.strip()):
        raise ValueError(f"{what} is {value!r}, which is in bits. Give bytes, as in 50GB/s.")
    size = 0
    if match:
        base = 1024 if match[3] else 1000
        size = int(_decimal(match[1]) * base ** " kmgtp".index(match[2] or " "))
    if not match or size < (1 if match[2] else 10**6):  # a bare 80 is not meant as bytes
        raise ValueError(f"{what} is {value!r}, but must be a size with a unit: 24GB or 24GiB.")
    return size


def parse_count(value: str | int, what: str, most: int = 2**30) -> int:
    """`32k` is 32,768, as it is wherever contexts are named."""
    match = re.fullmatch(rf"{_NUMBER}\s*([km]?)", str(value).strip().lower())
    count = _decimal(match[1]) * 1024 ** ["", "k", "m"].index(match[2]) if match else Decimal(0)
    if count % 1 or not 1 <= count <= most:
        raise ValueError(
            f"{what} is {value!r}, but must be a whole number from 1 to {most:,}, such as 8 or 32k."
        )
    return int(count)


def parse_rate(value: float, what: str) -> float:
    if not isinstance(value, numbers.Real) or not 0 < value < float("inf"):
        raise ValueError(f"{what} is {value!r}, but must be a number above 0.")
    return float(value)


def _decimal(digits: str) -> Decimal:
    return Decimal(digits.replace(",", ""))


def show_bytes(size: float) -> str:
    """Always in powers of 1,024."""
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if size >= 1024**power:
            return f"{size / 1024**power:,.2f} {unit}"
    return f"{size:.0f} B"


def show_count(count: float, units: tuple[str, ...] = ("K", "M", "B", "T")) -> str:
    for power, unit in reversed(list(enumerate(units, 1))):
        if count >= 0.9995 * 1000**power:
            return f"{count / 1000**power:.{3 if count < 999.5 * 1000**power else 6}g}{unit}"
    return f"{count:.0f}"
