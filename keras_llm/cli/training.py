"""`keras-llm train-tokenizer`, `pretrain`, `finetune` and `dpo`."""

import functools
import math
import os
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import keras_llm
from keras_llm.cli import devices
from keras_llm.cli.common import (
    Backend,
    Columns,
    Data,
    Mode,
    Output,
    Overwrite,
    Reference,
    Sanitize,
    SourceName,
    listed,
    note,
    option_in,
    read_columns,
    taking,
    use_backend,
)

_setting = functools.partial(option_in, "Training (see docs/training.md)")
_of_data, _of_lora = (functools.partial(option_in, panel) for panel in ("Data", "LoRA"))
Dtype = Annotated[
    Literal["auto", "float32", "mixed_bfloat16", "mixed_float16", "bfloat16"],
    _setting("auto is float32 on a CPU, and the device's 16 bits elsewhere."),
]


def train_tokenizer(
    output: Output,
    data: Data,
    vocab_size: Annotated[int, typer.Option(help="The most entries.")] = 4096,
    columns: Columns = None,
    overwrite: Overwrite = False,
) -> None:
    """Train a byte-level BPE tokenizer, with ChatML's tokens and template."""
    tokenizer = keras_llm.train_tokenizer(
        data, output, vocab_size=vocab_size, columns=read_columns(columns), overwrite=overwrite
    )
    note(f"Wrote a tokenizer of {tokenizer.vocab_size:,} entries to {output}")


def _shared(
    output: Annotated[Path | None, typer.Option(metavar="DIR", help="The folder to write.")] = None,
    validation: Annotated[
        list[Path] | None, _of_data("Data to validate on.", metavar="FILE")
    ] = None,
    columns: Columns = None,
    dry_run: Annotated[
        bool, _of_data("Show what would be learned, and the memory.", "--dry-run")
    ] = False,
    sanitize_control_tokens: Sanitize = True,
    steps: Annotated[int | None, _setting("Updates of the weights.")] = None,
    epochs: Annotated[float | None, _setting("Or how many times to go over the data.")] = None,
    patience: Annotated[
        int | None, _setting("Stop after so many validations with no gain.")
    ] = None,
    batch_size: Annotated[int | None, _setting("Examples in one pass, over all devices.")] = None,
    learning_rate: Annotated[float | None, _setting("The peak rate.")] = None,
    accumulation: Annotated[int | None, _setting("Passes whose gradients make one update.")] = None,
    context: Annotated[
        int | None, _setting("The most tokens in a row. Longer conversations are then cut.")
    ] = None,
    warmup_steps: Annotated[
        int | None, _setting("The default is a twentieth of the steps.")
    ] = None,
    weight_decay: Annotated[float | None, _setting("On matrices only.")] = None,
    optimizer: Annotated[str | None, _setting("One of Keras', such as muon. Else AdamW.")] = None,
    balancing: Annotated[
        float | None, _setting("The weight of the experts' balancing loss.")
    ] = None,
    validation_fraction: Annotated[
        float | None, _setting("The share that is held out, or 0.05.")
    ] = None,
    seed: Annotated[int | None, _setting("Decides fresh weights, data order and dropout.")] = None,
    remat: Annotated[bool | None, _setting("Recompute activations to save memory.")] = None,
    eval_every: Annotated[int | None, _setting("Steps between validations.")] = None,
    checkpoint_every: Annotated[int | None, _setting("Steps between checkpoints.")] = None,
    dtype: Dtype = "auto",
    tensorboard: Annotated[
        Path | None, _setting("Log to this folder too, for TensorBoard.", metavar="DIR")
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on from the checkpoint in DIR.")
    ] = False,
    overwrite: Overwrite = False,
    backend: Backend = None,
    reference: Reference = False,
) -> None:
    """The options of every command that trains."""


def _of_tuning(
    lora_rank: Annotated[int | None, _of_lora("Train adapters of this rank only.")] = None,
    lora_alpha: Annotated[float | None, _of_lora("The default is twice the rank.")] = None,
    lora_targets: Annotated[
        list[str] | None, _of_lora("Such as q_proj,v_proj. The default is all.")
    ] = None,
    quantize: Annotated[Mode | None, _of_lora("The frozen weights: QLoRA.")] = None,
    new_tokens: Annotated[
        list[str] | None, _of_data("A token to add and learn. Can be repeated.")
    ] = None,
    train_vision: Annotated[
        bool, _of_data("Train the vision tower too. By default it is frozen.", "--train-vision")
    ] = False,
    raw: Annotated[
        bool, _of_data("String prompts skip the chat template, as in TRL.", "--raw")
    ] = False,
) -> None:
    """The options of those that start from a trained model."""


@taking(_shared, devices.mesh_options)
def pretrain(
    source: Annotated[
        str, typer.Argument(metavar="SOURCE", help="A preset, config file, folder or Hub id.")
    ],
    data: Data,
    tokenizer: Annotated[
        str | None, typer.Option(help="A folder or Hub id. Else SOURCE's, or one is trained.")
    ] = None,
    dropout: Annotated[float | None, _setting("A rate in place of the config's.")] = None,
    **options: Any,
) -> None:
    """Train a model of SOURCE's shape from random weights."""
    _run("pretrain", source, data, tokenizer=tokenizer, dropout=dropout, **options)


@taking(_of_tuning, _shared, devices.mesh_options)
def finetune(
    source: SourceName,
    data: Data,
    all_tokens: Annotated[
        bool, _of_data("Learn every turn, not only the assistant's.", "--all-tokens")
    ] = False,
    **options: Any,
) -> None:
    """Train a model on conversations, whole or with LoRA or QLoRA."""
    _run("finetune", source, data, all_tokens=all_tokens, **options)


@taking(_of_tuning, _shared, devices.mesh_options)
def dpo(
    source: SourceName,
    data: Data,
    beta: Annotated[float, _setting("The higher, the closer the model stays to SOURCE.")] = 0.1,
    **options: Any,
) -> None:
    """Train a model to prefer each row's chosen reply to its rejected one."""
    _run("dpo", source, data, beta=beta, **options)


def _run(
    recipe: str, source: str, data: list[Path], backend: str | None, reference: bool, **options: Any
) -> None:
    if not (options["output"] or options["dry_run"]):
        raise ValueError("Name a folder to write with --output.")
    options["columns"] = read_columns(options["columns"])
    options["validation"] = options["validation"] or None
    if "lora_targets" in options:
        options["lora_targets"] = listed(options["lora_targets"]) or None
    use_backend(backend)
    import keras

    from keras_llm import backends

    if os.environ.keys() & {"WORLD_SIZE", "KERAS_DISTRIBUTION_NUM_PROCESSES"}:
        options["distribute"] = True  # or every process of a launch would write the one output
    devices.take_mesh(options)
    if first := backends.backend.is_first_process() and not options["dry_run"]:
        note(f"Training on {keras.config.backend()} ({backends.backend.device()})")
    model = getattr(keras_llm, recipe)(source, data, **options)
    if first:
        history = model.history.history
        summary = [f"loss {loss:.4f}" for loss in history["loss"][-1:]]
        if "val_accuracy" in history:
            summary += [f"validation accuracy {v:.0%}" for v in history["val_accuracy"][-1:]]
        else:
            summary += [
                f"validation perplexity {math.exp(v):.2f}" for v in history["val_loss"][-1:]
            ]
        print(f"Wrote {options['output']}: {', '.join(summary)}")
