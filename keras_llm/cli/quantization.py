"""`keras-llm quantize`."""

from pathlib import Path
from typing import Annotated

import typer

import keras_llm
from keras_llm.cli.common import (
    DATA_HELP,
    Backend,
    Columns,
    Revision,
    SourceName,
    Token,
    listed,
    read_columns,
    use_backend,
)


def quantize(
    source: SourceName,
    output: Annotated[Path, typer.Argument(metavar="OUTPUT", help="NAME.gguf")],
    bits: Annotated[
        float | None, typer.Option(help="The most for a weight, on average. The default is 4.5.")
    ] = None,
    gigabytes: Annotated[
        float | None, typer.Option(help="In place of --bits, the most for the whole file.")
    ] = None,
    calibration: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE",
            help=f"{DATA_HELP} Or an importance matrix. By default the model writes its own text.",
        ),
    ] = None,
    max_tokens: Annotated[int, typer.Option(help="The most to calibrate on.")] = 16_384,
    types: Annotated[
        list[str] | None,
        typer.Option(metavar="NAMES", help="The GGUF types to choose among, as in Q4_K,Q6_K."),
    ] = None,
    save_imatrix: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write an importance matrix too.")
    ] = None,
    columns: Columns = None,
    strict: Annotated[
        bool, typer.Option(help="Refuse a file whose tokens would differ in llama.cpp.")
    ] = True,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace an existing OUTPUT.")
    ] = False,
    backend: Backend = None,
    revision: Revision = None,
    token: Token = None,
) -> None:
    """Write the most faithful GGUF file that fits a budget. Run it again to resume."""
    use_backend(backend)
    keras_llm.quantize(
        source,
        output,
        bits,
        calibration or None,
        gigabytes=gigabytes,
        max_tokens=max_tokens,
        types=listed(types),
        save_imatrix=save_imatrix,
        columns=read_columns(columns),
        strict=strict,
        overwrite=overwrite,
        revision=revision,
        token=token,
    )
