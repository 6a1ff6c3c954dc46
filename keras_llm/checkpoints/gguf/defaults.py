"""A generation config, in a file's settings and back."""

from collections.abc import Mapping
from typing import Any

import numpy as np

_KEYS = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
_KEYS["repetition_penalty"] = "penalty_repeat"
_SUPPRESSED = "tokenizer.ggml.suppress_tokens"
# Fields of a generation config that GGUF cannot store.
_UNSAID = (
    "stop_strings bad_words_ids begin_suppress_tokens sequence_bias no_repeat_ngram_size "
    "encoder_no_repeat_ngram_size forced_bos_token_id forced_eos_token_id"
).split()


def generation_config_of(settings: Mapping[str, Any]) -> dict[str, Any]:
    given = {name: settings.get(f"general.sampling.{key}") for name, key in _KEYS.items()}
    found: dict[str, Any] = {k: v for k, v in given.items() if type(v) in (int, float)}
    if found.get("temperature"):
        found["do_sample"] = True
    if isinstance(suppressed := settings.get(_SUPPRESSED), np.ndarray):
        found["suppress_tokens"] = [int(token) for token in suppressed if 0 <= token < 2**30]
    return found


def generation_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    used = {"repetition_penalty": config.get("repetition_penalty")}
    if config.get("do_sample"):
        used = {"temperature": 1.0} | {k: v for k, v in config.items() if v is not None}
    settings: dict[str, Any] = {
        f"general.sampling.{key}": (np.int32 if key == "top_k" else float)(value)
        for name, key in _KEYS.items()
        if isinstance(value := used.get(name), int | float)
    }
    if suppressed := config.get("suppress_tokens"):
        settings[_SUPPRESSED] = list(map(int, suppressed))
    return settings


def unsupported_rule(config: Mapping[str, Any]) -> str | None:
    found = (f"its generation config sets {name}" for name in _UNSAID if config.get(name))
    return next(found, None)
