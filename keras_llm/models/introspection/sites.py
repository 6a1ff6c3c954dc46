"""Finds a model's sites by running it, so that a layer has only to name its own."""

import difflib
from collections.abc import Collection, Iterable
from typing import Any

import keras
from keras import ops

from keras_llm.backends import Tensor, backend
from keras_llm.layers.context import ForwardContext, call_in
from keras_llm.layers.hooks import HookContext, Hooks, matches
from keras_llm.layers.patches import blueprint
from keras_llm.models.decoder import Decoder
from keras_llm.models.hooks.scope import Site

_TOKENS = 3


def find_sites(decoder: Decoder, is_patched: bool) -> dict[str, Site]:
    """In the order of the forward pass. Unless it `is_patched`, one block of each kind is run."""
    sites: dict[str, Site] = {}
    prefixes: dict[object, str] = {}  # of the block that was run, for each kind

    def note(x: Tensor, context: HookContext) -> None:
        shape: list[Any] = list(x.shape)
        if context.name in sites:
            raise ValueError(f"Two sites are named {context.name}. Rename one.")
        if context.key_positions is not None:
            shape = [None, shape[1], None, None]
        elif shape[:2] != [1, _TOKENS]:
            raise ValueError(f"The value at the site {context.name} must be [batch, tokens, ...].")
        else:
            shape[:2] = None, None
        sites[context.name] = Site(tuple(shape), keras.backend.standardize_dtype(x.dtype))

    def run(context: ForwardContext, block: keras.Layer, x: Tensor) -> Tensor:
        own = context.site_prefix
        first = prefixes.setdefault(blueprint(block), own)
        if first == own or context.lends_kv or is_patched:
            return call_in(context, block, x)
        inner = [n for n in sites if n.startswith(first) and n != f"{first}output"]
        sites.update({own + name.removeprefix(first): sites[name] for name in inner})
        return x

    context = ForwardContext(hooks=Hooks((("**", note),)))
    with decoder.on_its_device(), backend.no_gradients():
        x = decoder.embed(ops.zeros((1, _TOKENS), "int32"), context)
        decoder.final_norm(decoder.forward(x, context, run), context)
    # The head is not run, because a quantized one would be dequantized whole.
    logits = Site((None, None, decoder.architecture.vocab_size), decoder.policy.compute_dtype)
    return sites | {"logits": logits}


def as_patterns(sites: str | Iterable[str]) -> list[str]:
    patterns = (
        list(sites) if isinstance(sites, Iterable) and not isinstance(sites, str) else [sites]
    )
    if not patterns or not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"Give the names of sites, as `model.sites()` has them, not {sites!r:.60}.")
    return patterns


def named_by(pattern: str, names: Collection[str]) -> list[str]:
    if found := [name for name in names if matches(pattern, name)]:
        return found
    parts = pattern.split(".")
    if parts[1:2] == ["*"]:
        names = {name.replace(f".{name.split('.')[1]}.", ".*.") for name in names if "." in name}
    elif len(parts) > 1 and parts[1].isdigit():  # those of its block, or else of the last
        indices = [int(name.split(".")[1]) for name in names if "." in name]
        own = f"layers.{min(int(parts[1]), max(indices))}."
        names = [name for name in names if name.startswith(own)]
    (nearest,) = difflib.get_close_matches(pattern, names, 1, cutoff=0)
    raise ValueError(
        f"This model has no site {pattern!r}. The nearest is {nearest!r}, and `model.sites()` "
        "lists them all."
    )
