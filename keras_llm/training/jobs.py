"""What every kind of run starts with: its data, its output, its settings and a model to train."""

import contextlib
import functools
import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from keras_llm.backends import backend
from keras_llm.data.datafiles import Data, gathered, paths_of
from keras_llm.families import ModelConfig
from keras_llm.models import placement
from keras_llm.models.causal_lm import CausalLM
from keras_llm.models.changes import quantizing
from keras_llm.models.changes.lora import refuse_more
from keras_llm.models.decoder import decoder_of
from keras_llm.models.pretrained import paths_behind
from keras_llm.training.output.folder import RunFolder, open_run_folder
from keras_llm.training.settings import Settings, read_settings
from keras_llm.utils.fields import Config
from keras_llm.utils.links import place_of

PathLike = str | os.PathLike[str]
DTYPES = ("auto", "float32", "mixed_bfloat16", "mixed_float16")


@contextlib.contextmanager
def opened(
    model: Any,
    data: Data,
    validation: Data | None,
    output: PathLike | None,
    inputs: list[Path],
    *,
    resume: bool,
    overwrite: bool,
    dry_run: bool,
    verbose: bool,
) -> Iterator[tuple[Data, Data | None, RunFolder | None]]:
    """The data and the output, so that a fault in either shows before a model is loaded.

    A dry run has no folder.
    """
    path = None if output is None else Path(output).expanduser()
    start = paths_behind(model)
    if path and place_of(path) in map(place_of, start):
        raise ValueError(f"{output} is the model to start from. Choose another output.")
    with contextlib.ExitStack() as stack:
        shown, folder = verbose and backend.is_first_process(), None
        data = stack.enter_context(gathered(data, path, shown))
        if validation is not None:
            validation = stack.enter_context(gathered(validation, path, shown))
        inputs = [*inputs, *start, *paths_of(data), *paths_of(validation or ())]
        if not dry_run:
            folder = stack.enter_context(open_run_folder(path, inputs, resume, overwrite))
        yield data, validation, folder


def settings_for(
    given: dict[str, Any],
    defaults: dict[str, Any],
    config: ModelConfig | None,
    validation: Data | None,
) -> Callable[[int], Settings]:
    """They are checked now. Without a `config`, that is before a download."""
    defaults = defaults | {"balancing": config and config.get("router_aux_loss_coef")}
    if validation is not None:
        if given.get("validation_fraction"):
            raise ValueError("Give validation or validation_fraction, and not both.")
        defaults["validation_fraction"] = 0
    limit = config.architecture.context if config else 2**30
    (read := functools.partial(read_settings, given, defaults, limit))(0)
    return read


def check_own_dtype(model: CausalLM, dtype: str) -> None:
    if dtype not in ("auto", model.dtype_policy.name):
        raise ValueError(
            f"dtype is {dtype!r}, but this model is {model.dtype_policy.name}. Make or load it "
            "with that dtype."
        )


def training_dtype(dtype: str, frozen: bool = False) -> Any:
    """Small updates vanish in 16 bits, so only frozen weights are kept in them."""
    Config({"dtype": dtype}).choice("dtype", [*DTYPES, "bfloat16", "float16"] if frozen else DTYPES)
    if dtype != "auto":
        return dtype
    return placement.TO_ADAPT if frozen else placement.TO_TRAIN


def check_trainable(model: CausalLM, lora: bool) -> None:
    if model.tokenizer is None:
        raise ValueError("This model has no tokenizer to read the data with. Set model.tokenizer.")
    if quantizing.mode_of(decoder_of(model)) and not lora:
        raise ValueError("A quantized model's weights cannot be trained. Give a lora_rank.")
    refuse_more(decoder_of(model))
    if not lora and not model.trainable_weights:
        raise ValueError("Every layer of this model is frozen. Thaw some, or give a lora_rank.")
    if not lora and decoder_of(model).quantization():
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
