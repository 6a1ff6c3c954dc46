"""`keras-llm convert` and `keras-llm verify`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from keras_llm.cli.common import Backend, Mode, Revision, SourceName, note, use_backend
from keras_llm.cli.models import load_model


def convert(
    source: SourceName,
    output: Annotated[
        Path,
        typer.Argument(
            metavar="OUTPUT",
            help="NAME.keras, NAME.weights.h5, NAME.weights.json (sharded), NAME.gguf or a folder.",
        ),
    ],
    dtype: Annotated[
        Literal["float32", "bfloat16", "float16"] | None,
        typer.Option(help="The default keeps every value as it is stored."),
    ] = None,
    quantize: Annotated[Mode | None, typer.Option(help="The weights of a GGUF file.")] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace an existing OUTPUT.")
    ] = False,
    strict: Annotated[
        bool, typer.Option(help="Refuse a GGUF file whose tokens would differ in llama.cpp.")
    ] = True,
    backend: Backend = None,
    revision: Revision = None,
) -> None:
    """Convert a Hugging Face checkpoint to a Keras file, or back, or either to GGUF."""
    use_backend(backend)
    from keras_llm.export import convert as converter

    converter.convert(source, output, dtype, revision, overwrite, quantize, strict)
    note(f"Wrote {output}")


def verify(
    source: SourceName,
    reference: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Recorded logits to use in place of transformers."),
    ] = None,
    tolerance: Annotated[
        float, typer.Option(min=1e-12, help="The largest error in a logit.")
    ] = 1e-3,
    backend: Backend = None,
    revision: Revision = None,
) -> None:
    """Compare with transformers after each block, in float32. Exits with 1 if they differ."""
    use_backend(backend)
    from keras_llm import verify as verifier

    if reference is None and source.endswith(".keras"):
        raise ValueError("transformers cannot read a .keras file. Give --reference FILE.")
    recorded = verifier.Reference.load(reference) if reference else None
    model = load_model(source, backend, "float32", revision)
    recorded = recorded or verifier.record(source, revision)
    stages = verifier.compare(model, recorded, tolerance)
    print(f"{'':<12}{'error':>9}{'allowed':>10}")
    for stage in stages:
        verdict = "" if stage.agrees else "  differs"
        print(f"{stage.name:<12}{stage.error:>9.1e}{stage.allowed:>10.1e}{verdict}")
    if first := next((stage for stage in stages if not stage.agrees), None):
        print(f"Diverges from transformers {recorded.transformers_version}, first at {first.name}.")
        raise typer.Exit(1)
    print(f"Agrees with transformers {recorded.transformers_version}.")
