"""What the commands share. Keras is imported only once a model is needed."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from keras_llm.support import startup

if TYPE_CHECKING:
    from keras_llm.models import CausalLM

USER_ERRORS = (ValueError, TypeError, OSError, ImportError, FloatingPointError)

SourceName = Annotated[
    str, typer.Argument(metavar="SOURCE", help="A Hub id, a Hugging Face folder or a .keras file.")
]
Backend = Annotated[
    Literal["jax", "torch", "tensorflow"] | None,
    typer.Option(help="The default is KERAS_BACKEND, then keras.json, then one that is installed."),
]
Revision = Annotated[str | None, typer.Option(help="A branch, tag or commit on the Hub.")]
Output = Annotated[Path, typer.Option(metavar="DIR", help="The folder to write.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace an earlier output in DIR.")]
Sanitize = Annotated[
    bool, typer.Option(help="Read special tokens that a message holds as plain characters.")
]
Token = Annotated[
    str | None, typer.Option(help="A Hub access token. The default is HF_TOKEN or your login.")
]


def note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def use_backend(name: str | None) -> None:
    name = name or startup.choose_backend()
    if name not in startup.BACKENDS:
        raise ValueError(f"KERAS_BACKEND is {name!r}. Use one of {', '.join(startup.BACKENDS)}.")
    if not startup.is_installed(name):
        raise ImportError(f"The {name} backend is not installed. Run `pip install {name}`.")
    os.environ["KERAS_BACKEND"] = name


def load_model(
    source: str,
    backend: str | None,
    dtype: str,
    revision: str | None,
    token: str | None = None,
    quantize: str | None = None,
    pack_if_lossless: bool = False,
) -> CausalLM:
    use_backend(backend)
    import keras

    from keras_llm import backends
    from keras_llm.models import causal_lm, loading, quantizing
    from keras_llm.models.decoder import decoder_of

    mode = loading.IF_LOSSLESS if pack_if_lossless and not quantize else quantize
    model = causal_lm.load(source, dtype, revision, token, quantize=mode)
    stored = quantizing.mode_of(decoder_of(model)) or model.dtype_policy.name
    note(
        f"{type(model).__name__}, {model.count_params():,} parameters "
        f"in {stored}, on {keras.config.backend()} ({backends.backend.device()})"
    )
    return model
