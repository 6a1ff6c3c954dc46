"""Renders a checkpoint's chat template in a sandbox: it is a stranger's program."""

import functools
import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import ext, meta, nodes, sandbox
from jinja2.parser import Parser

MAX_CHARACTERS = 2**26


class _GenerationTag(ext.Extension):
    """`{% generation %}` marks the assistant's turns for training, and prints what it holds."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Sandbox(sandbox.ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        size = [len(x) if hasattr(x, "__len__") else abs(x) for x in (left, right)]
        if size[0] * size[1] > MAX_CHARACTERS or (operator == "**" and size[1] > 64):
            _raise(f"the result of {operator} is too large")
        return super().call_binop(context, operator, left, right)

    def unsafe_undefined(self, obj: Any, attribute: str) -> NoReturn:
        # Jinja would print nothing and carry on.
        raise sandbox.SecurityError(f"access to the attribute {attribute!r} is unsafe")


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own escapes HTML


_environment = _Sandbox(
    trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols, _GenerationTag]
)
_environment.filters["tojson"] = _to_json
_environment.globals["raise_exception"] = _raise
_environment.globals["strftime_now"] = lambda layout: datetime.now().strftime(layout)
_compile = functools.lru_cache(maxsize=8)(_environment.from_string)


@functools.lru_cache(maxsize=8)
def variables_of(template: str) -> set[str]:
    """The names that a template reads, such as `enable_thinking`."""
    try:
        return meta.find_undeclared_variables(_environment.parse(template))
    except jinja2.TemplateError as error:
        raise ValueError(f"The chat template is not valid: {error}") from error


def render(template: str, messages: Sequence[Mapping[str, Any]], variables: dict[str, Any]) -> str:
    pieces, size = [], 0
    try:
        context = {"tools": None, "documents": None, **variables, "messages": messages}
        for piece in _compile(template).generate(context):
            pieces.append(piece)
            if (size := size + len(piece)) > MAX_CHARACTERS:
                _raise(f"its output passed the limit of {MAX_CHARACTERS:,} characters")
    except Exception as error:  # a template can raise whatever Python can
        raise ValueError(f"The chat template failed: {error}") from error
    return "".join(pieces)
