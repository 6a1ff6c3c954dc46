"""What the commands share. Keras is imported only once a model is needed."""

import inspect
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from keras_llm.utils import backend_choice
from keras_llm.utils.reference import reference

USER_ERRORS = (ValueError, TypeError, OSError, ImportError, FloatingPointError)

SourceName = Annotated[
    str,
    typer.Argument(
        metavar="SOURCE", help="A Hub id, a folder, a .keras or .gguf file, or owner/repo:Q4_K_M."
    ),
]
Backend = Annotated[
    Literal["jax", "torch", "tensorflow"] | None,
    typer.Option(help="The default is KERAS_BACKEND, then keras.json, then one that is installed."),
]
Revision = Annotated[str | None, typer.Option(help="A branch, tag or commit on the Hub.")]
Output = Annotated[Path, typer.Option(metavar="DIR", help="The folder to write.")]
Mode = Literal["bf16", "q8", "q4", "q4_0"]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace an earlier output in DIR.")]
Sanitize = Annotated[
    bool, typer.Option(help="Read special tokens that a message holds as plain characters.")
]
Token = Annotated[
    str | None, typer.Option(help="A Hub access token. The default is HF_TOKEN or your login.")
]
DATA_HELP = (
    "Text, JSONL, JSON, CSV or Parquet; a folder of them; or a Hub dataset. Can be repeated."
)
Data = Annotated[list[Path], typer.Option(metavar="FILE", help=DATA_HELP)]
Columns = Annotated[
    list[str] | None,
    typer.Option(
        metavar="OURS=THEIRS", help="Other names, as in prompt=question,completion=answer."
    ),
]


def option_in(panel: str, text: str, *names: str, **others: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, **others)


def listed(values: list[str] | None) -> list[str]:
    """The values of a repeatable option, split at commas."""
    return [part.strip() for value in values or () for part in value.split(",") if part.strip()]


def read_columns(values: list[str] | None) -> dict[str, str]:
    if bad := [pair for pair in listed(values) if "=" not in pair]:
        raise ValueError(f"--columns has {bad[0]}. Give pairs, as in prompt=question.")
    return {
        ours.strip(): theirs.strip() for ours, theirs in (p.split("=", 1) for p in listed(values))
    }


def note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def _enter_reference(context: typer.Context, is_given: bool) -> bool:
    if is_given:
        context.with_resource(reference())
    return is_given


Reference = Annotated[
    bool,
    typer.Option(
        "--reference",
        callback=_enter_reference,
        help="Run the layers as they are written, with nothing compiled and no kernel. Slow.",
    ),
]


def use_backend(name: str | None) -> None:
    name = name or backend_choice.choose_backend()
    if name not in backend_choice.BACKENDS:
        raise ValueError(
            f"KERAS_BACKEND is {name!r}. Use one of {', '.join(backend_choice.BACKENDS)}."
        )
    if not backend_choice.is_installed(name):
        raise ImportError(f"The {name} backend is not installed. Run `pip install {name}`.")
    os.environ["KERAS_BACKEND"] = name


def taking(*groups: Callable[..., None]) -> Callable[[Any], Any]:
    """Gives a command's `**options` the parameters of these functions, for Typer to read."""

    def extend(command: Any) -> Any:
        each = (inspect.signature(f, eval_str=True).parameters.values() for f in (command, *groups))
        named = [one for own in each for one in own if one.kind != one.VAR_KEYWORD]
        command.__signature__ = inspect.Signature(named)
        command.__annotations__ = {one.name: one.annotation for one in named}
        return command

    return extend
