"""From a row, in any of the layouts that datasets have, to a record."""

import contextlib
import json
import os
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from keras_llm.data import nulls
from keras_llm.data.messages import as_messages, template_variables

Fields = dict[str, Any]
# The columns that make a layout, and those that only go with one.
_DECIDING = (
    "text messages conversations prompt completion instruction output chosen rejected".split()
)
COLUMNS = (*_DECIDING, "input", "history", "system", "tools", "documents", "chat_template_kwargs")
COLUMNS += ("images", "image")
_REPLIES = ("completion", "output", "chosen", "rejected")
_QUESTIONS = {"question", "query", "input", "system"}  # then a shared beginning is chance
_WANTED = {
    "texts": '"text", "messages", "conversations", "prompt" and "completion", or "instruction" '
    'and "output"',
    "pairs": '"chosen" and "rejected", with or without a "prompt"',
    "prompts": '"prompt"',
}


@dataclass(frozen=True)
class Record:
    """A text or a conversation.

    Attributes:
        where: Its file and line, for messages.
        text: A document, or a piece of one. `opens` and `closes` say which piece.
        messages: A conversation. Only those from `first_target` on are replies to learn.
        pair: The messages were given as a prompt and a completion in plain text.
        variables: The chat template's, such as `tools`.
        unread: Columns that look like a part of the conversation, and are none.
        replies: A chosen and a rejected one, which follow the messages.
        row: All of a prompt's columns.
        has_nulls: In a call's arguments, where they may be meant or may be Arrow's padding.
        images: Those of its own column.
        folder: From which the paths of its images start.
    """

    where: str
    text: str = ""
    opens: bool = True
    closes: bool = True
    messages: list[Any] = field(default_factory=list)
    first_target: int = 0
    pair: bool = False
    variables: dict[str, Any] = field(default_factory=dict)
    unread: tuple[str, ...] = ()
    replies: tuple[list[Any], ...] = ()
    row: Fields = field(default_factory=dict)
    has_nulls: bool = False
    images: tuple[Any, ...] = ()
    folder: Path = Path()


def checked_columns(columns: Mapping[str, str] | None) -> dict[str, str]:
    if not isinstance(columns, Mapping | None):
        raise TypeError(
            'columns must map our names to the data\'s, as {"prompt": "question"} does.'
        )
    for ours, theirs in (columns or {}).items():
        if str(ours).lower() not in COLUMNS or not isinstance(theirs, str):
            raise ValueError(
                f"columns has {ours}={theirs}. Our name comes first, as in prompt=question, and is "
                f"one of {', '.join(COLUMNS)}."
            )
    return {ours.lower(): theirs for ours, theirs in (columns or {}).items()}


def record_of(where: str, row: Any, kind: str, columns: Mapping[str, str]) -> Record:
    """`kind` is "texts", "pairs" or "prompts". `columns` give the row's name for each of ours."""
    row = row if isinstance(row, Mapping) else {}
    found = ", ".join(f"{k} ({type(v).__name__})" for k, v in row.items()) or "none of them"
    spelt = _spellings(where, row, {*COLUMNS, *_QUESTIONS, *columns.values()})
    if missing := [name for name in columns.values() if name not in spelt]:
        raise ValueError(f"{where} has no column {missing[0]}. It has {found}.")
    mapped = _filled({ours: row[spelt[theirs]] for ours, theirs in columns.items()})
    taken = {spelt[theirs] for theirs in columns.values()}
    usual = {theirs: ours for ours, theirs in spelt.items()}
    fields = _filled({usual.get(k, k): v for k, v in row.items() if k not in taken})
    others = {name: value for name, value in fields.items() if name not in _DECIDING}
    read = {"texts": _text, "pairs": _pair, "prompts": _prompt}[kind]
    # The layout that was asked for comes before any other that the row has.
    asked = kind == "texts" and _text(where, others | mapped, "system" in mapped)
    if not (record := asked or read(where, fields | mapped)):
        raise ValueError(
            f"{where} needs {_WANTED[kind]}, as strings or messages. It has {found}. Map other "
            "names with --columns, as in prompt=question."
        )
    record = replace(_without_padding(record), images=_images(fields | mapped))
    return replace(record, row={**row, **record.row}) if kind == "prompts" else record


def _images(fields: Fields) -> tuple[Any, ...]:
    given = fields.get("images", fields.get("image", ()))
    each = given if isinstance(given, list | tuple) else [given]
    return tuple(image for image in each if not (isinstance(image, str) and not image.strip()))


def _spellings(where: str, row: Fields, names: set[str]) -> dict[str, str]:
    """How the row spells each of `names` that it has. Letter case counts only to choose."""
    alike, found = defaultdict[str, list[str]](list), {}
    for theirs in row:
        alike[str(theirs).strip().casefold()].append(theirs)
    for name in names:
        match [name] if name in row else alike.get(name.casefold(), []):
            case [theirs]:
                found[name] = theirs
            case [one, other, *_] if not names & {*alike[name.casefold()]}:
                raise ValueError(f"{where} has both {one} and {other}. Choose with --columns.")
    return found


def _without_padding(record: Record) -> Record:
    tools = record.variables.get("tools")
    (messages, cleaned), *others = (
        nulls.without_padding(turns, tools) for turns in (record.messages, *record.replies)
    )
    variables = record.variables | ({"tools": cleaned} if tools else {})
    return replace(
        record, messages=messages, variables=variables, replies=tuple(m for m, _ in others)
    )


def _filled(row: Fields) -> Fields:
    """Without its empty cells, which pandas gives as NaN. A reply that is a number is text."""
    fields = {k: v for k, v in row.items() if not (v is None or (type(v) is float and v != v))}
    numbers = (name for name in _REPLIES if type(fields.get(name)) in (int, float))
    return fields | {name: str(fields[name]) for name in numbers}


def _message(role: str, content: Any) -> list[Any]:
    return [{"role": role, "content": content}]


def _with_system(fields: Fields, turns: list[Any]) -> list[Any]:
    """Prepend the `system` column as a message, unless the turns begin with one."""
    system, has_one = fields.get("system"), any(turn["role"] == "system" for turn in turns[:1])
    if isinstance(system, str) and system and not has_one:
        return _message("system", system) + turns
    return turns


def _alpaca(where: str, fields: Fields) -> list[Any]:
    """The messages of an Alpaca row, up to its `output`: system, history and instruction."""
    asked = "\n".join(
        part for name in ("instruction", "input") if (part := str(fields.get(name, "")))
    )
    history = fields.get("history") or []
    with contextlib.suppress(json.JSONDecodeError, RecursionError):
        history = json.loads(history) if isinstance(history, str) else history
    if not isinstance(history, list | tuple) or not all(
        isinstance(pair, list | tuple) and len(pair) == 2 for pair in history
    ):
        raise ValueError(f"{where}: history must list pairs of a question and its answer.")
    turns = [
        t for user, reply in history for t in _message("user", user) + _message("assistant", reply)
    ]
    return _with_system(fields, as_messages(where, "history", turns + _message("user", asked)))


def _text(where: str, fields: Fields, has_system: bool = False) -> Record | None:
    def conversation(turns: list[Any], *stray: str, **kind: Any) -> Record:
        if has_system and (opened := _with_system(fields, turns)) is not turns:
            first = kind.get("first_target", 0) + 1
            return conversation(opened, *set(stray) - {"system"}, first_target=first)
        unread, variables = tuple(filter(fields.get, stray)), template_variables(where, fields)
        return Record(where, messages=turns, variables=variables, unread=unread, **kind)

    match fields:
        case {"messages": messages}:
            return conversation(as_messages(where, "messages", messages), "system", "completion")
        case {"prompt": str(prompt), "completion": str(reply)}:
            return conversation(
                _message("user", prompt) + _message("assistant", reply), "system", pair=True
            )
        case {"prompt": list(prompt), "completion": list(reply)}:
            turns = as_messages(where, "prompt", prompt) + as_messages(where, "completion", reply)
            return conversation(turns, "system", first_target=len(prompt))
        case {"prompt": str(), "completion": list()} | {"prompt": list(), "completion": str()}:
            raise ValueError(f"{where}: prompt and completion must be two strings or two lists.")
        case {"conversations": list(turns)}:
            return conversation(_with_system(fields, as_messages(where, "conversations", turns)))
        case {"instruction": str(), "output": str(reply)}:
            turns = _alpaca(where, fields) + _message("assistant", reply)
            return conversation(turns, pair=len(turns) == 2)
        case {"text": str(text)}:
            return Record(where, text)
    return None


def _prompt(where: str, fields: Fields) -> Record | None:
    name = next((name for name in ("prompt", "messages", "conversations") if name in fields), "")
    if isinstance(prompt := fields.get(name), str):
        turns = _with_system(fields, _message("user", prompt))
    elif name:
        turns = _with_system(fields, as_messages(where, name, prompt))
        prompt = turns = (
            turns[:-1] if name != "prompt" and turns[-1]["role"] == "assistant" else turns
        )
    elif isinstance(fields.get("instruction"), str):
        turns = _alpaca(where, fields)
        prompt = turns if turns[1:] else turns[0]["content"]
    else:
        return None
    plain = isinstance(prompt, str) and len(turns) == 1
    variables = template_variables(where, fields)
    return Record(where, messages=turns, pair=plain, variables=variables, row={"prompt": prompt})


def _pair(where: str, fields: Fields) -> Record | None:
    """A preference pair. With no prompt column, the replies' common prefix is the prompt."""
    if not fields.keys() >= {"chosen", "rejected"}:
        return None
    given = {name: fields[name] for name in ("chosen", "rejected")}
    is_text, prompt = all(isinstance(each, str) for each in given.values()), _prompt(where, fields)
    if is_text and not prompt:
        # A space goes with the word after it.
        shared = os.path.commonprefix([*given.values()]).removesuffix(" ")  # noqa: RUF071
        if not shared.strip() or fields.keys() & _QUESTIONS:
            raise ValueError(
                f"{where} has no prompt among {', '.join(fields)}. Name it with --columns, as in "
                "prompt=question, or have chosen and rejected begin with it."
            )
        replies = tuple(_message("assistant", text[len(shared) :]) for text in given.values())
        return Record(
            where, text=shared, messages=_message("user", shared), pair=True, replies=replies
        )
    chosen, rejected = (
        _message("assistant", each)
        if isinstance(each, str)
        else as_messages(where, name, [each] if isinstance(each, Mapping) else each)
        for name, each in given.items()
    )
    if prompt and chosen[0]["role"] == "assistant":
        return replace(prompt, replies=(chosen, rejected), pair=prompt.pair and is_text, row={})
    same = [a == b for a, b in zip(chosen[:-1], rejected[:-1], strict=False)]
    if not (count := [*same, False].index(False)):
        raise ValueError(f"{where}: chosen and rejected need a prompt, or to begin with one.")
    turns, variables = _with_system(fields, chosen[:count]), template_variables(where, fields)
    return Record(
        where, messages=turns, variables=variables, replies=(chosen[count:], rejected[count:])
    )
