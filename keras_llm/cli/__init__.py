"""The `keras-llm` command. Results go to stdout, and everything else to stderr."""

from __future__ import annotations

import io
import os
import signal
import sys
import warnings

import typer

from keras_llm.cli import checkpoints, doctor, export, serve, sizing, text, training
from keras_llm.cli.common import USER_ERRORS, note

app = typer.Typer(
    help="Run, size, train and convert open language models on JAX, Torch or TensorFlow.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
COMMANDS = (
    *(text.generate, text.chat, serve.serve),
    *(checkpoints.convert, checkpoints.verify),
    *(sizing.inspect, sizing.pick),
    *(training.train_tokenizer, training.pretrain, training.finetune),
    *(export.export, export.preview),
    doctor.doctor,
)
for command in COMMANDS:
    app.command()(command)


def main() -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so as to tidy up
    warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a terminal may lack a character that a model has
    try:
        app(prog_name="keras-llm")
    except USER_ERRORS as error:
        note(f"error: {error}")
        sys.exit(1)
