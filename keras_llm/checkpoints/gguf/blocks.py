"""The types of GGUF that stay quantized: from their blocks to our codes and fields, and back."""

import functools
from typing import Any, NamedTuple

import numpy as np

from keras_llm.quantization import formats
from keras_llm.quantization.bits import Move, code_places, runs
from keras_llm.quantization.formats import Format, QuantizedRows

TYPE_OF = {format: format.name.upper() for format in formats.GGUF_FORMATS}
TYPE_OF |= {formats.Q8: "Q8_0", formats.Q4: "Q4_0"}
KEPT = {name: format for format, name in TYPE_OF.items()}
_WITH_EVEN_SIGNS = (formats.IQ2_XXS, formats.IQ2_XS, formats.IQ3_XXS)  # which store 7 of each 8
_WITH_ODD_SCALES = (formats.IQ2_XXS, formats.IQ3_XXS, formats.IQ3_S)  # which leave out the last 1
_WITH_RAISED_SCALES = (formats.Q3_K, formats.IQ4_XS)  # by 32

# Where some numbers' bits lie in a run of their block, and where they lie in one of our arrays.
_Places = tuple[np.ndarray, np.ndarray]


class _Run(NamedTuple):
    """Consecutive bytes of a block. Once they are moved, they are these of our arrays in turn."""

    size: int
    names: tuple[str, ...]
    move: Move | None = None


def _moved(**arrays: _Places) -> _Run:
    theirs, ours, start = [], [], 0
    for source, target in arrays.values():
        theirs.append(source.ravel())
        ours.append(target.ravel() + start)
        start += 8 * (target.max() // 8 + 1)
    move = Move(np.concatenate(theirs), np.concatenate(ours))
    return _Run(int(move.source.max()) // 8 + 1, tuple(arrays), move)


def _codes(*planes: np.ndarray) -> _Run:
    """From the places of each code's lowest bits, and of any others."""
    theirs = np.hstack(planes)
    return _moved(codes=(theirs, code_places(theirs.shape[1], len(theirs))))


def _bytes(*planes: np.ndarray, shift: int = 0) -> _Places:
    """Numbers that each get a byte of ours."""
    theirs = np.hstack(planes)
    return theirs, runs(8 * np.arange(len(theirs)) + shift, theirs.shape[1])


def _grid_codes(indices: np.ndarray, signs: np.ndarray) -> _Places:
    """From where each index's low byte starts, and from the signs of each eight weights."""
    count, i = len(indices) // 8, np.arange(len(indices))  # in a group
    bits = count // 4 + 1
    own_indices = runs(32 * bits * (i // count) + 8 * (i % count), 8)
    in_group = code_places(1, 256).reshape(32, 8)[:, : signs.shape[1]] % 32
    own_signs = in_group + 32 * (np.arange(32)[:, None] // 4 * bits + bits - 1)
    theirs = np.concatenate([runs(indices, 8).ravel(), signs.ravel()])
    return theirs, np.concatenate([own_indices.ravel(), own_signs.ravel()])


def _six_bit_factors() -> _Run:
    """Eight scales and eight minimums. The later four of each have their top in others' bytes."""
    j, i = np.divmod(np.arange(8), 4)
    early = runs(32 * j + 8 * i, 6)
    late = np.hstack([runs(64 + 8 * i + 4 * j, 4), runs(32 * j + 8 * i + 6, 2)])
    scales, biases = (np.vstack([early[half], late[half]]) for half in (j == 0, j == 1))
    return _moved(scales=_bytes(scales), biases=_bytes(biases))


@functools.cache
def _layout(format: Format) -> list[_Run]:
    i, j, k, g = (np.arange(count) for count in (256, 16, 32, 8))  # weights, spans, eights, groups
    block_scale, both = _Run(2, ("block_scales",)), _Run(4, ("block_scales", "block_biases"))
    pairs, ones = 8 * (i // 128 * 32 + i % 32) + 2 * (i // 32 % 4), 8 * (i % 32) + i // 32
    match format.name:
        case "q2_k":
            scales, biases = ((runs(8 * j + shift, 4), runs(4 * j, 4)) for shift in (0, 4))
            return [_moved(scales=scales, biases=biases), _codes(runs(pairs, 2)), both]
        case "q3_k":
            low, high = runs(8 * (j % 8) + j // 8 * 4, 4), runs(64 + 8 * (j % 4) + j // 4 * 2, 2)
            planes = runs(256 + pairs, 2), runs(ones, 1)
            return [_codes(*planes), _moved(scales=_bytes(low, high)), block_scale]
        case "q4_k" | "q5_k":
            low = 256 * (format.bits - 4) + 8 * (i // 64 * 32 + i % 32) + 4 * (i // 32 % 2)
            return [both, _six_bit_factors(), _codes(runs(low, 4), runs(ones, format.bits - 4))]
        case "q6_k":
            low = 8 * (i // 128 * 64 + i % 64) + 4 * (i // 64 % 2)
            return [_codes(runs(low, 4), runs(1024 + pairs, 2)), _Run(16, ("scales",)), block_scale]
        case "iq4_xs":
            scales = _bytes(runs(16 + 4 * g, 4), runs(2 * g, 2))
            return [block_scale, _moved(scales=scales), _Run(128, ("codes",))]
        case "nvfp4":
            nibbles = 8 * (i // 16 * 8 + i % 8) + 4 * (i // 8 % 2)
            return [_Run(4, ("scales",)), _codes(runs(nibbles[:64], 4))]
        case "iq2_xxs":
            starts = 64 * (k // 4)
            codes = _grid_codes(starts + 8 * (k % 4), runs(starts + 32 + 7 * (k % 4), 7))
            return [block_scale, _moved(codes=codes, scales=_bytes(runs(64 * g + 60, 4), shift=1))]
        case "iq2_xs":
            codes, ninth = _grid_codes(16 * k, runs(16 * k + 9, 7)), (16 * k + 8, 2 * k)
            return [block_scale, _moved(codes=codes, high_bits=ninth), _Run(8, ("scales",))]
        case "iq2_s":
            codes = _grid_codes(8 * k, runs(256 + 8 * k, 8))
            return [block_scale, _moved(codes=codes), _Run(16, ("high_bits", "scales"))]
        case "iq3_xxs":
            codes = _grid_codes(8 * i[:64], runs(512 + 32 * (k // 4) + 7 * (k % 4), 7))
            return [block_scale, _moved(codes=codes, scales=_bytes(runs(540 + 32 * g, 4), shift=1))]
        case "iq3_s":
            codes, high = _grid_codes(8 * i[:64], runs(576 + 8 * k, 8)), runs(512 + 8 * g, 8)
            scales = _bytes(runs(4 * g, 4), shift=1)
            return [block_scale, _moved(codes=codes, high_bits=_bytes(high)), _moved(scales=scales)]
    fields = [_Run(field.itemsize, (field.name,)) for field in format.fields]
    if format.bits == 5:
        return [*fields, _codes(runs(32 + 8 * (k % 16) + 4 * (k // 16), 4), runs(k, 1))]
    return [*fields, _Run(format.code_bytes, ("codes",))]


def _dtypes(format: Format) -> dict[str, str]:
    return {"codes": format.code_dtype} | {field.name: field.dtype for field in format.fields}


def gguf_type(format: Format) -> Any:
    """The `gguf` package's name for it, or for floats."""
    import gguf

    return gguf.GGMLQuantizationType[TYPE_OF.get(format, format.name.upper())]


def block_size(format: Format) -> int:
    return 64 if format == formats.NVFP4 else format.block


def _sizes(format: Format) -> dict[str, int]:
    """The bytes that each of our arrays has for a block."""
    groups = block_size(format) // formats.GROUP
    sizes = {field.name: field.entries(groups) * field.itemsize for field in format.fields}
    return sizes | {"codes": groups * format.code_bytes}


def from_blocks(rows: np.ndarray, format: Format) -> QuantizedRows:
    """`rows` are [..., outputs, bytes]. A scale for a whole row is in no block, and becomes 1."""
    layout, lead, dtypes = _layout(format), rows.shape[:-1], _dtypes(format)
    blocks = rows.reshape(*lead, -1, sum(run.size for run in layout))
    found = {"row_scales": np.ones((*lead, 1), "float32")}
    for size, names, move in layout:
        own, blocks = blocks[..., :size], blocks[..., size:]
        ends = np.cumsum([_sizes(format)[name] for name in names[:-1]], dtype=int)
        for name, shares in zip(names, np.split(move(own) if move else own, ends, -1), strict=True):
            found[name] = _gathered(shares).view(dtypes[name]).reshape(*lead, -1)
    if "block_biases" in found:  # the K types take a minimum away, where we add a bias
        found["block_biases"] = -found["block_biases"]
    if format in _WITH_RAISED_SCALES:
        found["scales"] -= 32
    if format in _WITH_ODD_SCALES:
        found["scales"] |= 1
    if format in _WITH_EVEN_SIGNS:
        _complete_signs(found["codes"].view("uint32")[..., format.bits - 1 :: format.bits])
    return [found[name] for name in dtypes]


def _complete_signs(words: np.ndarray) -> None:
    """Eight signs are two neighbouring bits of each byte. The last makes their sum even."""
    odd = words ^ words >> 16
    odd ^= odd >> 8
    words |= ((odd ^ odd >> 1) & 0x55) << 25


def _gathered(shares: np.ndarray) -> np.ndarray:
    """Contiguous. NumPy copies a block's share much faster as one item than as a row of bytes."""
    return np.array(shares.view(f"V{shares.shape[-1]}"), order="C")


def to_blocks(quantized: QuantizedRows, format: Format) -> np.ndarray:
    """[..., outputs, blocks, bytes]"""
    arrays, sizes = dict(zip(_dtypes(format), quantized, strict=True)), _sizes(format)
    if "block_biases" in arrays:
        arrays["block_biases"] = -arrays["block_biases"]
    if format in _WITH_RAISED_SCALES:
        arrays["scales"] = arrays["scales"] + 32
    pieces, lead = [], quantized[0].shape[:-1]
    for _, names, move in _layout(format):
        own = (
            np.ascontiguousarray(arrays[n]).view("uint8").reshape(*lead, -1, sizes[n])
            for n in names
        )
        run = np.concatenate(list(own), axis=-1)
        pieces.append(move.back()(run) if move else run)
    return np.concatenate(pieces, axis=-1)
