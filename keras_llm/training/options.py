"""The keywords of `pretrain`, `finetune`, `dpo` and `grpo`."""

import os
from collections.abc import Mapping, Sequence
from typing import TypedDict

import keras

from keras_llm.data.datafiles import Data


class RunSettings(TypedDict, total=False):
    """What every run takes. docs/training.md has the defaults.

    Attributes:
        steps: Updates of the weights.
        epochs: Or how many times to go over the data.
        batch_size: Examples in one pass, over all devices.
        learning_rate: The peak. It falls along a cosine to a tenth of that.
        accumulation: Passes whose gradients make one update.
        context: The most tokens in a row. By default texts are split at 1,024, and conversations
            are kept whole.
        warmup_steps: Steps over which the rate rises. The default is a twentieth of them.
        weight_decay: On matrices only.
        balancing: The weight of the experts' balancing loss. The default is the config's
            `router_aux_loss_coef`, or 0.001.
        validation_fraction: The share of the rows that is held out, up to 256 rows.
        seed: Decides fresh weights, the order of the data and dropout.
        remat: Gradient checkpointing: keep only each block's input, and compute the rest again.
        eval_every: Steps between validations. The default is a tenth of the run.
        checkpoint_every: Steps between checkpoints. The default is `eval_every`.
        patience: Stop after so many validations without an improvement.
        optimizer: In place of AdamW, the name of one of Keras'. Or one that is made already, which
            keeps its own rate, decay and clipping.
        tensorboard: A folder to which the log also goes, as TensorBoard's events.
    """

    steps: int | None
    epochs: float | None
    batch_size: int | None
    learning_rate: float | None
    accumulation: int | None
    context: int | None
    warmup_steps: int | None
    weight_decay: float | None
    balancing: float | None
    validation_fraction: float | None
    seed: int | None
    remat: bool | None
    eval_every: int | None
    checkpoint_every: int | None
    patience: int | None
    optimizer: str | keras.Optimizer | None
    tensorboard: str | os.PathLike[str] | None


class TuningOptions(RunSettings, total=False):
    """For a run that starts from a trained model.

    Attributes:
        lora_rank: Train adapters of this rank, and nothing else. They are also saved alone.
        lora_alpha: Adapters are multiplied by `lora_alpha / lora_rank`, by default 2.
        lora_targets: Names such as `["q_proj", "v_proj"]`. The default is all.
        quantize: `"q8"`, `"q4"` or `"bf16"`, in which the frozen weights stay: QLoRA.
        new_tokens: Tokens to add to the vocabulary, and to learn with LoRA too.
        train_vision: Train the vision tower too, or with LoRA its blocks. By default it is frozen.
        raw: A prompt that is a string does not go through the chat template, as in TRL.
        validation: This and the rest are as for `pretrain`: `columns`, `sanitize_control_tokens`,
            `dtype`, `resume`, `overwrite`, `dry_run`, `callbacks` and `verbose`.
    """

    lora_rank: int | None
    lora_alpha: float | None
    lora_targets: Sequence[str] | None
    quantize: str | None
    new_tokens: Sequence[str] | None
    train_vision: bool
    raw: bool
    validation: Data | None
    columns: Mapping[str, str] | None
    sanitize_control_tokens: bool
    dtype: str
    resume: bool
    overwrite: bool
    dry_run: bool
    callbacks: Sequence[keras.callbacks.Callback]
    verbose: bool
