"""`keras_llm.pretrain`."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack

import keras

from keras_llm.checkpoints.opening import config_fields, gguf_place, open_source
from keras_llm.data.corpus import RowFormat
from keras_llm.data.datafiles import Data
from keras_llm.data.layouts import checked_columns
from keras_llm.data.tokenizer import train_tokenizer
from keras_llm.families import ModelConfig, presets, read_config
from keras_llm.models import placement
from keras_llm.models.causal_lm import CausalLM
from keras_llm.models.decoder import decoder_of
from keras_llm.text.tokenizer import FALLBACK_FILES, FILES, NO_FILES, Tokenizer
from keras_llm.training import jobs
from keras_llm.training.callbacks import check_callbacks
from keras_llm.training.jobs import PathLike
from keras_llm.training.options import RunSettings
from keras_llm.training.plan import Run
from keras_llm.training.preview import Weights, preview
from keras_llm.training.run import train
from keras_llm.utils.fields import Config
from keras_llm.utils.keywords import with_keywords

_PRETRAINING = {"steps": 1000, "batch_size": 32, "learning_rate": 1e-3, "weight_decay": 0.1}
_RECIPES: dict[str, dict[str, Any]] = {
    "hamster-1m": {"steps": 500, "batch_size": 16, "learning_rate": 4e-3},
    "hamster-88m": {"steps": 20_000},
}


@with_keywords(RunSettings)
def pretrain(
    model: CausalLM | Mapping[str, Any] | PathLike,
    data: Data,
    output: PathLike | None = None,
    *,
    tokenizer: Tokenizer | PathLike | None = None,
    dropout: float | None = None,
    validation: Data | None = None,
    columns: Mapping[str, str] | None = None,
    sanitize_control_tokens: bool = True,
    dtype: str = "auto",
    resume: bool = False,
    overwrite: bool = False,
    dry_run: bool = False,
    callbacks: Sequence[keras.callbacks.Callback] = (),
    verbose: bool = True,
    **settings: Unpack[RunSettings],
) -> Any:
    """Train on text, packed into full rows, and write any `output` folder.

    Args:
        model: A preset, config file, config dict, folder or Hub id, to start from random weights
            of that shape. A model is trained on from where it is.
        data: A file, a folder, a Hub dataset, a list of those, or strings or rows.
        output: The folder for the model, its checkpoints and its log. Without it none is kept.
        tokenizer: One, or its folder or Hub id. Without any, one is trained on the data.
        dropout: A rate to use in place of the config's.
        validation: Data to validate on, in place of a share of `data`.
        columns: The data's names for our columns, such as `{"prompt": "question"}`.
        sanitize_control_tokens: False lets a message hold special tokens, as transformers does.
        dtype: `"float32"`, `"mixed_bfloat16"` or `"mixed_float16"`. `"auto"` is float32 on a CPU,
            and elsewhere the mixed one that the device is good at.
        resume: Go on from the checkpoint in `output`.
        overwrite: Replace an earlier run in `output`, once this one has finished.
        dry_run: Print the first rows, their lengths and the memory needed, and train nothing.
        callbacks: Further Keras callbacks. The run is one epoch, but `EarlyStopping` counts
            validations.
        verbose: Say which files are read, and show a progress bar.

    Returns:
        The model.

    Example:
        >>> texts = ["The river rose."] * 200
        >>> small = keras_llm.pretrain("hamster-1m", texts, steps=1, batch_size=1, verbose=False)
    """
    check_callbacks(callbacks)
    columns, inputs = checked_columns(columns), list[Path]()
    if isinstance(tokenizer, str | os.PathLike):
        inputs = [Path(tokenizer, name) for name in (*FILES, *FALLBACK_FILES)]
        tokenizer = _named_tokenizer(tokenizer)
    flags = {"resume": resume, "overwrite": overwrite, "dry_run": dry_run, "verbose": verbose}
    with jobs.opened(model, data, validation, output, inputs, **flags) as (data, held, folder):
        if isinstance(model, CausalLM):
            if dropout is not None:
                raise ValueError("A model's dropout is in its config. Give dropout with a config.")
            jobs.check_own_dtype(model, dtype)
            config, recipe = decoder_of(model).config, _PRETRAINING
            tokenizer = model.tokenizer = tokenizer or model.tokenizer
        else:
            recipe = _PRETRAINING | _RECIPES.get(str(model).lower(), {})
            config = read_config(model if isinstance(model, Mapping) else config_fields(model))
            dtype = placement.choose_dtype(
                jobs.training_dtype(dtype), config, "float32", {"float32"}
            )
        chosen = jobs.settings_for({**settings}, recipe, config, held)
        if not isinstance(model, CausalLM):
            tokenizer = tokenizer or _own_tokenizer(model) or _new_tokenizer(data, config, columns)
        size, context = config.architecture.vocab_size, chosen(0).context
        layout = RowFormat(context, size, True, False, sanitize_control_tokens, columns=columns)
        if not folder:
            return preview(config, tokenizer, data, held, layout, chosen, Weights(dtype))
        if not isinstance(model, CausalLM):
            assert tokenizer
            keras.utils.set_random_seed(chosen(0).seed)
            model = _fresh_model(config, tokenizer, dropout, dtype)
        jobs.check_trainable(model, lora=False)
        return train(Run(model, layout, chosen), data, held, folder, callbacks, verbose)


def _named_tokenizer(name: PathLike) -> Tokenizer:
    if Path(name).expanduser().is_dir():
        return Tokenizer.from_folder(name)
    if not (tokenizer := open_source(name).tokenizer()):
        raise FileNotFoundError(f"{name} has {NO_FILES}.")
    return tokenizer


def _own_tokenizer(source: Any) -> Tokenizer | None:
    if isinstance(source, Mapping) or presets.is_preset(source):
        return None
    if Path(source).is_file() and not gguf_place(source):
        return None
    return open_source(source).tokenizer()


def _new_tokenizer(data: Any, config: ModelConfig, columns: Mapping[str, str]) -> Tokenizer:
    if isinstance(data, Iterator):
        raise ValueError("An iterator can be read only once. Give a tokenizer with it.")
    return train_tokenizer(
        data, columns=columns, vocab_size=config.architecture.vocab_size, verbose=False
    )


def _fresh_model(
    config: ModelConfig, tokenizer: Tokenizer, dropout: float | None, dtype: str
) -> CausalLM:
    fields = {k: v for k, v in config.fields.items() if not k.startswith("quantization")}
    for name in ("bos_token_id", "eos_token_id", "pad_token_id"):
        fields[name] = getattr(tokenizer, name)
    if tokenizer.vocab_size > config.architecture.vocab_size:
        raise ValueError(
            f"The tokenizer has {tokenizer.vocab_size:,} tokens, but vocab_size is "
            f"{config.architecture.vocab_size:,}. Train a smaller one, or raise vocab_size."
        )
    if dropout is not None:
        rate = Config({"dropout": dropout}).rate("dropout")
        fields |= dict.fromkeys(config.family.dropout_fields, rate)
    fields |= {"dtype": dtype, "tokenizer": tokenizer}
    return CausalLM.class_for(config)(**fields)
