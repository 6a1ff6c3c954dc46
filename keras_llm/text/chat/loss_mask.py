"""Finds what the assistant says in a rendered conversation, whatever the template's layout.

Marks go into the messages, and show where the template puts each. A turn starts where the
generation prompt would have ended, and ends with the token that closes it.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from keras_llm.text.chat.conversation import Chat
from keras_llm.text.chat.messages import function_of, with_function

Span = tuple[int, int, bool]  # its start, its end, and whether it ends in a tool call
Key = tuple[int, int]  # a message, and one of its calls or its `_CONTENT`
_CONTENT = 0
_MARK = re.compile(r"KerasLlmMark(\d+)x(\d+)x")  # plain letters, which no filter escapes
CLOSING_TAG = re.compile(r"</.+>|\[/.+\]|<[^|].*\|>")  # half of a pair, so it ends no turn
_OPEN_TAG = re.compile(r"[<\[][^<>\[\]\s]*\Z")


def _mark(message: int, part: int = _CONTENT) -> str:
    return f"KerasLlmMark{message}x{part}x"


def _shared(first: str, second: str) -> str:
    return os.path.commonprefix([first, second])  # noqa: RUF071


def _unmarked(marked: str) -> tuple[str, dict[Key, int]]:
    """The text, and where each mark first stood in it."""
    places: dict[Key, int] = {}
    removed = 0
    for found in _MARK.finditer(marked):
        places.setdefault((int(found[1]), int(found[2])), found.start() - removed)
        removed += len(found[0])
    return _MARK.sub("", marked), places


@dataclass(frozen=True)
class Closings:
    """What a template writes after a reply, up to the token that ends the turn.

    Attributes:
        last: After the last message. Empty if it writes no such token.
        earlier: Before the next message; it may be the token that opens that.
        plain: What both have in common, for a template without tokens.
    """

    last: str
    earlier: str
    plain: str

    @classmethod
    def of(cls, chat: Chat) -> Closings:
        roles = ("user", "assistant", "user")
        probe = [{"role": role, "content": _mark(index)} for index, role in enumerate(roles)]
        last = chat.render(probe[:2], False).partition(_mark(1))[2]
        try:
            earlier = chat.render(probe, False).partition(_mark(1))[2].partition(_mark(2))[0]
        except ValueError:  # a template for one exchange
            earlier = last
        added = chat.codec.controls(chat.template).added.pattern
        shared, eos = _shared(last, earlier), chat.codec.named_tokens().get("eos_token")

        def through_token(text: str) -> str:
            if not (token := added.search(text)):
                return ""
            # Some close the answer and then the turn.
            while token[0] != eos and (following := added.match(shared, token.end())):
                if text[following.end() :][:1].isalnum():  # it opens a header
                    break
                token = following
            return text[: token.end()]

        return cls(through_token(last), through_token(earlier), shared)


class Turns:
    """`text` is the rendering of `chat`, without a generation prompt."""

    def __init__(self, chat: Chat, text: str, closings: Closings) -> None:
        self.chat, self.text, self.closings = chat, text, closings
        self.added = chat.codec.controls(chat.template).added.pattern
        self.marked, self.places = self._place_marks()
        self.others = sorted(
            place
            for (index, _), place in self.places.items()
            if chat.messages[index]["role"] != "assistant"
        )

    def spans(self, indices: list[int]) -> list[Span]:
        """Of some assistant messages. One has two if a tool's result lies within it."""
        return [span for index in indices for span in self._spans(index)]

    def _spans(self, index: int) -> list[Span]:
        message, said = self.chat.messages[index], self.places.get((index, _CONTENT))
        numbers = range(1, len(message.get("tool_calls") or ()) + 1)
        calls = [self.places.get((index, number), -1) for number in numbers]
        if -1 in calls:
            raise ValueError(f"The chat template leaves a tool call of message {index} out.")
        if said is None and not calls:
            raise ValueError(f"The reply of message {index} is not found in the rendered chat.")
        start = self._start(index, min(place for place in (said, *calls) if place is not None))
        spans = [(start, self._call_end(index, len(calls)), True)] if calls else []
        if said is not None and (not spans or said > spans[0][1]):
            start = self._content_start(index) if spans else start
            spans.append((start, self._reply_end(said), False))
        if any(start < place < end for start, end, _ in spans for place in self.others):
            raise ValueError(f"The chat template does not show where message {index} ends.")
        return spans

    def _place_marks(self) -> tuple[list[Any], dict[Key, int]]:
        """Only marks that change nothing else in the text are kept."""
        messages = self.chat.messages
        ways = [list(_markings(index, message)) for index, message in enumerate(messages)]
        marked = [each[0] for each in ways]
        if (places := self._places(marked)) is not None:
            return marked, places
        marked, places = list(messages), {}
        for index, each in enumerate(ways):
            for way in each:
                trial = [*marked[:index], way, *marked[index + 1 :]]
                if (found := self._places(trial)) is not None:
                    marked, places = trial, found
                    break
        return marked, places

    def _places(self, marked: list[Any]) -> dict[Key, int] | None:
        try:
            text, places = _unmarked(self.chat.render(marked, False))
        except ValueError:
            return None
        return places if text == self.text else None

    def _after(self, key: Key, end: int, prompting: bool, **changes: Any) -> str:
        """What follows a mark, were the conversation to stop before the message `end`."""
        roles = [message["role"] for message in self.marked[:end]]
        # A few messages decide that, and rendering all for each turn would take quadratic time.
        asked = _last(roles, "user", key[0])
        begin = max(_last(roles, "assistant", key[0]), asked, 0)
        window = [i for i in (0, asked) if 0 <= i < begin and roles[i] != "assistant"]
        window = [i for i in window if i == asked or roles[i] != "user"]
        for chosen in ([*dict.fromkeys(window), *range(begin, end)], range(end)):
            messages = [self.marked[i] for i in chosen]
            if not prompting:
                messages[-1] = {k: v for k, v in messages[-1].items() if k != "tool_responses"}
            try:
                text, places = _unmarked(self.chat.render(messages, prompting, **changes))
            except ValueError:
                continue
            if key in places:
                return text[places[key] :]
        raise ValueError(f"The chat template cannot lay out the first {end} messages alone.")

    def _start(self, index: int, first_mark: int) -> int:
        message = self.chat.messages[index]
        before = [(p, key) for key, p in self.places.items() if key[0] < index and p <= first_mark]
        reasoning = str(message.get("reasoning_content", "")).strip()
        plain = not message.get("tool_calls")
        if not before:
            if not plain or (reasoning and reasoning in self.text[:first_mark]):
                raise ValueError(f"The start of message {index} is not found: nothing precedes it.")
            return self._content_start(index)
        anchor, key = max(before)
        written, prompt = self.text[anchor:first_mark], self._after(key, index, True)
        for thinking in (None, True, False):  # a prompt may open or skip the reasoning
            if thinking is not None and "enable_thinking" not in self.chat.template:
                break
            asked = prompt
            if thinking is not None:
                asked = self._after(key, index, True, enable_thinking=thinking)
            if written.startswith(asked):
                return anchor + len(asked)
        content = str(message.get("content", "")).strip()
        if plain and written.endswith(content) and not (reasoning and reasoning in written):
            return first_mark - len(content)
        return anchor + len(_OPEN_TAG.sub("", _shared(written, prompt)))

    def _content_start(self, index: int) -> int:
        end, content = self.places[index, _CONTENT], self.chat.messages[index]["content"].strip()
        shown = _shared(content[::-1], self.text[max(end - len(content), 0) : end][::-1])
        return end - len(shown.rstrip())

    def _reply_end(self, said: int) -> int:
        closings, rest = self.closings, self.text[said:]
        space = len(rest) - len(rest.lstrip())  # the content's own, or the template's
        for closing in filter(None, (closings.last, closings.earlier)):
            if rest.startswith(closing.lstrip(), space):
                return said + space + len(closing.lstrip())
        if rest.startswith(plain := closings.plain.lstrip(), space) and not closings.last:
            return said + space + len(plain)
        return said  # the turn goes on in the next message

    def _call_end(self, index: int, number: int) -> int:
        named, closings = self.places[index, number], self.closings
        tail = self._after((index, number), index + 1, False)
        shared = _shared(tail, self.text[named : named + len(tail)])
        for closing in filter(None, (closings.last.strip(), closings.earlier.strip())):
            if (found := shared.find(closing)) >= 0:
                return named + found + len(closing)
        tokens = list(self.added.finditer(tail := tail.rstrip()))
        own = tokens and tokens[-1].end() == len(tail) and not CLOSING_TAG.fullmatch(tokens[-1][0])
        if own and shared.startswith(tail):
            return named + len(tail)
        # The result follows at once, and the token that opens it ends the call.
        end = named + len(_OPEN_TAG.sub("", shared).rstrip())
        token = self.added.search(self.text, end)
        if token and not self.text[end : token.start()].strip():
            return token.end()
        if shared.startswith(tail):
            return named + len(shared)
        raise ValueError(f"The chat template does not show where the call of message {index} ends.")


def _last(roles: list[str], role: str, until: int) -> int:
    return next((index for index in range(until, -1, -1) if roles[index] == role), -1)


def _markings(index: int, message: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Ways to mark a message, the best first. A template may test how a content starts or ends."""
    content, calls = message.get("content"), message.get("tool_calls")
    if calls:
        message = message | {
            "tool_calls": [_marked_call(c, index, n) for n, c in enumerate(calls, 1)]
        }
    if isinstance(content, str) and (content.strip() or not calls):
        end = len(content.rstrip())
        start = min(len(content) - len(content.lstrip()), end)
        for at in [end] if message["role"] == "assistant" else [end, (start + end) // 2, start]:
            yield message | {"content": content[:at] + _mark(index) + content[at:]}
    if isinstance(content, list):  # which has an image
        for at in reversed([at for at, part in enumerate(content) if part["type"] == "text"]):
            text = content[at]["text"]
            end = len(text.rstrip())
            marked = content[at] | {"text": text[:end] + _mark(index) + text[end:]}
            yield message | {"content": [*content[:at], marked, *content[at + 1 :]]}
        yield message | {"content": [*content, {"type": "text", "text": _mark(index)}]}
    yield message


def _marked_call(call: dict[str, Any], index: int, number: int) -> dict[str, Any]:
    return with_function(call, name=function_of(call)["name"] + _mark(index, number))
