"""Tells the code of a layer as we wrote it from what a user has patched or subclassed."""

import dataclasses
import dis
import functools
import inspect
import sys
import uuid
from collections.abc import Callable, Iterator, Mapping
from types import CodeType
from typing import Any

import keras
import numpy as np

from keras_llm.architecture.base import Dials
from keras_llm.backends import backend

LIBRARIES = ("keras", "keras_llm", "numpy", "math", "jax", "torch", "tensorflow")
_OUTSIDE_A_CALL = ("__init__", "build", "get_config", "from_config", "get_build_config")
_PLAIN = (bool, int, float, str, type(None))
_NO_EFFECT_ON_A_CALL = ("_", "name", "build", "quantize")
OUR_KINDS: set[type] = {keras.layers.Dropout}  # and the layers that come with `register_family`
_as_imported: list[tuple[Mapping[str, Any], list[Any]]] = []


def _functions(namespace: Mapping[str, Any]) -> list[Any]:
    """With their code, which IPython's autoreload replaces in place."""
    return [(v, getattr(v, "__code__", None)) for v in namespace.values() if callable(v)]


def remember_our_code(*tables: Mapping[str, Any]) -> None:
    modules = [m for name, m in sys.modules.items() if name.startswith("keras_llm.layers.")]
    classes = {v for m in modules for v in vars(m).values() if is_ours(v) and inspect.isclass(v)}
    namespaces = [*tables, *map(vars, (*modules, *classes))]
    _as_imported[:] = [(namespace, _functions(namespace)) for namespace in namespaces]


def is_our_code_patched() -> bool:
    return any(_functions(namespace) != functions for namespace, functions in _as_imported)


def is_ours(value: Any) -> bool:
    return str(getattr(value, "__module__", "")).startswith("keras_llm.")


def is_patched(layer: keras.Layer) -> bool:
    """Whether it has a hook, or one of its methods is replaced. Putting that back undoes it."""
    kind, held = type(layer), _attributes(layer).items()
    methods = ((getattr(kind, name, None), value) for name, value in held if callable(value))
    return backend.has_hooks(layer) or any(
        inspect.isfunction(own) and value != own.__get__(layer) for own, value in methods
    )


def _attributes(layer: keras.Layer) -> dict[str, Any]:
    held = vars(layer)
    return {name: held[name] for name in sorted(held.keys() - _of_keras()) if name[0] != "_"}


@functools.cache
def _of_keras() -> set[str]:
    """The attributes that Keras gives to every layer, and the methods that it replaces."""
    replaced = "build", "quantize", "build_from_config", "loss"
    return {*vars(keras.layers.Identity(name="any")), *replaced}


def blueprint(value: Any) -> object:
    """Equal for layers that differ only in their weights' values. In doubt, it is unequal."""
    if isinstance(value, keras.Variable):
        return tuple(value.shape), value.dtype
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype, value.tobytes()
    if isinstance(value, list | tuple):
        return tuple(map(blueprint, value))
    if isinstance(value, keras.Initializer):
        return None
    if not isinstance(value, keras.Layer):
        return value if _can_hash(value) else id(value)
    if not type(value).__module__.startswith(("keras.", "keras_llm.")):
        return id(value)
    if isinstance(value, keras.layers.Dropout):  # each has its own seed, and is idle here
        return type(value)
    fields = {k: v for k, v in vars(value).items() if not k.startswith(_NO_EFFECT_ON_A_CALL)}
    return type(value), value.dtype_policy.name, blueprint([*fields.items(), value.weights])


def _can_hash(value: Any) -> bool:
    """`Hashable` takes a type's word for it, and TensorFlow's tensors do not keep theirs."""
    try:
        hash(value)
    except TypeError:
        return False
    return True


def is_users(layer: keras.Layer) -> bool:
    return not (is_ours(type(layer)) or type(layer) in OUR_KINDS)


def note_replacement(old: keras.Layer, new: keras.Layer) -> None:
    original = vars(old).get("_original") or blueprint(old)
    vars(new).update(_original=original, _is_replacement=blueprint(new) != original)


def is_replacement(layer: keras.Layer) -> bool:
    """Whether a model's config would make another layer in its place."""
    return is_users(layer) or vars(layer).get("_is_replacement", False)


def settings_of(layer: keras.Layer, identify: Callable[[Any], object] = id) -> list[Any]:
    """Its attributes, as values that differ once one of them is changed."""

    def frozen(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return value.tobytes()
        if isinstance(value, list | tuple):
            return [*map(frozen, value)]
        return value if isinstance(value, (*_PLAIN, Dials)) else identify(value)

    own = [(name, frozen(value)) for name, value in _attributes(layer).items()]
    return [type(layer), identify(layer), layer.dtype_policy.name, *own]


def lasting_identity(value: Any) -> object:
    """`id`, for a key that another process can have too. In doubt, it is unlike any other."""
    if isinstance(value, keras.Layer | keras.Variable):  # which are in the key themselves
        return type(value)
    if isinstance(value, keras.Initializer):
        return None
    if inspect.ismethod(value):
        return lasting_identity(value.__self__), value.__name__
    if keras.ops.is_tensor(value) or isinstance(value, np.generic):
        return backend.to_numpy(keras.ops.convert_to_tensor(value)).tobytes()
    if inspect.isfunction(value) and _is_of_a_library(value) and not value.__closure__:
        return value.__module__, value.__qualname__, value.__code__.co_firstlineno
    if isinstance(value, functools.partial):
        return lasting_identity(value.func), repr((value.args, value.keywords))
    if dataclasses.is_dataclass(value) and is_ours(value):
        return repr(value)
    return uuid.uuid4()


def outside_values(layer: keras.Layer) -> list[Any] | None:
    """The constants that a user's class reads besides its weights.

    None if it may read or write anything else, which a compiled step would miss.
    """
    kinds = [kind for kind in type(layer).__mro__[:-1] if not _is_of_a_library(kind)]
    members = [v for k in kinds for name, v in vars(k).items() if name not in _OUTSIDE_A_CALL]
    values = [v for k in kinds for name, v in vars(k).items() if name[0] != "_"]
    values = [value for value in values if not inspect.isfunction(value)]
    values += _attributes(layer).values()
    for function in filter(inspect.isfunction, members):
        steps = [
            step for code in codes_in(function.__code__) for step in dis.get_instructions(code)
        ]
        if any(step.opname in ("STORE_ATTR", "STORE_GLOBAL") for step in steps):
            return None
        values += [function.__globals__.get(s.argval) for s in steps if s.opname == "LOAD_GLOBAL"]
        private = (s.argval for s in steps if s.opname == "LOAD_ATTR" and s.argval[0] == "_")
        values += [getattr(layer, name, None) for name in private]
        values += [cell.cell_contents for cell in function.__closure__ or ()]
        values += function.__defaults__ or ()
    weights = set(map(id, layer.weights))

    def is_known(value: Any) -> bool:
        if isinstance(value, tuple):
            return all(map(is_known, value))
        if isinstance(value, keras.Variable) or keras.ops.is_tensor(value):
            return id(value) in weights
        if isinstance(value, keras.Layer):
            return any(value is child for child in backend.children(layer).values())
        is_fixed = _can_hash(value) and _is_of_a_library(value)
        return isinstance(value, _PLAIN) or is_fixed or any(value is kind for kind in kinds)

    if isinstance(layer, keras.layers.Lambda) or not all(map(is_known, values)):
        return None
    return [value if isinstance(value, _PLAIN) else id(value) for value in (*values, *members)]


def _is_of_a_library(value: Any) -> bool:
    module = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None)
    return str(module).partition(".")[0] in LIBRARIES


def codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        yield from codes_in(inner) if isinstance(inner, CodeType) else ()
