"""The tokens that a generation config forbids, favours or forces, as in transformers."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from keras_llm.generation.tokens import check_ids
from keras_llm.utils.fields import MAX_CONTEXT, Config

NAMES = (
    "suppress_tokens begin_suppress_tokens bad_words_ids sequence_bias no_repeat_ngram_size "
    "encoder_no_repeat_ngram_size forced_bos_token_id forced_eos_token_id"
).split()


@dataclass(frozen=True)
class TokenRules:
    """Each is named as its field, but for the first.

    Attributes:
        biases: What is added to a token's logit, by the tokens that must come just before it.
            That is `sequence_bias`, `bad_words_ids` and `suppress_tokens` together.
    """

    biases: Mapping[tuple[int, ...], Mapping[int, float]]
    begin_suppress_tokens: list[int]
    no_repeat_ngram_size: int
    encoder_no_repeat_ngram_size: int
    forced_bos_token_id: list[int]
    forced_eos_token_id: list[int]

    @classmethod
    def of(cls, fields: Config, end_ids: Collection[int], vocab_size: int) -> TokenRules | None:
        if all(fields.get(name) in (None, [], {}) for name in NAMES):
            return None

        def ids(name: str, size: int = vocab_size) -> list[int]:
            value = [] if fields.get(name) is None else fields.get(name)
            listed = check_ids([value] if isinstance(value, int) else value, size, name)
            return [token for token in listed if token < vocab_size]

        def size(name: str) -> int:
            return fields.count(name, least=0, most=MAX_CONTEXT) if fields.get(name) else 0

        words = _sequences(fields, "bad_words_ids", vocab_size)
        biased = _sequences(fields, "sequence_bias", vocab_size)
        biased += [(word, bias) for word, bias in words if word[1:] or word[0] not in end_ids]
        biased += [((token,), -math.inf) for token in ids("suppress_tokens", MAX_CONTEXT)]
        biases: dict[tuple[int, ...], dict[int, float]] = {}
        for (*before, token), bias in biased:
            biases.setdefault(tuple(before), {})[token] = bias
        return cls(
            biases,
            ids("begin_suppress_tokens", MAX_CONTEXT),
            size("no_repeat_ngram_size"),
            size("encoder_no_repeat_ngram_size"),
            ids("forced_bos_token_id"),
            ids("forced_eos_token_id"),
        )

    def forbidden(self) -> list[list[int]]:
        """The runs of tokens that are never completed."""
        runs = (([*run, t], bias) for run, own in self.biases.items() for t, bias in own.items())
        return [run for run, bias in runs if bias == -math.inf]

    def apply(self, bias: np.ndarray, token_ids: Sequence[int], prompt: int, is_last: bool) -> None:
        """Add to the `bias` [vocab] of the next token. `prompt` is the prompt's length."""
        forced = self.forced_bos_token_id if len(token_ids) == 1 else []
        if forced := (is_last and self.forced_eos_token_id) or forced:
            bias[:] = -np.inf
            bias[forced] = 0
            return
        for length in set(map(len, self.biases)):
            ending = tuple(token_ids[len(token_ids) - length :])
            if length <= len(token_ids) and (added := self.biases.get(ending)):
                bias[list(added)] += list(added.values())
        if len(token_ids) == prompt + (prompt == 1 and bool(self.forced_bos_token_id)):
            bias[self.begin_suppress_tokens] = -np.inf
        bias[_repeats(token_ids, token_ids, self.no_repeat_ngram_size)] = -np.inf
        bias[_repeats(token_ids, token_ids[:prompt], self.encoder_no_repeat_ngram_size)] = -np.inf


@dataclass(frozen=True)
class ReasoningBudget:
    """After so many `tokens` of a reply, reasoning that is open is given its `closing` token.

    `opening` is None if the prompt has opened it.
    """

    tokens: int
    opening: int | None
    closing: int

    def is_spent(self, new: Sequence[int]) -> bool:
        has_begun = self.opening is None or self.opening in new[:2]
        return len(new) >= self.tokens and has_begun and self.closing not in new


def _repeats(token_ids: Sequence[int], source: Sequence[int], size: int) -> Any:
    """The tokens with which `token_ids` would end in an n-gram that `source` has."""
    if not 0 < size <= len(source):
        return []
    ngrams = sliding_window_view(np.array(source), size)
    return ngrams[(ngrams[:, :-1] == token_ids[len(token_ids) - size + 1 :]).all(axis=1), -1]


def _sequences(fields: Config, name: str, vocab_size: int) -> list[tuple[tuple[int, ...], float]]:
    """Each with its bias. A bad word's is minus infinity."""
    value, is_paired = fields.get(name) or [], name == "sequence_bias"
    try:
        listed = value.items() if isinstance(value, Mapping) else value
        pairs = listed if is_paired else [(word, -math.inf) for word in listed]
        found = [(tuple(check_ids(ids, vocab_size, name)), float(bias)) for ids, bias in pairs]
    except TypeError:
        fields.refuse(name, "a list of [ids, bias] pairs" if is_paired else "a list of id lists")
    return [(ids, bias) for ids, bias in found if ids]
