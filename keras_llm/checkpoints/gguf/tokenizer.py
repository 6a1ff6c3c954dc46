"""A file's tokenizer, chat templates and stop tokens. It gives the ids that llama.cpp gives."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from keras_llm.checkpoints.gguf import rules
from keras_llm.support.fields import Config
from keras_llm.text import Tokenizer, sentencepiece
from keras_llm.text.pipelines import add_ends

_PREFIX, _TEMPLATE = "tokenizer.ggml.", "tokenizer.chat_template"
_NAMED = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_OF_PIECES = {"bos_token_id": 1, "eos_token_id": 2, "unknown_token_id": 0, "add_space_prefix": True}
# A file names one end, or two. Like llama.cpp, we know the others by their text.
_ENDS = (
    "<|eot_id|> <|eom_id|> <|eot|> <|end_of_text|> <|im_end|> <|endoftext|> <|end|> <|return|> "
    "<|call|> <end_of_turn> <eos> <turn|> <|tool_response> <|user|> <|observation|>"
).split()


class Vocabulary:
    """With no `tokens`, the file has no tokenizer."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        own = {k.removeprefix(_PREFIX): v for k, v in settings.items() if k.startswith(_PREFIX)}
        self._all, self._model = settings, str(own.get("model", "none"))
        self._settings = Config(own, _OF_PIECES if self._model == "llama" else {}, _PREFIX)
        self.tokens = [] if self._model in ("none", "no_vocab") else self._texts("tokens")
        self._types = self._numbers("token_type", rules.NORMAL)

    def _texts(self, key: str) -> list[str]:
        if not isinstance(texts := self._settings.get(key), list):
            self._settings.refuse(key, "a list of strings")
        return texts

    def _numbers(self, key: str, default: float) -> np.ndarray:
        if (values := self._settings.get(key)) is None or not self.tokens:
            return np.full(len(self.tokens), default)
        if not isinstance(values, np.ndarray) or len(values) != len(self.tokens):
            self._settings.refuse(key, "a list with a number for each token")
        return values

    def id_of(self, name: str) -> int | None:
        index = self._settings.get(f"{name}_token_id")
        return index if type(index) is int and 0 <= index < len(self.tokens) else None

    def _added(self) -> dict[str, int]:
        whole = np.isin(self._types, (rules.CONTROL, rules.ADDED, rules.UNKNOWN))
        return {self.tokens[index]: index for index in np.flatnonzero(whole).tolist()}

    def end_ids(self) -> list[int]:
        added = self._added()
        if "<|return|>" in added:  # in gpt-oss, <|end|> closes a message within the reply
            added.pop("<|end|>", None)
        ends = [*map(self.id_of, ("eos", "eot", "eom")), *map(added.get, _ENDS)]
        return [end for end in dict.fromkeys(ends) if end is not None]

    def tokenizer(self) -> Tokenizer | None:
        if not self.tokens:
            return None
        kind = self._settings.choice("model", ["gpt2", "llama", "gemma4"])
        rule = self._rule() if kind == "gpt2" else None
        pipeline = self._of_bytes(rule) if rule else self._of_pieces()
        strips = bool(re.search("phi-?3", str(self._all.get("general.name")), re.IGNORECASE))
        pipeline.add_tokens(
            [
                tokenizers.AddedToken(
                    text,
                    special=bool(self._types[index] != rules.ADDED),
                    normalized=False,
                    rstrip=strips and text not in ("<unk>", "<s>", "<|endoftext|>"),
                )
                for text, index in self._added().items()
            ]
        )
        ids = {f"{ours}_token": self.id_of(theirs) for ours, theirs in _NAMED.items()}
        named: dict[str, Any] = {k: self.tokens[i] for k, i in ids.items() if i is not None}
        adds = {"add_bos_token": not rule or rule.adds_bos, "add_eos_token": False}
        adds |= {name: self._settings.flag(name) for name in adds if name in self._settings}
        add_ends(pipeline, named | adds)
        templates = {
            key.removeprefix(_TEMPLATE).lstrip(".") or "default": text
            for key, text in self._all.items()
            if key == _TEMPLATE or key.startswith(f"{_TEMPLATE}.")
        }
        return Tokenizer(pipeline, named, templates)

    def _rule(self) -> rules.Rule:
        if (name := str(self._settings.get("pre") or "default")) not in rules.BY_NAME:
            raise ValueError(
                f"its tokenizer splits text by the rule {name!r:.40}, which is not supported. "
                f"These are: {', '.join(rules.BY_NAME)}."
            )
        return rules.BY_NAME[name]

    def _bpe(self, merges: list[tuple[str, str]], **options: Any) -> Any:
        """The unused tokens at the end only fill up the embedding."""
        size = int(np.flatnonzero(self._types != rules.UNUSED).max(initial=0)) + 1
        last = {text: index for index, text in enumerate(self.tokens[:size])}
        vocab = {
            text if text and last[text] == index else f"[UNUSED{index}]": index
            for index, text in enumerate(self.tokens[:size])
        }
        usable = [(a, b) for a, b in merges if a in vocab and b in vocab and a + b in vocab]
        return tokenizers.Tokenizer(models.BPE(vocab, usable, **options))

    def _listed_merges(self) -> list[tuple[str, str]]:
        cuts = ((merge, merge.find(" ", 1)) for merge in self._texts("merges"))
        return [(merge[:cut], merge[cut + 1 :]) for merge, cut in cuts]

    def _of_bytes(self, rule: rules.Rule) -> Any:
        pipeline = self._bpe(self._listed_merges(), ignore_merges=rule.ignore_merges)
        splits = [
            pre_tokenizers.Digits(individual_digits=True)
            if step == rules.DIGITS
            else pre_tokenizers.Split(tokenizers.Regex(step), "isolated")
            for step in rule.steps
            if step != rules.GPT2
        ]
        last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=rules.GPT2 in rule.steps)
        pipeline.pre_tokenizer = pre_tokenizers.Sequence([*splits, last])
        pipeline.decoder = decoders.ByteLevel()
        return pipeline

    def _of_pieces(self) -> Any:
        if self._model == "gemma4":
            merges = self._listed_merges()
        else:
            ranked = np.argsort(-self._numbers("scores", 0).astype("float64"), kind="stable")
            normal = ranked[self._types[ranked] == rules.NORMAL]
            merges = sentencepiece.merges_of([self.tokens[index] for index in normal.tolist()])
        unknown = self.id_of("unknown")
        named = {} if unknown is None else {"unk_token": self.tokens[unknown], "fuse_unk": True}
        pipeline = self._bpe(merges, byte_fallback=True, **named)
        steps: list[Any] = [normalizers.Replace(" ", sentencepiece.SPACE)]
        if adds_space := self._settings.flag("add_space_prefix"):
            steps.insert(0, normalizers.Prepend(sentencepiece.SPACE))
        pipeline.normalizer = normalizers.Sequence(steps)
        pipeline.decoder = sentencepiece.decoder(adds_space)
        return pipeline
