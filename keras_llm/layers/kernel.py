"""Each operation is written out once, as its reference implementation. A kernel may stand in."""

import functools
import inspect
import tokenize
import zlib
from collections.abc import Callable
from typing import Any, TypeVar

from keras_llm.backends import backend
from keras_llm.utils.reference import in_reference

Function = TypeVar("Function", bound=Callable[..., Any])
# The source that each kernel was tested against. If you edit one, your edit runs in its place.
TESTED = {
    "add_low_rank": 0x30F2C227,
    "attention": 0xEB3B16F0,
    "causal_attention": 0x7C49BB85,
    "dot_products": 0xF1909DA3,
    "gated_activation": 0x8A82E15D,
    "grouped_matmul": 0x5C4B0191,
    "project": 0x21D18546,
    "rms_norm": 0xBDA82ED0,
    "rope": 0x09853148,
    "span_attention": 0xD093E16B,
}


def _helpers(function: Any) -> list[tuple[dict[str, Any], str, Any]]:
    """The functions of the layers that it reaches, each with its namespace and its name."""
    helpers, reached = [], [function]
    for caller in reached:
        names, scope = caller.__code__.co_names, caller.__globals__
        for space in [scope, *(vars(scope[name]) for name in names if name == "variants")]:
            for name in (name for name in names if inspect.isfunction(space.get(name))):
                if (helper := inspect.unwrap(space[name])) not in reached:
                    helpers.append((space, name, space[name]))
                    if helper.__module__.startswith("keras_llm.layers."):
                        reached.append(helper)
    return helpers


def checksum(function: Callable[..., Any]) -> int:
    """Of its source and its helpers', without comments and line breaks."""
    sources = map(inspect.getsource, (function, *(helper for *_, helper in _helpers(function))))
    tokens = tokenize.generate_tokens(iter("".join(sources).splitlines(True)).__next__)
    words = (token.string for token in tokens if token.type not in (tokenize.COMMENT, tokenize.NL))
    return zlib.crc32(" ".join(words).encode())


def kernel(name: str) -> Callable[[Function], Function]:
    """Offer a function's arguments to the backend's method `name`, which declines with None."""

    def decorate(function: Any) -> Any:
        is_tested, helpers = checksum(function) == TESTED[name], _helpers(function)

        @functools.wraps(function)
        def dispatch(*args: Any, **kwargs: Any) -> Any:
            is_edited = not is_tested or any(space[key] is not own for space, key, own in helpers)
            as_written = is_edited or in_reference()
            result = None if as_written else getattr(backend, name)(*args, **kwargs)
            return function(*args, **kwargs) if result is None else result

        vars(dispatch)["is_tested"] = is_tested
        return dispatch

    return decorate
