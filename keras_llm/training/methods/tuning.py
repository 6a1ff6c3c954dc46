"""What `finetune`, `dpo` and `grpo` share: training a given model further."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import keras

from keras_llm import migrations
from keras_llm.architecture.quantization import MODES
from keras_llm.data.corpus import RowFormat
from keras_llm.data.datafiles import Data
from keras_llm.data.layouts import checked_columns
from keras_llm.models.causal_lm import CausalLM
from keras_llm.models.changes import vocabulary
from keras_llm.models.changes.lora import checked_targets
from keras_llm.models.changes.quantizing import is_quantized_as
from keras_llm.models.decoder import decoder_of
from keras_llm.models.io.filling import DEQUANTIZED
from keras_llm.models.pretrained import load, refresh_graph
from keras_llm.training import jobs
from keras_llm.training.callbacks import check_callbacks
from keras_llm.training.jobs import PathLike
from keras_llm.training.plan import Lora, Method, Run
from keras_llm.training.preview import Weights, described, preview
from keras_llm.training.run import train
from keras_llm.training.settings import Settings
from keras_llm.utils.fields import Config

_DEFAULTS = {"steps": 200, "batch_size": 8, "weight_decay": 0.01}
_RATES = {"texts": (1e-4, 1e-3), "pairs": (1e-6, 5e-5), "prompts": (1e-6, 1e-4)}  # whole, and LoRA
Plan = Callable[[RowFormat, Settings], tuple[RowFormat, Method]]


def tune(
    kind: str,
    plan: Plan,
    model: CausalLM | PathLike,
    data: Data,
    output: PathLike | None,
    *,
    lora_rank: int | None = None,
    lora_alpha: float | None = None,
    lora_targets: Sequence[str] | None = None,
    quantize: str | None = None,
    new_tokens: Sequence[str] | None = None,
    train_vision: bool = False,
    validation: Data | None = None,
    columns: Mapping[str, str] | None = None,
    raw: bool = False,
    sanitize_control_tokens: bool = True,
    dtype: str = "auto",
    resume: bool = False,
    overwrite: bool = False,
    dry_run: bool = False,
    callbacks: Sequence[keras.callbacks.Callback] = (),
    verbose: bool = True,
    **settings: Any,
) -> Any:
    check_callbacks(callbacks)
    columns, tokens = checked_columns(columns), vocabulary.checked_tokens(new_tokens)
    lora = _lora(lora_rank, lora_alpha, lora_targets, quantize)
    defaults = _DEFAULTS | {"learning_rate": _RATES[kind][bool(lora)]}
    jobs.settings_for(settings, defaults, None, validation)
    flags = {"resume": resume, "overwrite": overwrite, "dry_run": dry_run, "verbose": verbose}
    with jobs.opened(model, data, validation, output, [], **flags) as (data, held, folder):
        if folder:
            quantize = migrations.quantize_of_older_run(quantize, folder.saved_identity())
            model = _trainable(model, dtype, quantize, bool(lora))
            ids = vocabulary.add_tokens(decoder_of(model), tokens)
            refresh_graph(model)
            lora = lora and replace(lora, token_ids=ids)
        as_held = quantize if lora else DEQUANTIZED
        config, tokenizer, quantized, vision = described(model, as_held, tokens)
        # A quantized model's activations would otherwise take several times what its weights do.
        chosen = jobs.settings_for(settings, defaults | {"remat": bool(quantized)}, config, held)
        size, context = config.architecture.vocab_size, chosen(0).context
        layout = RowFormat(context, size, False, True, sanitize_control_tokens, kind, columns, raw)
        if settings.get("context") is None:
            layout = replace(layout, longest=config.architecture.context)
        layout, method = plan(layout, chosen(0))

        def settings_for(examples: int) -> Settings:
            return chosen(examples * method.copies)

        if not folder:
            checked_targets(
                config, lora.targets if lora else None, vision if train_vision else None
            )
            weights = Weights(jobs.training_dtype(dtype, bool(lora)), lora_rank, quantized)
            return preview(config, tokenizer, data, held, layout, settings_for, weights, vision)
        assert isinstance(model, CausalLM)
        run = Run(model, layout, settings_for, lora, True, method, train_vision)
        return train(run, data, held, folder, callbacks, verbose)


def _lora(rank: Any, alpha: Any, targets: Any, quantize: Any) -> Lora | None:
    given = {"lora_alpha": alpha, "lora_targets": targets, "quantize": quantize}
    checked = Config(given | {"lora_rank": rank})
    checked.choice("quantize", [None, *MODES])
    rank, alpha = (
        checked.optional_count("lora_rank", most=4096),
        checked.optional_number("lora_alpha"),
    )
    if not rank and (name := next((name for name, value in given.items() if value), None)):
        raise ValueError(f"{name} needs a lora_rank.")
    targets = [targets] if isinstance(targets, str) else targets
    return Lora(rank, alpha or 2.0 * rank, targets and list(targets)) if rank else None


def _trainable(
    model: CausalLM | PathLike, dtype: str, quantize: str | None, lora: bool
) -> CausalLM:
    """With LoRA, what a checkpoint holds quantized stays so."""
    if not isinstance(model, CausalLM):
        model = load(
            CausalLM,
            model,
            jobs.training_dtype(dtype, lora),
            quantize=quantize if lora else DEQUANTIZED,
        )
    else:
        jobs.check_own_dtype(model, dtype)
        if quantize and not is_quantized_as(decoder_of(model), quantize):
            model.quantize(quantize)
    assert isinstance(model, CausalLM)
    jobs.check_trainable(model, lora)
    return model
