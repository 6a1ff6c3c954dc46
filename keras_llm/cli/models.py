"""How a command loads its model, and the options that say so."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from keras_llm.cli.common import note, option_in, use_backend
from keras_llm.generation.cache.settings import NAMES, CacheSettings

if TYPE_CHECKING:
    from keras_llm.interpret import Steering
    from keras_llm.models import CausalLM

Draft = Annotated[
    str | None,
    typer.Option(help="Speculative decoding: auto, mtp, ngram or a model with the same tokenizer."),
]
Steer = Annotated[
    list[str] | None,
    typer.Option(metavar="FILE:SCALE", help="Add steering vectors, times SCALE. Can be repeated."),
]
Dtype = Annotated[
    Literal["auto", "float32", "bfloat16", "float16"],
    typer.Option(help="auto is float32 on a CPU, and the checkpoint's dtype elsewhere."),
]
Quantize = Annotated[
    Literal["bf16", "q8", "q4", "q4_0", "int8", "int4"] | None,
    typer.Option(
        help="The weights' format. int8 and int4 mean q8 and q4. Without this or --dtype, a "
        "bfloat16 checkpoint runs on a CPU as bf16, which is exact."
    ),
]


def _of_cache(text: str, metavar: str | None = None) -> Any:
    return option_in("KV cache", text, metavar=metavar)


def cache_options(
    kv_cache_memory: Annotated[
        str | None, _of_cache("Its budget, such as 4GB. Else half of the free memory.", "SIZE")
    ] = None,
    kv_cache_dtype: Annotated[
        Literal["float32", "bfloat16", "float16", "q8"] | None,
        _of_cache("Else float16 for a quantized model, and the model's dtype for any other."),
    ] = None,
    prompt_cache: Annotated[
        str | None, _of_cache("Keep prefixes there, for later runs.", "FOLDER")
    ] = None,
    prompt_cache_size: Annotated[
        str | None, _of_cache("The most that it may hold. Else 8GiB.", "SIZE")
    ] = None,
) -> None:
    """Those of each command that generates."""


def cache_settings(params: dict[str, Any]) -> CacheSettings:
    return CacheSettings.of(*(params[name] for name in NAMES))


def load_model(
    source: str,
    backend: str | None,
    dtype: str,
    revision: str | None,
    token: str | None = None,
    quantize: Any = None,
    bf16_if_lossless: bool = False,
) -> CausalLM:
    use_backend(backend)
    import keras

    from keras_llm import backends
    from keras_llm.architecture.quantization import MODES
    from keras_llm.models import CausalLM, pretrained
    from keras_llm.models.changes import quantizing
    from keras_llm.models.decoder import decoder_of
    from keras_llm.models.io import filling

    mode = filling.IF_LOSSLESS if bf16_if_lossless and not quantize else quantize
    model = pretrained.load(CausalLM, source, dtype, revision, token, quantize=mode)
    stored = quantizing.mode_of(decoder_of(model)) or model.dtype_policy.name
    if len(quantizing.formats_of(decoder_of(model))) > 1 and stored not in MODES:
        stored += " and wider formats"
    with decoder_of(model).on_its_device():
        note(
            f"{type(model).__name__}, {model.count_params():,} parameters "
            f"in {stored}, on {keras.config.backend()} ({backends.backend.device()})"
        )
    return model


def model_of(params: dict[str, Any]) -> CausalLM:
    given = {k: params[k] for k in ("source", "backend", "dtype", "revision", "token", "quantize")}
    return load_model(**given, bf16_if_lossless=given["dtype"] == "auto")


def draft_of(params: dict[str, Any]) -> CausalLM | str | None:
    from keras_llm.generation.speculative.drafters import DRAFTS

    if params["draft"] in (None, *DRAFTS):
        return params["draft"]
    return model_of(params | {"source": params["draft"], "revision": None})


def _steerings(params: dict[str, Any]) -> list[tuple[Steering, float]]:
    """Read each `--steer FILE:SCALE`, before the model loads so that a mistake shows at once."""
    if not params["steer"]:
        return []
    use_backend(params["backend"])
    from keras_llm.interpret import Steering

    found = []
    for given in params["steer"]:
        path, _, scale = given.rpartition(":")
        with contextlib.suppress(ValueError):
            scale = float(scale)
        if not (path and isinstance(scale, float) and math.isfinite(scale)):
            raise ValueError(f"--steer takes FILE:SCALE, as in happy.gguf:1.5, not {given!r}.")
        found.append((Steering.load(path), scale))
    return found


def _set_cache(model: CausalLM, settings: CacheSettings, is_as_stored: bool) -> None:
    """Apply the KV cache options. If we chose `bf16` ourselves, the cache is not narrowed."""
    from keras_llm.models.changes.quantizing import mode_of
    from keras_llm.models.decoder import decoder_of

    decoder = decoder_of(model)
    if is_as_stored and not settings.kv_cache_dtype and mode_of(decoder) == "bf16":
        settings = replace(settings, kv_cache_dtype=decoder.policy.compute_dtype)
    decoder.cache_settings = settings


@contextlib.contextmanager
def steered_model(params: dict[str, Any]) -> Iterator[CausalLM]:
    settings, steerings, model = cache_settings(params), _steerings(params), model_of(params)
    _set_cache(model, settings, is_as_stored=not params["quantize"])
    if steerings and settings.prompt_cache:
        note("--prompt-cache is not used while the model is steered.")
    with contextlib.ExitStack() as stack:
        for steering, scale in steerings:
            stack.enter_context(steering.apply(model, scale))
        yield model
