"""`keras-llm train-tokenizer`, `keras-llm pretrain` and `keras-llm finetune`."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import keras_llm
from keras_llm.cli.common import Backend, Output, Overwrite, Sanitize, SourceName, note, use_backend

_DATA_HELP = "Text, JSONL or a JSON array, or a folder of them. Can be repeated."
Data = Annotated[list[Path], typer.Option(metavar="FILE", help=_DATA_HELP)]
Resume = Annotated[bool, typer.Option("--resume", help="Go on from the checkpoint in DIR.")]


def _setting(text: str, *names: str) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Training (see docs/training.md)")


Steps = Annotated[int | None, _setting("Updates of the weights.")]
BatchSize = Annotated[int | None, _setting("Rows in one pass, over all devices.")]
LearningRate = Annotated[float | None, _setting("The peak rate.")]
Accumulation = Annotated[int | None, _setting("Passes whose gradients make one update.")]
Context = Annotated[int | None, _setting("The most tokens in a row.")]
Warmup = Annotated[int | None, _setting("The default is a twentieth of the steps.")]
Decay = Annotated[float | None, _setting("AdamW's, on matrices only.")]
Balancing = Annotated[float | None, _setting("The weight of the experts' balancing loss.")]
Validation = Annotated[float | None, _setting("The share of rows held out. The default is 0.05.")]
Seed = Annotated[int | None, _setting("Decides fresh weights, data order and dropout.")]
Remat = Annotated[bool, _setting("Recompute activations to save memory.", "--remat")]
EvalEvery = Annotated[int | None, _setting("Steps between validations.")]
CheckpointEvery = Annotated[int | None, _setting("Steps between checkpoints.")]
Dtype = Annotated[
    Literal["auto", "float32", "mixed_bfloat16", "mixed_float16", "bfloat16"],
    _setting("auto is float32 on a CPU, and bfloat16 arithmetic elsewhere."),
]
Distribute = Annotated[bool, _setting("Use every device. torchrun implies it.", "--distribute")]
TensorParallel = Annotated[int, _setting("Devices that share one copy of the model, on JAX.")]


def train_tokenizer(
    output: Output,
    files: Annotated[list[Path] | None, typer.Argument(metavar="FILE...", hidden=True)] = None,
    data: Annotated[list[Path] | None, typer.Option(metavar="FILE", help=_DATA_HELP)] = None,
    vocab_size: Annotated[int, typer.Option(help="The most entries.")] = 4096,
    overwrite: Overwrite = False,
) -> None:
    """Train a byte-level BPE tokenizer, with ChatML's tokens and template."""
    if not (paths := [*(files or []), *(data or [])]):
        raise ValueError("Name the text to learn from with --data FILE.")
    tokenizer = keras_llm.train_tokenizer(paths, output, vocab_size=vocab_size, overwrite=overwrite)
    note(f"Wrote a tokenizer of {tokenizer.vocab_size:,} entries to {output}")


def pretrain(
    command: typer.Context,
    source: Annotated[
        str, typer.Argument(metavar="SOURCE", help="A preset, config file, folder or Hub id.")
    ],
    data: Data,
    output: Output,
    tokenizer: Annotated[
        str | None, typer.Option(help="A folder or Hub id. Else SOURCE's, or one is trained.")
    ] = None,
    dropout: Annotated[float | None, _setting("A rate in place of the config's.")] = None,
    steps: Steps = None,
    batch_size: BatchSize = None,
    learning_rate: LearningRate = None,
    accumulation: Accumulation = None,
    context: Context = None,
    warmup_steps: Warmup = None,
    weight_decay: Decay = None,
    balancing: Balancing = None,
    validation_fraction: Validation = None,
    seed: Seed = None,
    remat: Remat = False,
    eval_every: EvalEvery = None,
    checkpoint_every: CheckpointEvery = None,
    sanitize_control_tokens: Sanitize = True,
    dtype: Dtype = "auto",
    distribute: Distribute = False,
    tensor_parallel: TensorParallel = 1,
    resume: Resume = False,
    overwrite: Overwrite = False,
    backend: Backend = None,
) -> None:
    """Train a model of SOURCE's shape from random weights."""
    _run("pretrain", command.params | {"data": data})


def finetune(
    command: typer.Context,
    source: SourceName,
    data: Data,
    output: Output,
    lora_rank: Annotated[int | None, typer.Option(help="Train adapters of this rank only.")] = None,
    lora_alpha: Annotated[float | None, typer.Option(help="The default is twice the rank.")] = None,
    all_tokens: Annotated[
        bool, typer.Option("--all-tokens", help="Learn every turn, not only the assistant's.")
    ] = False,
    steps: Steps = None,
    batch_size: BatchSize = None,
    learning_rate: LearningRate = None,
    accumulation: Accumulation = None,
    context: Context = None,
    warmup_steps: Warmup = None,
    weight_decay: Decay = None,
    balancing: Balancing = None,
    validation_fraction: Validation = None,
    seed: Seed = None,
    remat: Remat = False,
    eval_every: EvalEvery = None,
    checkpoint_every: CheckpointEvery = None,
    sanitize_control_tokens: Sanitize = True,
    dtype: Dtype = "auto",
    distribute: Distribute = False,
    tensor_parallel: TensorParallel = 1,
    resume: Resume = False,
    overwrite: Overwrite = False,
    backend: Backend = None,
) -> None:
    """Train a model on conversations, whole or with LoRA."""
    _run("finetune", command.params | {"data": data})


def _run(recipe: str, options: dict[str, Any]) -> None:
    source, distribute, tensor_parallel = map(
        options.pop, ("source", "distribute", "tensor_parallel")
    )
    use_backend(options.pop("backend"))
    import keras

    from keras_llm import backends

    launched = os.environ.keys() & {"WORLD_SIZE", "KERAS_DISTRIBUTION_NUM_PROCESSES"}
    if distribute or tensor_parallel != 1 or launched:
        keras_llm.distribute(tensor_parallel)
    if first := backends.backend.is_first_process():
        note(f"Training on {keras.config.backend()} ({backends.backend.device()})")
    history = getattr(keras_llm, recipe)(source, **options).history.history
    if first:
        summary = [f"loss {loss:.4f}" for loss in history["loss"][-1:]]
        summary += [f"validation perplexity {math.exp(v):.2f}" for v in history["val_loss"][-1:]]
        print(f"Wrote {options['output']}: {', '.join(summary)}")
