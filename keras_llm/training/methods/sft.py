"""Supervised fine-tuning."""

from dataclasses import replace
from typing import Any, Unpack

from keras_llm.data.corpus import RowFormat
from keras_llm.data.datafiles import Data
from keras_llm.models.causal_lm import CausalLM
from keras_llm.training.jobs import PathLike
from keras_llm.training.methods.tuning import tune
from keras_llm.training.options import RunSettings, TuningOptions
from keras_llm.training.plan import Method
from keras_llm.training.settings import Settings
from keras_llm.utils.keywords import with_keywords


@with_keywords(RunSettings, TuningOptions)
def finetune(
    model: CausalLM | PathLike,
    data: Data,
    output: PathLike | None = None,
    *,
    all_tokens: bool = False,
    **options: Unpack[TuningOptions],
) -> Any:
    """Train on the assistant's turns of conversations, and write any `output` folder.

    Args:
        model: A model, which is changed in place, or what `from_pretrained` takes.
        data: A file, a folder, a Hub dataset, a list of those, or rows.
        output: The folder for the model, its checkpoints and its log. Without it none is kept.
        all_tokens: Learn the other turns too.

    Returns:
        The model, with any adapter merged unless the model is quantized.

    Example:
        >>> rows = [{"prompt": "Who are you?", "completion": "A hamster."}]
        >>> tuned = keras_llm.finetune(model, rows, lora_rank=4, steps=1, verbose=False)
    """

    def plan(layout: RowFormat, settings: Settings) -> tuple[RowFormat, Method]:
        return replace(layout, replies_only=not all_tokens), Method()

    return tune("texts", plan, model, data, output, **options)
