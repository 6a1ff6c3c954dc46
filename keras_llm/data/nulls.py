"""Arrow gives each object every other's fields, as nulls. A model must not learn to write those."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from keras_llm.text.chat.messages import function_of, with_function

_MAY_BE_NULL = ("default", "const")  # in a JSON schema


def as_written(value: Any, kind: Any) -> Any:
    """A value of Arrow's type `kind`. An object may also be kept as JSON text, with its nulls."""
    if getattr(kind, "extension_name", "") == "arrow.json":
        return json.loads(value) if isinstance(value, str) else value
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [as_written(item, kind.value_type) for item in value]
    if isinstance(value, dict):
        return {k: as_written(v, kind[k].type) for k, v in value.items() if v is not None}
    return value


def without_padding(messages: list[Any], tools: Any) -> tuple[list[Any], Any]:
    """Drop the nulls that Arrow added to tools and calls, as the tools' schemas reveal them."""
    padded = any(name not in _MAY_BE_NULL for name in _null_fields(tools))
    declared = {f.get("name"): _parameters(f) for f in _functions(tools)}

    def cleaned(call: Any) -> Any:
        if padded:
            return _without_nulls(call)
        function = function_of(call)
        arguments, known = function.get("arguments"), declared.get(function["name"])
        if not isinstance(arguments, Mapping) or known is None:
            return call
        kept = {k: v for k, v in arguments.items() if v is not None or k in known}
        return with_function(call, arguments=kept)

    messages = [
        {**m, "tool_calls": [*map(cleaned, m["tool_calls"])]} if m.get("tool_calls") else m
        for m in messages
    ]
    return messages, _without_nulls(tools) if padded else tools


def has_null_argument(messages: list[Any]) -> bool:
    calls = (call for message in messages for call in message.get("tool_calls") or ())
    return any(any(_null_fields(function_of(call).get("arguments"))) for call in calls)


def _functions(tools: Any) -> list[Any]:
    functions = (function_of(tool) for tool in tools or () if isinstance(tool, Mapping))
    return [f for f in functions if isinstance(f, Mapping) and isinstance(f.get("name"), str)]


def _parameters(function: Mapping[str, Any]) -> Any:
    schema = function.get("parameters")
    found = schema.get("properties") if isinstance(schema, Mapping) else None
    return found if isinstance(found, Mapping) else None


def _null_fields(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping):
        yield from (name for name, inner in value.items() if inner is None)
        value = list(value.values())
    for inner in value if isinstance(value, list | tuple) else ():
        yield from _null_fields(inner)


def _without_nulls(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _without_nulls(inner) for name, inner in value.items() if inner is not None}
    return [*map(_without_nulls, value)] if isinstance(value, list | tuple) else value
