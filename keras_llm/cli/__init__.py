"""The `keras-llm` command. Results go to stdout, and everything else to stderr."""

import io
import os
import signal
import sys
import warnings
from collections.abc import Callable

import typer

from keras_llm.cli import (
    cache,
    checkpoints,
    doctor,
    evaluation,
    export,
    quantization,
    serve,
    sizing,
    text,
    training,
)
from keras_llm.cli.common import USER_ERRORS, note

app = typer.Typer(
    help="Run, serve, train and convert open language models on JAX, Torch or TensorFlow.",
    epilog="To start: keras-llm chat HuggingFaceTB/SmolLM2-135M-Instruct",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
COMMANDS: dict[str, list[Callable[..., None]]] = {
    "Choose a model": [sizing.pick, sizing.inspect],
    "Run it": [text.chat, text.generate, serve.serve, cache.cache],
    "Train it": [training.finetune, training.dpo, training.pretrain, training.train_tokenizer],
    "Check it": [evaluation.evaluate, checkpoints.verify, doctor.doctor],
    "Take it elsewhere": [
        checkpoints.convert,
        quantization.quantize,
        export.export,
        export.preview,
    ],
}
for group, commands in COMMANDS.items():
    for command in commands:
        app.command(rich_help_panel=group)(command)


def main() -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so as to tidy up
    warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}")
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # Windows gives a pipe its legacy code page. A terminal may lack a model's character.
            is_chosen = stream.isatty() or os.environ.get("PYTHONIOENCODING")
            errors = stream.errors if stream is sys.stdin else "replace"
            stream.reconfigure(encoding=None if is_chosen else "utf-8", errors=errors)
    try:
        app(prog_name="keras-llm")
    except USER_ERRORS as error:
        note(f"error: {error}")
        sys.exit(1)
