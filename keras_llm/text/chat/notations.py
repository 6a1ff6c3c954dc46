"""The ways in which models write the arguments of a call, other than as JSON."""

import ast
import contextlib
import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from keras_llm.text.chat import schemas
from keras_llm.text.chat.schemas import Schema

_WORDS = {"None": "null", "True": "true", "False": "false"}
_AS_OBJECT, _AS_LIST = {"(": "{", ")": "}"}, {"(": "[", ")": "]"}
_PIECE = re.compile(
    r"""\s*(?: <\|"\|>(?P<raw>.*?)<\|"\|> | (?P<double>"(?:[^"\\]|\\.)*")
    | (?P<single>'(?:[^'\\]|\\.)*') | (?P<sign>[][{}(),:=])
    | (?P<word>[^][{}(),:=]+)(?=(?P<names>[:=])?) )""",
    re.DOTALL | re.VERBOSE,
)


def _finite(number: str) -> float:
    if not math.isfinite(value := float(number)):
        raise ValueError(f"JSON has no {value}.")
    return value


# Not strict, because models put newlines in strings.
JSON = json.JSONDecoder(strict=False, parse_constant=_finite, parse_float=_finite)


@dataclass(frozen=True)
class Notation:
    """A call's arguments are pairs: `before_key KEY before_value VALUE after_value`.

    Attributes:
        quote: What stands on each side of a string, which is not escaped. None is JSON's way.
        pair: Finds a key and its value, if tags enclose them. Else the `brackets` enclose all.
    """

    before_key: str
    before_value: str
    after_value: str
    quote: str | None = ""
    separator: str = ""
    brackets: tuple[str, str] = ("", "")
    pair: str | None = None

    def read(self, text: str, at: int, parameters: Schema, is_enforced: bool) -> tuple[Any, int]:
        """The arguments from `at` on, and where they end. `is_enforced`: a grammar wrote them."""
        if not self.pair:
            return _read_brackets(text, at)
        arguments, pair = {}, re.compile(self.pair, re.DOTALL)
        while found := pair.match(text, at):
            schema, at = schemas.property_of(parameters, found[1]), found.end()
            arguments[found[1]] = _typed(found[2], schema, parameters, is_enforced)
        return arguments, at


def _read_brackets(text: str, at: int) -> tuple[Any, int]:
    """Spells JSON's relatives as JSON: bare keys, other quotes, and Python's calls and words."""
    pieces, depth = list[str](), 0
    while depth or not pieces:
        if not (found := _PIECE.match(text, at)):
            raise ValueError("The brackets are not closed.")
        piece, at = found[0].strip(), found.end()
        if found["raw"] is not None:
            piece = json.dumps(found["raw"])
        elif found["single"] or (found["double"] and "\\'" in piece):
            piece = json.dumps(ast.literal_eval(piece.replace("\n", "\\n")))
        elif found["word"]:
            piece = json.dumps(piece) if found["names"] else _WORDS.get(piece, piece)
        elif piece in _AS_LIST:  # a tuple, unless they enclose the arguments
            is_outermost = (piece, depth) in (("(", 0), (")", 1))
            piece = (_AS_OBJECT if is_outermost else _AS_LIST)[piece]
        pieces.append(":" if piece == "=" else piece)
        depth += (pieces[-1] in ("{", "[")) - (pieces[-1] in ("}", "]"))
    return JSON.decode("".join(pieces)), at


def _typed(text: str, schema: Schema, root: Schema, is_enforced: bool) -> Any:
    """Between tags, only the schema tells the number 3 from the string "3"."""
    types = schemas.types_of(schema, root)
    if not types or (is_enforced and schemas.plain_string(schema, root) is None):
        with contextlib.suppress(ValueError):  # a grammar writes all but plain strings as JSON
            return JSON.decode(_WORDS.get(text.strip(), text))
        return text
    if any(text in schemas.values_of(case) for case in schemas.cases_of(schema, root)):
        return text
    for value in _readings(text.strip(), is_loose="string" not in types):
        if isinstance(value, float) and value.is_integer() and "number" not in types:
            value = int(value)
        if (kind := schemas.type_of(value)) == "integer" and "number" in types:
            return value
        if kind in types and kind != "string":
            return value
    return text if "string" in types else next(_readings(text.strip(), False), text)


def _readings(text: str, is_loose: bool) -> Iterator[Any]:
    """The values that it spells, in JSON or Python. `is_loose` allows quotes and any case."""
    readers = [JSON.decode, lambda text: JSON.decode(json.dumps(ast.literal_eval(text)))]
    readers += [lambda text: JSON.decode(text.lower()), int] if is_loose else []
    for read in readers:
        try:
            value = read(text)
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            continue
        yield value
        if is_loose and isinstance(value, str):
            yield from _readings(value, False)
