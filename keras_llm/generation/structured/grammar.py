"""Which tokens keep a reply within a JSON schema, a regular expression or a list of choices."""

from __future__ import annotations

import codecs
import contextlib
import json
import weakref
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from keras_llm.generation.structured import trial
from keras_llm.generation.tokens import shared_length
from keras_llm.text.chat.schemas import Schema, patterns_in, simplified
from keras_llm.text.codec import Codec
from keras_llm.text.pipelines import is_decoded_as_written
from keras_llm.text.streaming import StopStrings
from keras_llm.utils.fields import Config

NAMES = ("json_schema", "regex", "choices")
# With free whitespace a model can run on for ever. Leniency would let a reply break its schema.
JSON_OPTIONS: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
JSON_OPTIONS |= {"lenient": False, "coerce_one_of": False}
_MOST_OPTIONAL = 4096
_END = "<|end of the constraint|>"
_vocabularies: weakref.WeakKeyDictionary[Codec, dict[Any, Any]] = weakref.WeakKeyDictionary()


class DeadEndError(ValueError):
    """A row's own options let it go no further."""


def definition(given: Mapping[str, Any]) -> str | None:
    """The one constraint among the options, checked, and as llguidance spells it."""
    named = [name for name in NAMES if given.get(name) is not None]
    if not named:
        return None
    if named[1:]:
        raise ValueError(f"Give one of {' and '.join(named)}, and not both.")
    import llguidance

    name, value = named[0], given[named[0]]
    if name == "json_schema":
        value = value.model_json_schema() if hasattr(value, "model_json_schema") else value
        if not isinstance(value, Mapping):
            Config(given).refuse(name, "a dict or a Pydantic class")
        text = llguidance.LLMatcher.grammar_from_json_schema(dict(value), overrides=JSON_OPTIONS)
        check_patterns(patterns_in(value), name)
    elif name == "regex":
        if not isinstance(value, str):
            Config(given).refuse(name, "a string")
        check_patterns([value], name)
        text = llguidance.LLMatcher.grammar_from_regex(value)
    else:
        listed = isinstance(value, list | tuple) and value
        if not listed or not all(isinstance(choice, str) for choice in value):
            Config(given).refuse(name, "a list of one or more strings")
        spelt = (json.dumps(choice, ensure_ascii=False) for choice in value)
        text = llguidance.LLMatcher.grammar_from_lark("start: " + " | ".join(spelt))
    check(text, name)
    return text


def check(text: str, name: str, vocabulary: Any = None) -> None:
    if problem := _problem_of(text, vocabulary):
        raise ValueError(f"This {name} cannot be enforced: {problem:.400}")


def check_patterns(patterns: Iterable[str], name: str) -> None:
    """Matching takes memory by the square of the optional parts, which compiling does not show."""
    if sum(pattern.count(sign) for pattern in patterns for sign in "?*{(") > _MOST_OPTIONAL:
        raise ValueError(
            f"This {name} cannot be enforced: it has over {_MOST_OPTIONAL:,} groups and repeats."
        )


def _problem_of(text: str, vocabulary: Any) -> str:
    import llguidance

    if not trial.survives(text):
        return f"it is nested too deeply, or takes over {trial.SECONDS} seconds to compile."
    return " ".join(llguidance.LLMatcher.validate_grammar_with_warnings(text, vocabulary)[1])


def enforceable_part(schema: Schema) -> Schema:
    """For a schema that is not strict. At worst that is any JSON."""
    for part in (schema, simplified(schema), {"type": schema.get("type")}):
        with contextlib.suppress(ValueError):
            definition({"json_schema": part})
            return part
    return {}


def vocabulary_of(codec: Codec, size: int) -> Any:
    import llguidance

    known = _vocabularies.setdefault(codec, {})
    if size not in known:
        pipeline = json.loads(codec.pipeline.to_str())
        if (decoder := pipeline["decoder"] or {}).get("type") == "Metaspace":  # which it lacks
            spaces = {"type": "Replace", "pattern": {"String": decoder["replacement"]}}
            steps = [spaces | {"content": " "}, {"type": "ByteFallback"}]
            pipeline["decoder"] = {"type": "Sequence", "decoders": steps}
        for token in pipeline["added_tokens"]:
            if is_decoded_as_written(decoder, token["content"]):  # it would misread the accents
                unused = f"<unused {token['id']}>"
                if pipeline["model"]["vocab"].pop(token["content"], None) is not None:
                    pipeline["model"]["vocab"][unused] = token["id"]
                token |= {"content": unused, "special": True}
        # One more token stands for the end, so that a model needs none of its own.
        end = max(codec.pipeline.get_vocab().values()) + 1
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        pipeline["added_tokens"].append({"id": end, "content": _END, "special": True, **flags})
        known[size] = llguidance.LLTokenizer(json.dumps(pipeline), max(size, end + 1), end)
    return known[size]


class Grammar:
    """A row's constraint. Its methods take the row's new tokens, and follow them back or forth.

    `reasoning_end` is the token that closes the reasoning, if a reply may have some.
    """

    def __init__(self, start: Any, vocabulary: Any, size: int, reasoning_end: int | None) -> None:
        self._start, self.vocabulary, self._size = start, vocabulary, size
        self.reasoning_end = reasoning_end
        self.reset()

    @classmethod
    def of(cls, text: str, codec: Codec, size: int, reasoning_end: int | None = None) -> Grammar:
        import llguidance

        vocabulary = vocabulary_of(codec, size)
        start = llguidance.LLMatcher(vocabulary, text, log_level=0)
        if start.is_error():
            raise ValueError(f"The constraint cannot be enforced: {start.get_error()}")
        return cls(start, vocabulary, size, reasoning_end)

    def copy(self) -> Grammar:
        return Grammar(self._start, self.vocabulary, self._size, self.reasoning_end)

    def reset(self) -> None:
        self._matcher, self._taken = self._start.deep_copy(), list[int]()

    def _after(self, tokens: list[int]) -> Any:
        if (shared := shared_length(tokens, self._taken)) < len(self._taken):
            self._matcher.rollback(len(self._taken) - shared)
        if tokens[shared:]:
            self._matcher.consume_tokens(tokens[shared:])
        self._taken = list(tokens)
        return self._checked()

    def _checked(self) -> Any:
        if self._matcher.is_error():
            problem = self._matcher.get_error().partition("\n")[0]
            raise DeadEndError(f"The constraint could not be followed any further: {problem}")
        return self._matcher

    def allowed(self, tokens: list[int], stop_ids: Collection[int], may_stop: bool) -> np.ndarray:
        """[vocab]. A reply that cannot go on may stop, whatever `may_stop` says."""
        matcher = self._after(tokens)
        mask = np.frombuffer(matcher.compute_logit_bias(), "uint8") > 0
        mask[self.vocabulary.eos_token] = False
        only = int(mask.argmax())
        if np.count_nonzero(mask) == 1 and not matcher.validate_tokens([only]):
            # llguidance forces an added token where the text spells it, and then refuses it.
            initial = self.vocabulary.decode_str([only])[:1]
            mask[[only, self.vocabulary.greedy_tokenize(initial)[0]]] = False, True
        mask = mask[: self._size]
        if self._checked().is_accepting() and (stops := [i for i in stop_ids if i < self._size]):
            mask[stops] = False
            mask[stops] = may_stop or not mask.any()
        return mask

    def stops_at(self, tokens: list[int], token: int, stop_ids: Collection[int]) -> bool:
        """Within the text, a stop token is text. With none at all, a reply ends when it must."""
        if token in stop_ids and self._after(tokens).is_accepting():
            return True
        return self._after([*tokens, token]).is_stopped() and not stop_ids

    def valid_part(self, tokens: list[int], drafts: list[int]) -> list[int]:
        return drafts[: self._after(tokens).validate_tokens(drafts)] if drafts else []


class ExactText:
    """`TextStream` for a constrained reply: the very bytes that the grammar saw."""

    hidden = ()

    def __init__(self, grammar: Grammar, stop: Sequence[str]) -> None:
        self._vocabulary, self._stop = grammar.vocabulary, StopStrings(stop)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    @property
    def stopped(self) -> str:
        return self._stop.stopped

    def push(self, token: int) -> str:
        return self._stop.push(self._decoder.decode(self._vocabulary.decode_bytes([token])))

    def finish(self) -> str:
        return "" if self.stopped else self._stop.finish() + self._decoder.decode(b"", final=True)
