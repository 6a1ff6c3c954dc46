"""Parameters, arithmetic and cache of an architecture."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterator

from keras_llm.architecture import (
    Architecture,
    Attention,
    Block,
    DeltaNet,
    DenseAndExperts,
    Experts,
    Latent,
)
from keras_llm.parameters import Weight, count_parameters, weights
from keras_llm.sizing.packed import SCALED, choose_packing, model_bytes, weight_bytes
from keras_llm.sizing.units import size_of

# The first pattern that a weight's path matches names its component.
_COMPONENTS = {
    "norms": r"norm\.",
    "embeddings": r"^embed_",
    "output head": r"^lm_head\.",
    "per-layer embeddings": r"per_layer\.",
    "attention": r"\.self_attn\.",
    "routed experts": r"\.experts\.",
    "shared experts": r"\.shared_expert",
    "routers": r"\.gate\.",
    "MLP": r"\.mlp\.",
}


def experts_of(block: Block) -> Experts | None:
    mlp = block.mlp.experts if isinstance(block.mlp, DenseAndExperts) else block.mlp
    return mlp if isinstance(mlp, Experts) else None


def parameters_by_component(architecture: Architecture) -> dict[str, int]:
    counts: Counter[str] = Counter()
    for weight in weights(architecture):
        if weight.learned:
            name = next(k for k, pattern in _COMPONENTS.items() if re.search(pattern, weight.path))
            counts[name] += math.prod(weight.shape)
    return dict(counts.most_common())


def _used_per_token(architecture: Architecture) -> Iterator[tuple[Weight, int]]:
    for weight in filter(lambda weight: weight.learned, weights(architecture)):
        size = math.prod(weight.shape)
        if ".experts." in weight.path:
            experts = experts_of(architecture.blocks[int(weight.path.split(".")[1])])
            assert experts
            size = size // experts.num_experts * experts.top_k
        yield weight, size


def active_parameters(architecture: Architecture) -> int:
    """All but the experts that a token does not choose."""
    return sum(size for _, size in _used_per_token(architecture))


def _multiplied(architecture: Architecture) -> Iterator[tuple[Weight, int]]:
    """What a token is multiplied by, and so must be read. Of a table it reads one row."""
    for weight, size in _used_per_token(architecture):
        is_table = weight.path.endswith(".embeddings") and weight.role != "head"
        if len(weight.shape) > 1 and not is_table:
            yield weight, size


def multiplied_parameters(architecture: Architecture) -> int:
    return sum(size for _, size in _multiplied(architecture))


def stored_bytes(architecture: Architecture, dtype: str) -> int:
    if dtype in SCALED:
        return model_bytes(architecture, choose_packing(architecture, dtype))
    return size_of(count_parameters(architecture), dtype)


def read_bytes(architecture: Architecture, dtype: str, every_expert: bool = False) -> int:
    """Of the weights that decoding a token reads."""
    read = [
        (weight, math.prod(weight.shape) if every_expert else size)
        for weight, size in _multiplied(architecture)
    ]
    if dtype not in SCALED:
        return size_of(sum(size for _, size in read), dtype)
    packing = choose_packing(architecture, dtype)
    return sum(weight_bytes(w, packing, "float32") * n // math.prod(w.shape) for w, n in read)


def flops_per_token(architecture: Architecture, context: int) -> int:
    """A multiplication and an addition for each weight, and for each use of what is cached."""
    products = multiplied_parameters(architecture)
    for block in architecture.blocks:
        match d := block.attention:
            case Attention():
                products += 2 * d.num_heads * d.head_dim * min(context, d.window or context)
            case Latent():
                products += d.num_heads * (2 * d.kv_rank + d.rope_dim) * context
            case DeltaNet():  # look up, correct, read
                products += 3 * d.num_value_heads * d.key_dim * d.value_dim
    return 2 * products


def cache_elements(architecture: Architecture, tokens: int) -> int:
    """Of one sequence, without the recurrent layers, whose state has a fixed size."""
    return sum(
        math.prod(shape)
        for block in architecture.blocks
        if not isinstance(block.attention, DeltaNet)
        for shape in block.attention.cache_shapes(tokens).values()
    )


def state_bytes(architecture: Architecture, dtype: str) -> int:
    """The recurrent layers' memory of one sequence."""
    return sum(
        size_of(math.prod(shape), "float32" if name == "state" else dtype)
        for block in architecture.blocks
        if isinstance(block.attention, DeltaNet)
        for name, shape in block.attention.cache_shapes(0).items()
    )


def cache_bytes(architecture: Architecture, tokens: int, dtype: str) -> int:
    return size_of(cache_elements(architecture, tokens), dtype) + state_bytes(architecture, dtype)


def plain_cache_elements(architecture: Architecture) -> int:
    """Per token, if every head of every layer kept a key and a value of its own."""
    return sum(sum(head_widths(block)[1:]) for block in architecture.blocks)


def head_widths(block: Block) -> tuple[int, int, int]:
    """The number of heads, and the width of their keys and of their values together."""
    match d := block.attention:
        case Attention():
            heads, key, value = d.num_heads, d.head_dim, d.head_dim
        case Latent():
            heads, key, value = d.num_heads, d.content_dim + d.rope_dim, d.value_dim
        case DeltaNet():
            heads, key, value = d.num_value_heads, d.key_dim, d.value_dim
    return heads, heads * key, heads * value
