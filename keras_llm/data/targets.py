"""Turns records into token ids, and marks the ones to learn.

A token that is only context is stored as `~id`, which is negative.
"""

import contextlib
import re
from collections import Counter
from dataclasses import replace
from datetime import datetime
from typing import Any

import numpy as np

from keras_llm.data.images import has_images
from keras_llm.data.layouts import Record
from keras_llm.generation.tokens import shared_length
from keras_llm.text import Tokenizer
from keras_llm.text.chat.conversation import Chat, with_fitting_arguments
from keras_llm.text.chat.loss_mask import CLOSING_TAG, Closings, Turns
from keras_llm.text.chat.parts import images_in
from keras_llm.text.tokenizer import codec_of

_TAG = re.compile(r"<[^<>\s]+>")  # a template may lay out anew what lies between these


class Encoder:
    """`problems` counts the records of which something is not learned, by a phrase for it.

    A template that writes the date is given `now`, so that the same rows give the same tokens.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        replies_only: bool,
        sanitize: bool = True,
        now: datetime | None = None,
        raw: bool = False,
    ) -> None:
        self.now = now or datetime.now()
        self.tokenizer, self.replies_only, self.sanitize = tokenizer, replies_only, sanitize
        self.codec = codec_of(tokenizer)
        self._is_raw = raw or not self.codec.templates  # of a prompt that is a string
        self.problems: Counter[str] = Counter()
        self._eos = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        self._eos_text = tokenizer.decode(self._eos)
        self._added = set(self.codec.pipeline.get_added_tokens_decoder())
        mask = self.codec.pipeline.encode("a").special_tokens_mask
        self._appended = mask[::-1].index(0) if 0 in mask else 0  # by the tokenizer itself
        self._closings: dict[str, Closings] = {}
        self._reply_ends: set[int] = set()
        self._call_ends: set[int] = set()
        self._within: set[int] = set()

    @property
    def ends(self) -> list[int]:
        """The tokens at which a model that has learned these records is to stop."""
        own = (self._call_ends & self._added) - self._within
        own = {token for token in own if not CLOSING_TAG.fullmatch(self.tokenizer.decode([token]))}
        return sorted(self._reply_ends | own)

    def encode(self, record: Record) -> np.ndarray:
        self.problems.update(f"have a column {name}, which is not read" for name in record.unread)
        self._count_warnings(record, record.messages[record.first_target :])
        _refuse_unprepared(record)
        ids, learned = self._encode(record)
        tokens = np.array(ids, "int32")
        return np.where(learned, tokens, ~tokens) if self.replies_only else tokens

    def prompt(self, record: Record) -> list[int]:
        """As the model is given it, to reply to."""
        _refuse_unprepared(record)
        if not record.replies:
            self._count_warnings(record, [])
        if record.pair and (self._is_raw or record.text):
            return self.codec.encode(record.messages[0]["content"], add_special_tokens=True)[0]
        last = record.messages[-1]
        begun = last["role"] == "assistant" and not last.get("tool_calls")
        given = self._given(record) | {"continue_final_message": begun and not record.replies}
        return with_fitting_arguments(self.codec, record.messages, given).ids()

    def with_replies(self, record: Record) -> list[np.ndarray]:
        """As in TRL, replies start where either first differs from the prompt's own tokens."""
        prompt, rows = self.prompt(record), []
        for reply in record.replies:
            if record.pair and (self._is_raw or record.text):
                text = record.messages[0]["content"] + reply[0]["content"]
                rows.append(self._plain(text, True, True)[0])
            else:
                chat, text = self._rendered(replace(record, messages=record.messages + reply))
                rows.append(chat.encode(text)[0])
        self._count_warnings(record, [reply[-1] for reply in record.replies])
        start = min(shared_length(prompt, ids) for ids in rows)
        return [np.array([~i for i in ids[:start]] + ids[start:], "int32") for ids in rows]

    def _count_warnings(self, record: Record, replies: list[Any]) -> None:
        def has_empty(messages: list[Any], role: str) -> bool:
            said = (m for m in messages if m["role"] == role and not m.get("tool_calls"))
            return any(not str(message["content"]).strip() for message in said)

        if has_empty(replies, "assistant"):
            self.problems["have an empty reply"] += 1
        if has_empty(record.messages, "user"):
            self.problems["have an empty prompt"] += 1
        if record.has_nulls:
            self.problems["have a call with a null argument, which is learned as it is"] += 1

    def _given(self, record: Record) -> dict[str, Any]:
        return record.variables | {
            "sanitize_control_tokens": self.sanitize,
            "strftime_now": self.now.strftime,
        }

    def _encode(self, record: Record) -> tuple[list[int], Any]:
        if not record.messages:
            if record.opens and record.closes and not record.text.strip():
                return [], True
            return self._plain(record.text, record.opens, record.closes)[0], True
        if record.pair and self._is_raw:
            prompt, reply = (message["content"] for message in record.messages)
            self._reply_ends.update(self._eos)
            if record.variables:
                self.problems["have tools or variables, and there is no chat template"] += 1
            ids, ends = self._plain(prompt + reply, True, True)
            return ids, [end > len(prompt) for end in ends]
        return self._conversation(record)

    def _plain(self, text: str, opens: bool, closes: bool) -> tuple[list[int], list[float]]:
        """The ids, with one end token if the text closes, and where each ends."""
        if closes and self._eos and text.rstrip().endswith(self._eos_text):
            text = text.rstrip().removesuffix(self._eos_text)
        ids, spans = self.codec.encode(text, add_special_tokens=opens)
        count, end = len(ids) - self._appended * opens, self._eos * closes
        return ids[:count] + end, [stop for _, stop in spans[:count]] + [np.inf] * len(end)

    def _conversation(self, record: Record) -> tuple[list[int], Any]:
        chat, text = self._rendered(record)
        closings = self._closings_of(chat)
        ids, spans = chat.encode(text)
        learned, (starts, ends) = np.zeros(len(ids), bool), np.reshape(spans, (-1, 2)).T
        targets = [
            index
            for index, message in enumerate(chat.messages)
            if message["role"] == "assistant"
            and index >= record.first_target
            and message.get("weight", 1)
        ]
        replies = []
        if self.replies_only or any(chat.messages[index].get("tool_calls") for index in targets):
            # Where all is learned, they only show which token ends a call.
            with contextlib.nullcontext() if self.replies_only else contextlib.suppress(ValueError):
                replies = Turns(chat, text, closings).spans(targets)
        for start, end, is_call in replies:
            first, after = np.searchsorted(ends, start, "right"), np.searchsorted(starts, end)
            learned[first:after], said = True, ids[first:after]
            self._within.update(said[:-1])
            self._call_ends.update(said[-1:] if is_call else ())
        self._count_dropped_content(chat, text, targets)
        if not closings.last and targets[-1:] == [len(chat.messages) - 1]:  # no token ends it
            return ids + self._eos, np.append(learned, np.ones(len(self._eos), bool))
        return ids, learned

    def _rendered(self, record: Record) -> tuple[Chat, str]:
        given = self._given(record)
        opening = Chat(self.codec, [{"role": "user", "content": ""}], given)
        ending = self._closings_of(opening).last.strip()
        messages = [_without_end(m, (self._eos_text, ending)) for m in record.messages]
        chat = with_fitting_arguments(self.codec, messages, given)
        return chat, chat.render(chat.messages, False)

    def _closings_of(self, chat: Chat) -> Closings:
        if chat.template not in self._closings:
            closings = self._closings[chat.template] = Closings.of(chat)
            self._reply_ends.update(chat.encode(closings.last or closings.earlier)[0][-1:])
            self._reply_ends.update(() if closings.last else self._eos)
        return self._closings[chat.template]

    def _count_dropped_content(self, chat: Chat, text: str, targets: list[int]) -> None:
        unread = [name for name in chat.unread() if name != "strftime_now"]
        self.problems.update(f"have {n}, which the chat template does not read" for n in unread)
        # Templates drop the reasoning of earlier turns by design.
        reasoning = targets and chat.messages[targets[-1]].get("reasoning_content")
        if isinstance(reasoning, str) and reasoning.strip() not in text:
            self.problems["have reasoning that the chat template leaves out"] += 1
        parts = [_TAG.split(chat.messages[index].get("content", "")) for index in targets]
        said = [*(each[-1] for each in parts), *(part for each in parts[-1:] for part in each)]
        if any(part.strip() not in text for part in said):
            self.problems["have a reply of which the chat template leaves something out"] += 1


def _refuse_unprepared(record: Record) -> None:
    if has_images(record) and not images_in(record.messages):
        raise ValueError(
            "it has an image. Only finetune and dpo read those, for a model with a vision tower."
        )


def _without_end(message: Any, ends: tuple[str, ...]) -> Any:
    """The template ends the turn, and that is to be learned once."""
    content = message.get("content")
    if message["role"] != "assistant" or not isinstance(content, str):
        return message
    for end in filter(None, ends):
        content = content.rstrip().removesuffix(end) if content.rstrip().endswith(end) else content
    return {**message, "content": content}
