"""`keras-llm inspect` and `keras-llm pick`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from keras_llm.cli.common import Revision, note
from keras_llm.sizing import inspection, picking

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, with sizes in bytes.")]
DTYPES = "float32, bfloat16, float16, float8, int8 or int4"


def inspect(
    sources: Annotated[
        list[str],
        typer.Argument(metavar="SOURCE...", help="Presets, config files, folders or Hub ids."),
    ],
    context: Annotated[
        str | None, typer.Option(help="Tokens, as 32768 or 32k. The default is the model's limit.")
    ] = None,
    batch_size: Annotated[
        int | None, typer.Option(help="Sequences at once. Else one for each device.")
    ] = None,
    dtype: Annotated[str, typer.Option(help=f"Of the weights: q8, q4, {DTYPES}.")] = "bfloat16",
    kv_dtype: Annotated[
        str | None, typer.Option(help="Of the cache. Else --dtype, or float16 for q8 and q4.")
    ] = None,
    family: Annotated[str | None, typer.Option(help="For a config with no model_type.")] = None,
    explain: Annotated[bool, typer.Option("--explain", help="Say what each field means.")] = False,
    train: Annotated[
        bool, typer.Option("--train", help="Propose a mesh for --devices of --memory.")
    ] = False,
    devices: Annotated[int | None, typer.Option(help="How many there are to train on.")] = None,
    memory: Annotated[str | None, typer.Option(help="Of one device: 80GB, 24GiB.")] = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw memory against context.")
    ] = None,
    as_json: AsJson = False,
    revision: Revision = None,
) -> None:
    """Say what a model is and how much memory it needs, from its config alone."""
    options = {"context": context, "batch_size": batch_size, "dtype": dtype, "kv_dtype": kv_dtype}
    options |= {"train": train, "devices": devices, "memory": memory}
    all_of = inspection.Comparison(
        inspection.inspect(source, **options, family=family, explain=explain, revision=revision)
        for source in sources
    )
    if plot:
        all_of.plot(plot)
        note(f"Wrote {plot}")
    if not as_json:
        print(all_of)
        return
    for one in all_of:
        for text in one.notes:
            note(f"Note on {one.name}: {text}")
    objects = [one.to_dict() for one in all_of]
    print(json.dumps(objects if objects[1:] else objects[0], indent=2))


def pick(
    memory: Annotated[str, typer.Option(help="Of one device: 80GB, 24GiB.")],
    context: Annotated[str, typer.Option(help="Tokens, as 32768 or 32k.")] = "4k",
    devices: Annotated[int, typer.Option(help="How many share the model.")] = 1,
    batch_size: Annotated[int, typer.Option(help="Sequences at once.")] = 1,
    bandwidth: Annotated[str | None, typer.Option(help="Of one device: 3.35TB/s.")] = None,
    min_tokens_per_second: Annotated[
        float | None, typer.Option(help="Leave out models whose upper bound is lower.")
    ] = None,
    kv_dtype: Annotated[str, typer.Option(help=f"Of the cache: {DTYPES}.")] = "bfloat16",
    as_json: AsJson = False,
) -> None:
    """List the published models that fit in a given memory."""
    picks = picking.pick(
        memory,
        context,
        devices=devices,
        batch_size=batch_size,
        bandwidth=bandwidth,
        min_tokens_per_second=min_tokens_per_second,
        kv_dtype=kv_dtype,
    )
    print(json.dumps(list(map(asdict, picks)), indent=2) if as_json else picks)
