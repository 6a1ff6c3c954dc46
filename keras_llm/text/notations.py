"""The ways in which models write the arguments of a call, other than as JSON."""

from __future__ import annotations

import ast
import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

Schema = Mapping[str, Any]
_WORDS = {"None": "null", "True": "true", "False": "false"}
_AS_JSON = {"(": "{", ")": "}", "=": ":"}
_PIECE = re.compile(
    r"""\s*(?: <\|"\|>(?P<raw>.*?)<\|"\|> | (?P<double>"(?:[^"\\]|\\.)*")
    | (?P<single>'(?:[^'\\]|\\.)*') | (?P<sign>[][{}(),:=])
    | (?P<word>[^][{}(),:=]+)(?=(?P<names>[:=])?) )""",
    re.DOTALL | re.VERBOSE,
)
_KINDS: dict[str, Any] = {
    "null": type(None),
    "boolean": bool,
    "integer": int,
    "number": int | float,
}
_KINDS |= {"array": list, "object": dict}
_REMARKS = {"type", "title", "description", "default", "examples"}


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

    def read(self, text: str, at: int, parameters: Schema) -> tuple[Any, int]:
        """The arguments from `at` on, and where they end."""
        if not self.pair:
            return _read_brackets(text, at)
        arguments, pair = {}, re.compile(self.pair, re.DOTALL)
        while found := pair.match(text, at):
            schema = properties_of(parameters).get(found[1], {})
            arguments[found[1]], at = _typed(found[2], schema, parameters), found.end()
        return arguments, at


def properties_of(parameters: Schema) -> Schema:
    return found if isinstance(found := parameters.get("properties"), Mapping) else {}


def is_plain_string(schema: Any) -> bool:
    """Whether the schema is of a string that is limited only by its length, or by a list."""
    known = _REMARKS | {"minLength", "maxLength", "enum"}
    return isinstance(schema, Mapping) and schema.get("type") == "string" and schema.keys() <= known


def loosened(parameters: Schema) -> Schema:
    """Only the names, and which are strings."""
    properties = {
        key: {"type": "string"} if "string" in _types(schema, parameters) else True
        for key, schema in properties_of(parameters).items()
    }
    return {"properties": properties, "additionalProperties": not properties}


def _read_brackets(text: str, at: int) -> tuple[Any, int]:
    """Spells JSON's relatives as JSON: bare keys, other quotes, and Python's calls and words."""
    pieces, depth = list[str](), 0
    while depth or not pieces:
        if not (found := _PIECE.match(text, at)):
            raise ValueError("The brackets are not closed.")
        piece, at = found[0].strip(), found.end()
        if found["raw"] is not None:
            piece = json.dumps(found["raw"])
        elif found["single"]:
            piece = json.dumps(ast.literal_eval(piece))
        elif found["word"]:
            piece = json.dumps(piece) if found["names"] else _WORDS.get(piece, piece)
        pieces.append(_AS_JSON.get(piece, piece))
        depth += (pieces[-1] in ("{", "[")) - (pieces[-1] in ("}", "]"))
    return JSON.decode("".join(pieces)), at


def _typed(text: str, schema: Any, root: Schema) -> Any:
    """Between tags, only the schema tells the number 3 from the string "3"."""
    try:
        value = JSON.decode(_WORDS.get(text.strip(), text))
    except ValueError:
        return text
    types = _types(schema, root)
    if "string" not in types:
        return value
    fits = isinstance(value, (str, *(_KINDS[name] for name in types if name in _KINDS)))
    return value if fits and not is_plain_string(schema) else text


def _types(schema: Any, root: Schema, depth: int = 0) -> list[str]:
    if not isinstance(schema, Mapping) or depth > 3:
        return []
    cases = [case for key in ("anyOf", "oneOf", "allOf") for case in schema.get(key, ())]
    if name := str(schema.get("$ref", "")).rpartition("/")[2]:
        cases += [root.get(key, {}).get(name) for key in ("$defs", "definitions")]
    values = [*schema.get("enum", ()), schema.get("const")]
    own = schema.get("type") or ["string" for value in values if isinstance(value, str)]
    inner = [name for case in cases for name in _types(case, root, depth + 1)]
    return [*([own] if isinstance(own, str) else own), *inner]
