"""The generator that serves a model as it is now, with its edits and a thread's hooks."""

import functools
import threading
import warnings
from typing import Any

import keras

from keras_llm.backends import Tensor, backend
from keras_llm.generation.base import BaseScheduler
from keras_llm.generation.cache.disk import PromptCache
from keras_llm.generation.cache.settings import CacheSettings
from keras_llm.generation.eager import EagerScheduler
from keras_llm.generation.engine import Engine
from keras_llm.generation.generator import Generator
from keras_llm.generation.scheduler import Scheduler
from keras_llm.layers import patches
from keras_llm.layers.hooks import Hooks
from keras_llm.models.changes.named_adapters import stacks_of
from keras_llm.models.changes.quantizing import cache_dtype_of
from keras_llm.models.decoder import Decoder, decoder_of
from keras_llm.models.edits import can_use_cache, edits_of_code
from keras_llm.models.hooks.scope import Scope, in_scope
from keras_llm.models.hooks.trial import compilable

_making = threading.Lock()


class _Generators:
    """Keras would look for layers to save in a dict."""

    def __init__(self) -> None:
        self.by_eagerness: dict[bool, tuple[Any, CacheSettings, Generator]] = {}


def generator_for(model: keras.Model, scope: Scope | None = None) -> Generator:
    """Steps read the weights' present values, and are made anew if anything else changes."""
    decoder, variables = decoder_of(model), model.weights
    with _making, decoder.on_its_device():
        edits = edits_of_code(model)
        uses_cache = can_use_cache(decoder, edits)
        is_eager = edits.eager or not uses_cache
        settings = decoder.cache_settings
        key = [*map(id, variables), edits, uses_cache, settings.kv_cache_dtype, decoder.adapters]
        # The compiled one is kept for when a patch is taken off again.
        known = vars(model).setdefault("_generators", _Generators()).by_eagerness
        old_key, old_settings, plain = known.get(is_eager, (None, None, None))
        if plain and old_key == key:
            engine = plain.engine
        else:
            warn_if_slow(variables)
            dtype = cache_dtype_of(decoder)  # whoever keeps that in float32 wants exact results
            stacks = stacks_of(decoder, is_exact=is_eager or dtype == "float32")
            engine = Engine(decoder, variables, dtype, bool(edits.own_layers), stacks)
        if not plain or (old_key, old_settings) != (key, settings):
            scheduler: BaseScheduler = (
                _eager(model, engine, Scope(Hooks(), {}), uses_cache)
                if is_eager
                else Scheduler(
                    engine, None, settings.kv_cache_memory, _prompt_cache(decoder, engine)
                )
            )
            known[is_eager] = key, settings, (plain := Generator(engine, scheduler))
        if not (scope and scope.hooks):
            return plain

        # No other hooks share its KV caches, and neither do these once their tensors change.
        frozen = compilable(scope)
        if plain not in scope.generators or scope.generators[plain][0] != frozen:
            if frozen and not is_eager:
                hooked = plain.with_hooks(frozen.hooks)
            else:
                hooked = Generator(
                    engine, _eager(model, engine, scope, uses_cache and bool(frozen))
                )
            scope.generators[plain] = frozen, hooked
        return scope.generators[plain][1]


def _prompt_cache(decoder: Decoder, engine: Engine) -> PromptCache | None:
    """None with a user's layers: another process could have other code under their names."""
    if not (settings := decoder.cache_settings).prompt_cache:
        return None
    layers = [layer for _, layer, _ in decoder.all_layers()]
    packages = {type(layer).__module__.partition(".")[0] for layer in layers}
    if packages - {"keras", "keras_llm"}:
        return None
    active = (layer for layer in layers if not isinstance(layer, keras.layers.Dropout))
    own = [patches.settings_of(layer, patches.lasting_identity) for layer in active]
    description = repr([decoder.architecture, engine.layout.dtype, backend.device(), own])
    size = settings.prompt_cache_size
    return PromptCache(settings.prompt_cache, size, description, engine.variables)


def _eager(model: keras.Model, engine: Engine, scope: Scope, uses_cache: bool) -> EagerScheduler:
    call = functools.partial(_call_in, scope, model)
    return EagerScheduler(decoder_of(model), call, uses_cache, scope.hooks, engine.adapters)


def _call_in(scope: Scope, model: keras.Model, *args: Any, **kwargs: Any) -> Tensor:
    with in_scope(decoder_of(model), scope):  # any thread may be the one that runs a step
        return model(*args, **kwargs)


def warn_if_slow(variables: list[keras.Variable]) -> None:
    dtypes = {variable.dtype for variable in variables if "/packed_" not in variable.path}
    narrow = sorted(dtypes & {"bfloat16", "float16"})
    if narrow and backend.device() == "cpu" and not backend.narrow_types_on_cpu:
        warnings.warn(
            f"On a CPU, {keras.config.backend()} multiplies {narrow[-1]} weights more slowly "
            'than float32. For speed, load the model with quantize="bf16", "q8" or "q4".',
            stacklevel=2,
        )
