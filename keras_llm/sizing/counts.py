"""Parameters, arithmetic and cache of an architecture."""

import math
from collections import Counter
from collections.abc import Iterator

from keras_llm.architecture import Architecture, Kept, Weight
from keras_llm.architecture.parameters import count_parameters, weights
from keras_llm.architecture.quantization import (
    SCALED,
    choose_quantization,
    model_bytes,
    tower_quantization,
    weight_bytes,
)
from keras_llm.architecture.vision import Tower
from keras_llm.utils.units import size_of


def parameters_by_component(architecture: Architecture) -> dict[str, int]:
    counts: Counter[str] = Counter()
    for weight in weights(architecture):
        if weight.learned:
            counts[weight.component] += math.prod(weight.shape)
    return dict(counts.most_common())


def _used_per_token(architecture: Architecture) -> Iterator[tuple[Weight, int]]:
    for weight in filter(lambda weight: weight.learned, weights(architecture)):
        first, *others = weight.shape
        yield weight, (weight.chosen or first) * math.prod(others)


def active_parameters(architecture: Architecture) -> int:
    """All but the experts that a token does not choose, and the n-grams that it does not end."""
    return sum(size for _, size in _used_per_token(architecture))


def _multiplied(architecture: Architecture) -> Iterator[tuple[Weight, int]]:
    """What a token is multiplied by, and so must be read. Of a table it reads one row."""
    for weight, size in _used_per_token(architecture):
        is_table = weight.role == "embedding" or (
            weight.component == "embeddings" and not weight.role
        )
        if len(weight.shape) > 1 and not is_table:
            yield weight, size


def multiplied_parameters(architecture: Architecture) -> int:
    return sum(size for _, size in _multiplied(architecture))


def stored_bytes(architecture: Architecture, dtype: str) -> int:
    if dtype in SCALED:
        return model_bytes(architecture, choose_quantization(architecture, dtype))
    return size_of(count_parameters(architecture), dtype)


def tower_bytes(tower: Tower | None, dtype: str) -> int:
    """The bytes of the vision tower, when the text model is loaded in `dtype`."""
    if tower and dtype in SCALED:
        quantization = tower_quantization(tower, dtype)
        return sum(weight_bytes(weight, quantization, "float32") for weight in tower.weights())
    return size_of(tower.count_parameters(), dtype) if tower else 0


def read_bytes(architecture: Architecture, dtype: str, every_expert: bool = False) -> int:
    """The bytes of weights that decoding one token reads."""
    read = [
        (weight, math.prod(weight.shape) if every_expert else size)
        for weight, size in _multiplied(architecture)
    ]
    if dtype not in SCALED:
        return size_of(sum(size for _, size in read), dtype)
    quantization = choose_quantization(architecture, dtype)
    return sum(weight_bytes(w, quantization, "float32") * n // math.prod(w.shape) for w, n in read)


def flops_per_token(architecture: Architecture, context: int) -> int:
    """A multiplication and an addition for each weight, and for each use of what is cached."""
    cached = sum(body.cache_products(context) for body in architecture.bodies)
    return 2 * (multiplied_parameters(architecture) + cached)


def _kept(architecture: Architecture, state: bool) -> Iterator[Kept]:
    every = (kept for body in architecture.bodies for kept in body.cache().values())
    return (kept for kept in every if kept.is_state == state)


def cache_elements(architecture: Architecture, tokens: int) -> int:
    """Of one sequence, without the recurrent layers, whose state has a fixed size."""
    return sum(math.prod(kept.shape(tokens)) for kept in _kept(architecture, state=False))


def state_bytes(architecture: Architecture, dtype: str) -> int:
    """The recurrent layers' memory of one sequence."""
    return sum(
        size_of(math.prod(kept.shape(0)), "float32" if kept.float32 else dtype)
        for kept in _kept(architecture, state=True)
    )


def cache_bytes(architecture: Architecture, tokens: int, dtype: str) -> int:
    return size_of(cache_elements(architecture, tokens), dtype) + state_bytes(architecture, dtype)


def plain_cache_elements(architecture: Architecture) -> int:
    """Per token, if every head of every layer kept a key and a value of its own."""
    return sum(body.plain_cache_width() for body in architecture.bodies)
