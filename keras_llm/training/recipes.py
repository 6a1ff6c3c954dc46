"""`keras_llm.pretrain` and `keras_llm.finetune`."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import keras

from keras_llm.backends import backend
from keras_llm.checkpoints.adapters import paths_read
from keras_llm.checkpoints.source import Source, config_fields
from keras_llm.families import ModelConfig, presets, read_config
from keras_llm.models import CausalLM, placement, quantizing
from keras_llm.models.causal_lm import class_for
from keras_llm.models.decoder import decoder_of
from keras_llm.models.lora import in_use
from keras_llm.support.fields import Config
from keras_llm.text.tokenizer import FALLBACK_FILES, FILES, NO_FILES, Tokenizer
from keras_llm.training.callbacks import check_callbacks
from keras_llm.training.corpus import Layout
from keras_llm.training.datafiles import Data, gathered, paths_of
from keras_llm.training.folder import RunFolder, held
from keras_llm.training.identity import Run
from keras_llm.training.run import train
from keras_llm.training.settings import Settings, read_settings
from keras_llm.training.tokenizer import train_tokenizer

PathLike = str | os.PathLike[str]
DTYPES = ("auto", "float32", "mixed_bfloat16", "mixed_float16")
_PRETRAINING = {"steps": 1000, "batch_size": 32, "learning_rate": 1e-3, "weight_decay": 0.1}
_RECIPES: dict[str, dict[str, Any]] = {
    "hamster-1m": {"steps": 500, "batch_size": 16, "learning_rate": 4e-3},
    "hamster-88m": {"steps": 20_000},
}
_FINETUNING = {"steps": 200, "batch_size": 8, "weight_decay": 0.01}


def pretrain(
    model: CausalLM | Mapping[str, Any] | PathLike,
    data: Data,
    output: PathLike,
    *,
    tokenizer: Tokenizer | PathLike | None = None,
    dropout: float | None = None,
    sanitize_control_tokens: bool = True,
    dtype: str = "auto",
    resume: bool = False,
    overwrite: bool = False,
    callbacks: Sequence[keras.callbacks.Callback] = (),
    verbose: bool = True,
    **settings: Any,
) -> CausalLM:
    """Train on text, packed into full rows, and write a Hugging Face folder. Gives the model.

    Args:
        model: A preset, config file, config dict, folder or Hub id, to start from random weights
            of that shape. A model is trained on from where it is.
        data: A file, a folder, a list of files, or an iterable of strings or rows.
        output: The folder for the model, its checkpoints and its log.
        tokenizer: One, or its folder or Hub id. Without any, one is trained on the data.
        dropout: A rate to use in place of the config's.
        sanitize_control_tokens: False lets a message hold special tokens, as transformers does.
        dtype: `"float32"`, `"mixed_bfloat16"` or `"mixed_float16"`. `"auto"` is float32 on a CPU,
            and elsewhere the mixed one that the device is good at.
        resume: Go on from the checkpoint in `output`.
        overwrite: Replace an earlier run in `output`, once this one has finished.
        callbacks: Further Keras callbacks. The run is one epoch, but `EarlyStopping` counts
            validations.
        verbose: Say which files are read, and show a progress bar.
        **settings: `steps`, `batch_size`, `learning_rate` and the others of docs/training.md.
    """
    check_callbacks(callbacks)
    inputs: list[Path] = []
    if isinstance(tokenizer, str | os.PathLike):
        inputs = [Path(tokenizer, name) for name in (*FILES, *FALLBACK_FILES)]
        tokenizer = _named_tokenizer(tokenizer)
    with _opened(model, data, output, inputs, resume, overwrite, verbose) as (data, folder):
        if isinstance(model, CausalLM):
            if dropout is not None:
                raise ValueError("A model's dropout is in its config. Give dropout with a config.")
            _check_own_dtype(model, dtype)
            model.tokenizer = tokenizer or model.tokenizer
            chosen = _settings(settings, _PRETRAINING, decoder_of(model).config)
        else:
            recipe = _PRETRAINING | _RECIPES.get(str(model).lower(), {})
            config = read_config(model if isinstance(model, Mapping) else config_fields(model))
            chosen, dtype = _settings(settings, recipe, config), _training_dtype(dtype)
            dtype = placement.choose_dtype(dtype, config, "float32", {"float32"})
            tokenizer = tokenizer or _own_tokenizer(model) or _new_tokenizer(data, config)
            keras.utils.set_random_seed(chosen.seed)
            model = _fresh_model(config, tokenizer, dropout, dtype)
        _check_trainable(model, lora=False)
        vocab_size = decoder_of(model).config.architecture.vocab_size
        layout = Layout(chosen.context, vocab_size, True, False, sanitize_control_tokens)
        return train(Run(model, layout, chosen), data, folder, callbacks, verbose)


def finetune(
    model: CausalLM | PathLike,
    data: Data,
    output: PathLike,
    *,
    lora_rank: int | None = None,
    lora_alpha: float | None = None,
    all_tokens: bool = False,
    sanitize_control_tokens: bool = True,
    dtype: str = "auto",
    resume: bool = False,
    overwrite: bool = False,
    callbacks: Sequence[keras.callbacks.Callback] = (),
    verbose: bool = True,
    **settings: Any,
) -> CausalLM:
    """Train on the assistant's turns of conversations, and write a Hugging Face folder.

    It gives the model, with any adapter merged. The other arguments are those of `pretrain`.

    Args:
        model: A model, which is changed in place, or what `from_pretrained` takes.
        lora_rank: Train adapters of this rank, and nothing else. They are also saved alone.
        lora_alpha: Adapters are multiplied by `lora_alpha / lora_rank`. The default makes that 2.
        all_tokens: Learn the other turns too.
    """
    check_callbacks(callbacks)
    given = Config({"lora_rank": lora_rank, "lora_alpha": lora_alpha}, {})
    rank, alpha = given.optional_count("lora_rank", most=4096), given.optional_number("lora_alpha")
    if alpha and not rank:
        raise ValueError("lora_alpha needs a lora_rank.")
    defaults = _FINETUNING | {"learning_rate": 1e-3 if rank else 1e-4}
    read_settings(settings, defaults, limit=2**30)  # a mistake shows now, not after a download
    with _opened(model, data, output, [], resume, overwrite, verbose) as (data, folder):
        if isinstance(model, CausalLM):
            _check_own_dtype(model, dtype)
        else:
            model = CausalLM.from_pretrained(model, _training_dtype(dtype, frozen=bool(rank)))
        _check_trainable(model, lora=bool(rank))
        chosen = _settings(settings, defaults, decoder_of(model).config)
        vocab_size = decoder_of(model).config.architecture.vocab_size
        layout = Layout(chosen.context, vocab_size, False, not all_tokens, sanitize_control_tokens)
        run = Run(model, layout, chosen, (rank, alpha or 2.0 * rank) if rank else None, tunes=True)
        return train(run, data, folder, callbacks, verbose)


@contextlib.contextmanager
def _opened(
    model: Any,
    data: Data,
    output: PathLike,
    inputs: list[Path],
    resume: bool,
    overwrite: bool,
    verbose: bool,
) -> Iterator[tuple[Data, RunFolder]]:
    """The data and the output, so that a fault in either shows before a model is loaded."""
    path = Path(output).expanduser()
    start = paths_read(
        decoder_of(model).provenance.source if isinstance(model, CausalLM) else model
    )
    if path.resolve() in map(Path.resolve, start):
        raise ValueError(f"{output} is the model to start from. Choose another output.")
    with (
        gathered(data, path, verbose and backend.is_first_process()) as source,
        held(path, [*inputs, *start, *paths_of(source)], resume, overwrite) as folder,
    ):
        yield source, folder


def _check_own_dtype(model: CausalLM, dtype: str) -> None:
    if dtype not in ("auto", model.dtype_policy.name):
        raise ValueError(
            f"dtype is {dtype!r}, but this model is {model.dtype_policy.name}. Make or load it "
            "with that dtype."
        )


def _named_tokenizer(name: PathLike) -> Tokenizer:
    if Path(name).expanduser().is_dir():
        return Tokenizer.from_folder(name)
    if not (tokenizer := Source(name).tokenizer()):
        raise FileNotFoundError(f"{name} has {NO_FILES}.")
    return tokenizer


def _settings(given: dict[str, Any], defaults: dict[str, Any], config: ModelConfig) -> Settings:
    balancing = {"balancing": config.get("router_aux_loss_coef")}
    return read_settings(given, defaults | balancing, config.architecture.context)


def _training_dtype(dtype: str, frozen: bool = False) -> Any:
    """Small updates vanish in 16 bits, so only frozen weights are kept in them."""
    Config({"dtype": dtype}, {}).choice("dtype", [*DTYPES, *["bfloat16", "float16"] * frozen])
    if dtype != "auto":
        return dtype
    return placement.TO_ADAPT if frozen else placement.TO_TRAIN


def _check_trainable(model: CausalLM, lora: bool) -> None:
    if model.tokenizer is None:
        raise ValueError("This model has no tokenizer to read the data with. Set model.tokenizer.")
    if quantizing.mode_of(decoder_of(model)):
        raise ValueError("A quantised model cannot be trained. Train first, then quantise.")
    if in_use(decoder_of(model)):
        raise ValueError("This model has adapters. Train them with fit, or call merge_lora first.")
    if not lora and not model.trainable_weights:
        raise ValueError("Every layer of this model is frozen. Thaw some, or give a lora_rank.")
    if not lora and decoder_of(model).packing():
        warnings.warn(
            "The experts are in MXFP4, so they stay as they are. To train them too, start from a "
            'copy made by save_pretrained(folder, dtype="bfloat16").',
            stacklevel=3,
        )
    if model.variable_dtype != "float32" and not lora:
        raise ValueError(
            f"Small updates would vanish in {model.variable_dtype} weights. Load the model with "
            'dtype="mixed_bfloat16" or "float32", or give a lora_rank.'
        )


def _own_tokenizer(source: Any) -> Tokenizer | None:
    if isinstance(source, Mapping) or presets.is_preset(source) or Path(source).is_file():
        return None
    return Source(source).tokenizer()


def _new_tokenizer(data: Any, config: ModelConfig) -> Tokenizer:
    if isinstance(data, Iterator):
        raise ValueError("An iterator can be read only once. Give a tokenizer with it.")
    return train_tokenizer(data, vocab_size=config.architecture.vocab_size, verbose=False)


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
        rate = Config({"dropout": dropout}, {}).rate("dropout")
        fields |= dict.fromkeys(config.family.dropout_fields, rate)
    fields |= {"dtype": dtype, "tokenizer": tokenizer}
    return class_for(config)(**fields)
