"""Turns records into token ids, and marks the ones to learn.

A token that is only context is stored as `~id`, which is negative.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_llm.text import Tokenizer
from keras_llm.training.records import Record

_MARK = "\U000f0000"  # a private-use character, to see where a template puts a message


class Encoder:
    def __init__(self, tokenizer: Tokenizer, replies_only: bool) -> None:
        self.tokenizer, self.replies_only = tokenizer, replies_only
        self.end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]

    def encode(self, record: Record) -> np.ndarray:
        try:
            ids, learned = self._encode(record)
        except ValueError as error:
            raise ValueError(f"{record.where}: {error}") from error
        tokens = np.array(ids, "int32")
        return np.where(learned, tokens, ~tokens) if self.replies_only else tokens

    def _encode(self, record: Record) -> tuple[list[int], Any]:
        if not record.messages:
            if record.opens and record.closes and not record.text.strip():
                return [], True
            ids = self.tokenizer.encode(record.text, add_special_tokens=record.opens)
            return ids + self.end * record.closes, True
        if record.pair and not self.tokenizer.chat_template:
            prompt, reply = (message["content"] for message in record.messages)
            ids, spans = self.tokenizer._encode_with_spans(prompt + reply, add_special_tokens=True)
            return ids + self.end, [end > len(prompt) for _, end in spans] + [True] * len(self.end)
        text = self._render(record.messages)
        ids, spans = self.tokenizer._encode_with_spans(text, add_special_tokens=False)
        starts, ends = np.reshape(spans, (-1, 2)).T
        learned = np.zeros(len(ids), bool)
        for start, end in self._replies(record, text) if self.replies_only else ():
            learned |= (ends > start) & (starts < end)
        return ids, learned

    def _replies(self, record: Record, text: str) -> Iterator[tuple[int, int]]:
        """Where each assistant turn lies in `text`, with the token that ends it."""
        for index, message in enumerate(record.messages):
            if message["role"] == "assistant" and index >= record.first_target:
                start = self._start(record.messages, index, text)
                # A template may drop the reasoning that precedes the answer.
                content = (message.get("content") or "").rpartition("</think>")[2].strip()
                found = text.find(content, start)
                end = text.find(self._closing, start if found < 0 else found + len(content))
                yield start, len(text) if end < 0 else end + len(self._closing)

    def _start(self, messages: list[Any], index: int, text: str) -> int:
        if index and text.startswith(asked := self._render(messages[:index], prompting=True)):
            return len(asked)
        # The template lays out an earlier turn differently from the last one.
        marked = [*messages[:index], {**messages[index], "content": _MARK}, *messages[index + 1 :]]
        before, found, _ = self._render(marked).partition(_MARK)
        if not found:
            raise ValueError(f"The chat template leaves message {index} out.")
        return next(
            (i for i, (a, b) in enumerate(zip(before, text, strict=False)) if a != b), len(before)
        )

    @functools.cached_property
    def _closing(self) -> str:
        """What the template puts after a reply, up to and including the first special token."""
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _MARK}]
        after = self._render(turns).partition(_MARK)[2]
        ids, spans = self.tokenizer._encode_with_spans(after, add_special_tokens=False)
        for token, (_, end) in zip(ids, spans, strict=True):
            if self.tokenizer._is_special(token):
                return after[:end]
        return after

    def _render(self, messages: list[Any], prompting: bool = False) -> str:
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=prompting)
