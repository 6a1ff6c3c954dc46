"""Refuses to write a model that llama.cpp would run otherwise than we do."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from keras_llm.architecture import Architecture, Rope
from keras_llm.checkpoints.gguf.described import Described
from keras_llm.checkpoints.gguf.fields import config_of
from keras_llm.checkpoints.gguf.kinds import Kind
from keras_llm.checkpoints.gguf.rope import divided_as

_OF_TRAINING = ("dropout", "embedding_dropout", "initializer_range")
# Where biases are a choice, these architectures read them.
_BIASED = ("llama", "granite", "glm4", "gpt", "nemotron")


def check(
    ours: Architecture, kind: Kind, settings: Mapping[str, Any], shapes: Mapping[str, Any]
) -> None:
    """Reads the file back, and compares the dials."""
    if not kind.name.startswith(_BIASED):
        chosen = (".attn_q.bias", ".attn_kv_a_mqa.bias", ".ffn_up.bias")
        shapes = {name: shape for name, shape in shapes.items() if not name.endswith(chosen)}
    theirs = config_of(Described(kind, settings, shapes, {}), {}).architecture
    for path, own, other in _differences(ours, theirs, "model", kind):
        if kind.period or not path.endswith(".window"):
            raise ValueError(
                f"This model cannot be written as GGUF: its {path} is {own}, and in llama.cpp's "
                f"{kind.name} it would be {other}."
            )


def _differences(ours: Any, theirs: Any, path: str, kind: Kind) -> Iterator[tuple[str, Any, Any]]:
    if type(ours) is type(theirs) and is_dataclass(ours):
        names = [field.name for field in fields(ours) if field.name not in _OF_TRAINING]
        if isinstance(ours, Rope):
            names = _of_effect(ours, names, kind)
        for name in names:
            yield from _differences(
                getattr(ours, name), getattr(theirs, name), f"{path}.{name}", kind
            )
    elif isinstance(ours, tuple) and isinstance(theirs, tuple):
        for index, (own, other) in enumerate(itertools.zip_longest(ours, theirs)):
            yield from _differences(own, other, f"{path}[{index}]", kind)
    elif isinstance(ours, float) and isinstance(theirs, float):
        if not math.isclose(ours, theirs, rel_tol=1e-6):
            yield path, ours, theirs
    elif ours != theirs:
        own, other = (type(x).__name__ if is_dataclass(x) else x for x in (ours, theirs))
        yield path, own, other


def _of_effect(rope: Rope, names: list[str], kind: Kind) -> list[str]:
    """The RoPE fields to compare. The rest are in the frequency tensors, or have no effect."""
    if divided_as(rope, kind):
        return ["theta", "interleaved"]
    names = [name for name in names if name != "sections"]  # the file counts each axis' pairs
    return [name for name in names if name != "original_context" or rope.kind == "yarn"]
