"""What a JSON schema says of a value, through its references and its alternatives."""

from collections.abc import Iterator, Mapping
from typing import Any

Schema = Mapping[str, Any]
_NAMES = {bool: "boolean", int: "integer", float: "number", str: "string", type(None): "null"}
_NAMES |= {list: "array", dict: "object"}
_SPELLINGS = {kind.__name__: name for kind, name in _NAMES.items()}  # tools often say "str"
_IMPLIED = {"properties": "object", "items": "array", "pattern": "string", "format": "string"}
_REMARKS = {"type", "title", "description", "default", "examples"}
_ALTERNATIVES = ("anyOf", "oneOf", "allOf")
_PLAIN = "type enum const required $ref minimum maximum minLength maxLength minItems maxItems"


def type_of(value: Any) -> str:
    return _NAMES.get(type(value), "")


def cases_of(schema: Any, root: Schema) -> Iterator[Schema]:
    """The schema, and all that its references and alternatives lead to."""
    waiting, seen = [schema], set()
    while waiting:
        if isinstance(case := waiting.pop(), Mapping) and id(case) not in seen:
            seen.add(id(case))
            yield case
            waiting += [each for key in _ALTERNATIVES for each in _listed(case.get(key))]
            waiting.append(_target(case.get("$ref"), root))


def _target(reference: Any, root: Any) -> Any:
    if not isinstance(reference, str):
        return None
    for step in reference.split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        root = root.get(key) if isinstance(root, Mapping) else None
    return root


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def values_of(case: Schema) -> list[Any]:
    """The values of its `const` or `enum`."""
    return [case["const"]] if "const" in case else _listed(case.get("enum"))


def types_of(schema: Any, root: Schema) -> set[str]:
    """The JSON types that the schema allows. Empty if it does not say."""
    found = set()
    for case in cases_of(schema, root):
        named = [str(name).lower() for name in _listed(case.get("type"))]
        implied = [*map(type_of, values_of(case)), *map(_IMPLIED.get, case.keys() & _IMPLIED)]
        found |= {_SPELLINGS.get(name, name) for name in named or implied if name}
        found |= {"null"} if case.get("nullable") else set()
    return found


def properties_of(parameters: Schema, key: str = "properties") -> Schema:
    return found if isinstance(found := parameters.get(key), Mapping) else {}


def property_of(parameters: Schema, name: str) -> Schema:
    cases = list(cases_of(parameters, parameters))
    named = [properties_of(case)[name] for case in cases if name in properties_of(case)]
    return {"anyOf": named or [case.get("additionalProperties") for case in cases]}


def plain_string(schema: Any, root: Schema) -> Schema | None:
    """The schema of a string, or nullable one, limited only by length or `enum`. Else None."""
    if types_of(schema, root) - {"null"} != {"string"}:
        return None
    cases = [case for case in cases_of(schema, root) if case.get("type") != "null"]
    limits = [case for case in cases if case.keys() - _REMARKS - {"anyOf", "$ref"}]
    known = _REMARKS | {"minLength", "maxLength", "enum", "const"}
    if not limits:
        return {}
    return limits[0] if len(limits) == 1 and limits[0].keys() <= known else None


def patterns_in(schema: Any) -> Iterator[str]:
    waiting = [schema]
    while waiting:
        if isinstance(value := waiting.pop(), Mapping):
            own = [value.get("pattern"), *properties_of(value, "patternProperties")]
            yield from (pattern for pattern in own if isinstance(pattern, str))
            waiting += value.values()
        elif isinstance(value, list | tuple):
            waiting += value


def simplified(schema: Any) -> Any:
    """With only the keywords that a grammar can always enforce."""
    if isinstance(schema, list):
        return list(map(simplified, schema))
    if not isinstance(schema, Mapping):
        return schema
    kept = {key: schema[key] for key in _PLAIN.split() if key in schema}
    for key in schema.keys() & {"items", "prefixItems", "additionalProperties", *_ALTERNATIVES}:
        kept[key.replace("oneOf", "anyOf")] = simplified(schema[key])
    for key in ("properties", "$defs", "definitions"):
        if isinstance(schema.get(key), Mapping):
            kept[key] = {name: simplified(each) for name, each in schema[key].items()}
    if "patternProperties" in schema:
        kept.pop("additionalProperties", None)
    return dict(sorted(kept.items()))


def names_alone(parameters: Schema) -> Schema:
    """Only the names of a tool's parameters, and which are strings."""
    properties = {
        key: {"type": "string"} if "string" in types_of(schema, parameters) else True
        for key, schema in properties_of(parameters).items()
    }
    return {"properties": properties, "additionalProperties": not properties}
