"""Keeps what was typed into a message from being read as the template's own tokens.

`BREAK` goes inside each such token before the template runs, so the tokenizer does not find it.
The normaliser then removes `BREAK`, and the characters are encoded like any others.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import tokenizers
from tokenizers import normalizers

from keras_llm.text.chat_template import render
from keras_llm.text.declared import find_in_raw_text

BREAK = "\ufdd0"  # a noncharacter, which Unicode keeps for a program's own use
# A model's reasoning and calls have special tokens, and a system message may switch them on.
TRUSTED_ROLES = ("assistant", "system", "developer")
_UNTRUSTED = ("tools", "documents", "tool_responses")


class Tokens:
    """A set of tokens, as they are found in text."""

    def __init__(self, texts: Collection[str]) -> None:
        self.texts = sorted((t for t in texts if len(t) > 1 and t.strip()), key=_longest_first)
        self.pattern = re.compile("|".join(map(re.escape, self.texts)) or "(?!)")
        self._start = re.compile(f"(?={self.pattern.pattern})(.)", re.DOTALL)

    def broken(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._start.sub(rf"\1{BREAK}", value)
        if isinstance(value, list | tuple):
            return (tuple if isinstance(value, tuple) else list)(map(self.broken, value))
        if not isinstance(value, Mapping):
            return value
        fields = {self.broken(key): self.broken(item) for key, item in value.items()}
        if isinstance(text := fields.get("text"), str):  # the next part could complete a token
            fields["text"] = self._with_broken_end(text)
        return fields

    def _with_broken_end(self, text: str) -> str:
        kept = text.rstrip()
        for start in range(max(len(kept) - len("".join(self.texts[:1])), 0), len(kept)):
            if any(token.startswith(kept[start:]) for token in self.texts):
                return text[: start + 1] + BREAK + text[start + 1 :]
        return text


def _longest_first(text: str) -> tuple[int, str]:
    return -len(text), text


class Controls:
    """The tokens of one tokenizer and template.

    Attributes:
        added: Every token that is found before the text is split.
        frame: Those that open and close a turn. No message may hold them.
        typed: Those and the special ones. A user or a tool cannot write them.
    """

    def __init__(self, pipeline: Any, template: str, named: dict[str, str]) -> None:
        added = pipeline.get_added_tokens_decoder().values()
        self.added = Tokens([token.content for token in added])
        ends = set(self.added.texts) & {named.get("bos_token"), named.get("eos_token")}
        self.frame = Tokens({*ends, *self._around_turns(template, named)})
        self.typed = Tokens({*self.frame.texts, *(t.content for t in added if t.special)})

    def _around_turns(self, template: str, named: dict[str, str]) -> list[str]:
        roles = ("user", "assistant", "user")
        probe = [{"role": role, "content": BREAK} for role in roles]
        try:
            pieces = render(template, probe, named | {"add_generation_prompt": False}).split(BREAK)
        except ValueError:
            return []
        found = [self.added.pattern.findall(piece) for piece in pieces]
        return found[-3][:1] + found[-2] if len(found) > len(roles) else []

    def guard(
        self, messages: Sequence[Mapping[str, Any]], variables: dict[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        """The same, with a `BREAK` in each token that they may not hold."""
        given = {k: self.typed.broken(v) for k, v in variables.items() if k in _UNTRUSTED}
        return [self._guard(message) for message in messages], variables | given

    def _guard(self, message: Mapping[str, Any]) -> dict[str, Any]:
        own = self.frame if message["role"] in TRUSTED_ROLES else self.typed
        return {k: (self.typed if k in _UNTRUSTED else own).broken(v) for k, v in message.items()}


def without_breaks(pipeline: Any) -> Any:
    """A copy of a pipeline that drops `BREAK`, once it has looked for its added tokens."""
    copy = tokenizers.Tokenizer.from_str(pipeline.to_str())
    steps = [normalizers.Replace(BREAK, ""), copy.normalizer]
    copy.normalizer = normalizers.Sequence([step for step in steps if step is not None])
    find_in_raw_text(copy)  # else they would be looked for again, in the mended text
    return copy
