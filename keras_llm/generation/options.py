"""Generation options: the caller's, over generation_config.json's, over transformers' defaults."""

import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

from keras_llm.families.generation_fields import UNSUPPORTED
from keras_llm.generation.rules import ReasoningBudget, TokenRules
from keras_llm.generation.structured import grammar
from keras_llm.generation.tokens import check_ids
from keras_llm.utils.fields import MAX_CONTEXT, Config


class GenerationOptions(TypedDict, total=False):
    """What every generating method accepts. An omitted one comes from generation_config.json.

    Attributes:
        max_new_tokens: The most tokens to add. Else 256, or 1,024 for a conversation.
        temperature: Divides the logits. 0 is greedy.
        top_k: Sample among this many of the likeliest tokens. 0 allows all. Else 50.
        top_p: Sample among the fewest tokens whose probabilities reach this sum.
        min_p: Drop tokens less likely than this share of the likeliest.
        repetition_penalty: Above 1, makes tokens that have occurred less likely.
        seed: Makes sampling repeatable.
        stop_token_ids: Tokens that end a row. `[]` never stops early.
        stop: A string or several that end a text, and are left out of it.
        min_new_tokens: No stop token is chosen before so many others.
        presence_penalty: Taken off the logit of every token that the new text has.
        frequency_penalty: Taken off it for each time that it has it.
        logit_bias: Added to the logits of some tokens, by their ids.
        suppress_tokens: Ids that are never chosen.
        bad_words_ids: Lists of ids, none of which is ever completed.
        no_repeat_ngram_size: No run of so many tokens occurs twice, the prompt included.
        json_schema: A dict or a Pydantic class, which the new text then satisfies.
        regex: Or a regular expression that it matches whole.
        choices: Or strings of which it is one.
        draft: For speculative decoding, which changes no token: `"ngram"`, `"mtp"`, `"auto"` or a
            small model.
        adapter: The name of one that `load_adapter` keeps apart, or a list with one or None for
            each prompt.
        batch_size: The most prompts of this call that are in progress at once. Else 32.
        progress: Whether to show a bar. By default it does for more prompts than `batch_size`.
    """

    max_new_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    seed: int | None
    stop_token_ids: Sequence[int] | None
    stop: str | Sequence[str] | None
    min_new_tokens: int | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    suppress_tokens: Sequence[int] | None
    bad_words_ids: Sequence[Sequence[int]] | None
    no_repeat_ngram_size: int | None
    json_schema: Any
    regex: str | None
    choices: Sequence[str] | None
    draft: Any
    adapter: str | Sequence[str | None] | None
    batch_size: int | None
    progress: bool | None


class ChatOptions(GenerationOptions, total=False):
    """What a conversation adds. Any other keyword is a variable of the chat template.

    Attributes:
        tools: JSON schemas of the functions that the model may call.
        tool_choice: `"auto"`, `"none"`, `"required"`, or one of the `tools`, which is then called.
        parallel_tool_calls: False allows one call at most.
        enable_thinking: False turns reasoning off, where the template has that variable.
        continue_final_message: Go on with the last message, and open no new turn.
        chat_template: A template, or the name of one of the checkpoint's.
        sanitize_control_tokens: False lets a message hold special tokens, as transformers does.
    """

    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: Any
    parallel_tool_calls: bool | None
    enable_thinking: bool | None
    continue_final_message: bool | None
    chat_template: str | None
    sanitize_control_tokens: bool | None


NAMES = tuple(GenerationOptions.__annotations__)
BATCH_SIZE, TOP_K = 32, 50
NO_CUTOFFS = {"typical_p": 1.0, "epsilon_cutoff": 0.0, "eta_cutoff": 0.0}
_DEFAULTS = {"temperature": 1.0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
_DEFAULTS |= {"min_new_tokens": 0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
_DEFAULTS |= {"batch_size": BATCH_SIZE, "min_length": 0, **NO_CUTOFFS}
_SAMPLING = {"temperature", "top_k", "top_p", "min_p", *NO_CUTOFFS}


@dataclass(frozen=True)
class Options:
    """Checked options.

    `max_length` and `min_length`, which count the prompt, come only from the checkpoint. So do the
    `cutoffs`, which are the values of those in `NO_CUTOFFS`, if any is set.
    """

    max_new_tokens: int
    max_length: int | None
    min_length: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    cutoffs: tuple[float, ...]
    repetition_penalty: float
    seed: int | None
    stop_token_ids: frozenset[int]
    stop: tuple[str, ...]
    min_new_tokens: int
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[int, float]
    rules: TokenRules | None
    constraint: str | None
    batch_size: int
    progress: bool | None
    reasoning_budget: ReasoningBudget | None = None

    def check_room(self, prompt: Sequence[int]) -> None:
        if self.max_length is not None and len(prompt) >= self.max_length:
            raise ValueError(
                f"The prompt has {len(prompt)} tokens, and the generation config's max_length of "
                f"{self.max_length} counts them. Give max_new_tokens."
            )


def resolve(
    given: Mapping[str, Any],
    generation_config: Mapping[str, Any],
    *,
    end_ids: Iterable[int],
    vocab_size: int,
    default_length: int,
    default_top_k: int = TOP_K,
) -> Options:
    if unknown := [name for name in given if name not in NAMES]:
        raise TypeError(f"{unknown[0]!r} is not an option. The options are {', '.join(NAMES)}.")
    given = {name: value for name, value in given.items() if value is not None}
    stored = {name: value for name, value in generation_config.items() if value is not None}
    if ignored := [k for k, off in UNSUPPORTED.items() if stored.get(k) and stored[k] != off]:
        warnings.warn(
            f"The generation config sets {', '.join(ignored)}, which is not supported and is "
            "ignored.",
            stacklevel=2,
        )
    samples = stored.get("do_sample") or given.keys() & _SAMPLING
    if not samples or given.get("temperature") == 0:  # a value that is not used cannot be wrong
        stored = {name: value for name, value in stored.items() if name not in _SAMPLING}
    fields = Config(stored | given, _DEFAULTS | {"top_k": default_top_k})
    by_length = "max_new_tokens" not in fields and "max_length" in fields
    if "max_new_tokens" in fields:
        default_length = fields.count("max_new_tokens", least=0, most=2**63 - 1)
    stop = given.get("stop", stored.get("stop_strings", ()))
    stop = [stop] if isinstance(stop, str) else stop
    if not isinstance(stop, list | tuple) or not all(isinstance(s, str) and s for s in stop):
        raise ValueError(f"stop is {stop!r}, but must be a non-empty string or a list of them.")
    if constraint := grammar.definition(given):
        if given.get("stop"):
            raise ValueError("A stop string could cut a constrained reply short. Leave `stop` out.")
        stop = ()
    if "stop_token_ids" in given:
        end_ids = check_ids(given["stop_token_ids"], vocab_size, "stop_token_ids")
    cutoffs = tuple(fields.number(name, zero=True, most=1) for name in NO_CUTOFFS)
    return Options(
        max_new_tokens=MAX_CONTEXT if by_length else default_length,
        max_length=fields.count("max_length", most=MAX_CONTEXT) if by_length else None,
        min_length=0 if "min_new_tokens" in fields else fields.count("min_length", least=0),
        temperature=fields.number("temperature", zero=True) if samples else 0.0,
        top_k=fields.count("top_k", least=0, most=MAX_CONTEXT),
        top_p=fields.number("top_p", most=1),
        min_p=fields.number("min_p", zero=True, most=1),
        cutoffs=() if cutoffs == tuple(NO_CUTOFFS.values()) else cutoffs,
        repetition_penalty=fields.number("repetition_penalty"),
        seed=fields.count("seed", least=0, most=2**64 - 1) if "seed" in given else None,
        stop_token_ids=frozenset(end_ids),
        stop=tuple(stop),
        min_new_tokens=fields.count("min_new_tokens", least=0, most=MAX_CONTEXT),
        presence_penalty=fields.signed_number("presence_penalty"),
        frequency_penalty=fields.signed_number("frequency_penalty"),
        logit_bias=_logit_bias(Config(given).section("logit_bias"), vocab_size),
        rules=TokenRules.of(fields, frozenset(end_ids), vocab_size),
        constraint=constraint,
        batch_size=fields.count("batch_size", most=4096),
        progress=fields.flag("progress") if "progress" in given else None,
    )


def _logit_bias(given: dict[Any, Any], vocab_size: int) -> dict[int, float]:
    # JSON's keys are strings.
    keys = [int(key) if isinstance(key, str) and key.isdecimal() else key for key in given]
    ids = check_ids(keys, vocab_size, "logit_bias")
    values = Config(dict(zip(map(str, ids), given.values(), strict=True)), {}, "logit_bias of ")
    return {
        i: -math.inf if values.get(str(i)) == -math.inf else values.signed_number(str(i))
        for i in ids
    }


class PromptTooLongError(ValueError):
    def __init__(self, size: str, context: int) -> None:
        super().__init__(size, context)
        self.size, self.context = size, context

    def __str__(self) -> str:
        return (
            f"The prompt has {self.size}, which leaves no room in the model's context of "
            f"{self.context}. Shorten it."
        )


def check_length(prompt: Sequence[int], context: int) -> None:
    if not prompt:
        raise ValueError("The prompt is empty. Give at least one token to continue from.")
    if len(prompt) >= context:
        raise PromptTooLongError(f"{len(prompt)} tokens", context)
