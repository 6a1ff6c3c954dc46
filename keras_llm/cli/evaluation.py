"""`keras-llm evaluate`."""

import dataclasses
import json
from typing import Annotated, Any

import typer

import keras_llm
from keras_llm.cli import devices
from keras_llm.cli.common import (
    Backend,
    Columns,
    Data,
    Mode,
    Reference,
    Revision,
    SourceName,
    Token,
    read_columns,
    taking,
    use_backend,
)
from keras_llm.cli.models import load_model

_ROWS = {
    "tokens": ("Tokens", ","),
    "perplexity": ("Perplexity", ".4f"),
    "bits_per_byte": ("Bits per byte", ".4f"),
    "other_perplexity": ("Other's perplexity", ".4f"),
    "kl_divergence": ("KL divergence", ".6f"),
    "top1_agreement": ("Top-1 agreement", ".2%"),
}


@taking(devices.mesh_options)
def evaluate(
    source: SourceName,
    data: Data,
    against: Annotated[
        str | None, typer.Option(metavar="OTHER", help="A model to compare with.")
    ] = None,
    quantize: Annotated[Mode | None, typer.Option(help="For SOURCE, and not OTHER.")] = None,
    context: Annotated[
        int | None, typer.Option(help="Tokens that are read at once, or 1,024.")
    ] = None,
    max_tokens: Annotated[int | None, typer.Option(help="Stop after about so many.")] = None,
    columns: Columns = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    dtype: Annotated[str, typer.Option(help="auto is float32 on a CPU.")] = "auto",
    backend: Backend = None,
    reference: Reference = False,
    revision: Revision = None,
    token: Token = None,
    **mesh: Any,
) -> None:
    """Print perplexity and bits per byte, and how far the model is from another."""
    use_backend(backend)
    from keras_llm import backends
    from keras_llm.data.datafiles import gathered

    devices.take_mesh(mesh)
    first = backends.backend.is_first_process()
    given = {"context": context, "max_tokens": max_tokens, "columns": read_columns(columns)}
    with gathered(data, verbose=first) as files:  # a wrong name shows before a model is loaded
        model = load_model(source, backend, dtype, revision, token, quantize, dtype == "auto")
        other = against and load_model(against, backend, dtype, None, token, None, dtype == "auto")
        result = keras_llm.evaluate(model, files, against=other or None, verbose=first, **given)  # type: ignore[arg-type]
    found = {k: v for k, v in dataclasses.asdict(result).items() if v is not None}
    lines = (f"{_ROWS[name][0]:<20}{value:>12{_ROWS[name][1]}}" for name, value in found.items())
    if first:
        print(json.dumps(found) if as_json else "\n".join(lines))
