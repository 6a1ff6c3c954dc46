"""compressed-tensors: integers, bit-packed or not, and FP8. Activations stay in floats here."""

import numpy as np

from keras_llm.checkpoints.quantized.coded import (
    FLOATS,
    Rows,
    Tensors,
    coded,
    expect,
    numbers_in,
    pop_companion,
    words_for,
)
from keras_llm.checkpoints.tensors import SCALE_SUFFIX, Stored
from keras_llm.utils.fields import Config

_FORMATS = [f"{kind}-quantized" for kind in ("pack", "int", "float", "naive")]
_FORMATS += ["mixed-precision", "dense"]
_OF_ACTIVATIONS = (
    *(f".{kind}_{what}" for kind in ("input", "output") for what in ("scale", "zero_point")),
    *(f".{kind}_{what}" for kind in "qkv" for what in ("scale", "zero_point")),
)


def schemes(settings: Config) -> list[Config]:
    """How each group of layers has its weights quantized."""
    groups = Config(settings.section("config_groups"), {}, f"{settings.prefix}config_groups.")
    each = [Config(groups.section(name), {}, f"{groups.prefix}{name}.") for name in groups.fields]
    for group in each:
        group.choice("format", [None, *_FORMATS])
    return [Config(one.section("weights"), {}, f"{one.prefix}weights.") for one in each]


def check(settings: Config) -> None:
    settings.choice("format", _FORMATS)
    settings.choice("transform_config", [None, {}])
    sparsity = Config(settings.section("sparsity_config"), {}, f"{settings.prefix}sparsity_config.")
    sparsity.choice("format", [None, "dense"])
    for scheme in schemes(settings):
        scheme.choice("num_bits", [None, *range(1, 9)])
        if scheme.get("group_size") != -1:
            scheme.optional_count("group_size")


def read(tensors: Tensors, settings: Config) -> Tensors:
    tensors = {name: one for name, one in tensors.items() if not name.endswith(_OF_ACTIVATIONS)}
    known = schemes(settings)
    for name in [name.removesuffix("_scale") for name in tensors if name.endswith(".weight_scale")]:
        stored = tensors.pop(f"{name}_packed", None) or tensors.get(name)
        if stored and stored.dtype.startswith("F8"):
            tensors[name + SCALE_SUFFIX] = tensors.pop(f"{name}_scale")
        elif stored:
            tensors[name] = _of_integers(tensors, name, stored, known)
    return tensors


def _of_integers(tensors: Tensors, name: str, stored: Stored, known: list[Config]) -> Stored:
    """Codes and zeros are signed. Bit-packed ones have half their range added."""
    scales, zeros = tensors.pop(f"{name}_scale"), tensors.pop(f"{name}_zero_point", None)
    is_packed, shape, bits = stored.name.endswith("_packed"), stored.shape, 8
    if is_packed:
        sizes = expect(pop_companion(tensors, stored, f"{name}_shape", 1), ["I64", "I32"], (2,))
        shape, widths = tuple(sizes.read().tolist()), [s.get("num_bits") or 4 for s in known] or [4]
        bits = next((b for b in widths if (words_for(shape[1], b),) == stored.shape[1:]), widths[0])
        expect(stored, ["I32"], (shape[0], words_for(shape[1], bits)))
    outputs, inputs = shape if is_packed else expect(stored, ["I8"], (*shape, 1, 1)[:2]).shape
    count, is_one = scales.shape[-1] if scales.shape else 1, scales.shape in ((), (1,))
    sizes_known = (s.get("group_size") or -1 for s in known)
    size = next((n for n in sizes_known if n > 0 and -(-inputs // n) == count), None)
    size = size or -(-inputs // max(count, 1))
    if not is_one or scales.dtype not in FLOATS:
        expect(scales, FLOATS, (outputs, -(-inputs // size)))
    if zeros and zeros.dtype == "I32":
        expect(zeros, ["I32"], (words_for(outputs, bits), count))
    elif zeros:
        expect(zeros, ["I8"], scales.shape)

    def rows_of(tensor: Stored, start: int, stop: int) -> np.ndarray:
        return (
            np.full((stop - start, 1), tensor.read()) if is_one else tensor.read_rows(start, stop)
        )

    def decode(start: int, stop: int) -> Rows:
        codes, own = stored.read_rows(start, stop), np.full((stop - start, count), 2 ** (bits - 1))
        codes = numbers_in(codes, bits, inputs) if is_packed else codes.view("uint8") ^ 128
        if zeros and zeros.dtype == "I32":
            own = numbers_in(zeros.read().T, bits, stop)[:, start:].T
        elif zeros:
            own += rows_of(zeros, start, stop)
        return Rows(codes, rows_of(scales, start, stop), own)

    groups = tensors.pop(f"{name}_g_idx", None)
    return coded(stored, (outputs, inputs), bits, size, decode, groups)
