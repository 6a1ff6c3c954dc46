"""Writes the grammar of a whole reply, in its model's format: reasoning, then calls or JSON."""

import json
import re
from collections.abc import Mapping
from typing import Any

from keras_llm.generation.structured import grammar
from keras_llm.text.chat import schemas
from keras_llm.text.chat.dialogue import Dialogue
from keras_llm.text.chat.notations import Notation
from keras_llm.text.chat.schemas import Schema
from keras_llm.text.codec import Codec
from keras_llm.text.control import Tokens

_NEWLINE = r'"\n"'
_ANY, _NEWLINES, _NOTHING = "/(?s:.*)/", r"/\n{0,2}/", '""'
_OF_AN_OBJECT = {"type", "properties", "required", "additionalProperties", "title", "description"}
_OF_AN_OBJECT |= {"$defs", "definitions", "$schema"}


def for_reply(
    dialogue: Dialogue, schema: Schema | None, codec: Codec, size: int
) -> grammar.Grammar:
    """`schema` is the answer's, if that is to be JSON."""
    if dialogue.continues:
        raise ValueError(
            "continue_final_message cannot be combined with enforced tools or a response_format, "
            "which apply to a whole reply."
        )
    writer = _Writer(dialogue, codec, vocabulary := grammar.vocabulary_of(codec, size))
    text, reasoning_end = writer.reply(schema), writer.reasoning_end
    grammar.check(text, "json_schema", vocabulary)
    return grammar.Grammar.of(text, codec, size, reasoning_end)


class _Writer:
    """Each method gives an expression in llguidance's dialect of Lark."""

    def __init__(self, dialogue: Dialogue, codec: Codec, vocabulary: Any) -> None:
        self.dialogue, self.format, self.rules = dialogue, dialogue.format, list[str]()
        self.vocabulary = vocabulary
        added = codec.pipeline.get_added_tokens_decoder()
        self.ids = {token.content: index for index, token in added.items()}
        self.marker = re.compile(f"({Tokens(self.ids).pattern.pattern})")
        end = self.ids.get(self.format.thought.closing)
        # Only a token that is never text can end a stretch of any text.
        self.reasoning_end = end if end is not None and vocabulary.is_special_token(end) else None

    def reply(self, schema: Schema | None) -> str:
        dialogue, format = self.dialogue, self.format
        if dialogue.must_call:
            ways = [self.calls()]
        elif schema is not None:
            ways = [f"{self.literal(format.answer)} {self.json(schema)}"]
            ways += [self.calls()] if dialogue.tools else []
        elif format.between is None:  # such a call stands alone
            bare = "" if format.answer else " & ~/\\s*\\{(?s:.*)/"
            ways = [f"{self.literal(format.answer)} {self.named(_ANY + bare, 'T')}", self.calls()]
        else:
            start = format.starts[0]
            ways = [self.named(self.without(start), "T"), self.calls(after_text=start)]
        start = f"start: {self.reasoning()} ({' | '.join(ways)})"
        return "\n".join([start, *self.rules])

    def reasoning(self) -> str:
        thought, is_open = self.format.thought, self.dialogue.is_thinking
        end = f"{self.literal(thought.closing)} {self.literal(thought.then) or _NEWLINES}"
        if self.reasoning_end is None:
            return end if is_open else ""
        if is_open:
            return f"{_ANY} {end}"
        opening = self.literal(thought.opening)
        return f"({_NEWLINE}? {opening} {_ANY} {end})?" if self.dialogue.may_think else ""

    def calls(self, after_text: str = "") -> str:
        """`after_text` is their first marker, if any text may come before that."""
        format, (opening, closing) = self.format, self.format.around
        before, after = format.usual.split("ARGUMENTS")
        arguments = {name: self.arguments_of(name) for name in self.dialogue.tools}

        def call(lead: str, skipped: str = "") -> str:
            head = (lead + before).removeprefix(skipped)
            ways = (f"{self.head(head.replace('NAME', n))} {rule}" for n, rule in arguments.items())
            return f"({' | '.join(ways)}) {self.literal(after)}"

        first = f"{self.text_until(after_text) if after_text else ''} {call(opening, after_text)}"
        several = self.dialogue.is_parallel and format.between is not None
        more = f"({call(format.between or '')})*" if several else ""
        return f"{first} {more} {self.literal(closing)}"

    def head(self, text: str) -> str:
        """One that is bare JSON is cut as JSON is, or the lexer would not allow a JSON answer."""
        pieces = re.findall(r'"[^"]*"|[,:] |.', text) if text.startswith("{") else [text]
        return " ".join(map(self.literal, pieces))

    def arguments_of(self, tool: str) -> str:
        """A tool that is not strict gets as much of its schema as can be enforced."""
        parameters, first = self.dialogue.tools[tool], len(self.rules)
        ways = [parameters]
        if tool not in self.dialogue.strict:
            ways += [schemas.simplified(parameters), schemas.names_alone(parameters), {}]
        for way in ways:
            try:
                rule = self.arguments(way)
                text = "\n".join([f"start: {rule}", *self.rules[first:]])
                grammar.check(text, "schema", self.vocabulary)
                return rule
            except (ValueError, TypeError) as error:
                problem = error
                del self.rules[first:]
        raise ValueError(f"The tool {tool}: {problem}")

    def arguments(self, parameters: Schema) -> str:
        if not (notation := self.format.notation):
            # Beside these, it would forbid the properties that they bring.
            is_composed = parameters.keys() & {"$ref", "allOf", "anyOf", "oneOf"}
            closed = {} if is_composed else {"additionalProperties": False}
            return self.json({"type": "object", **closed, **parameters})
        if others := sorted(parameters.keys() - _OF_AN_OBJECT):
            raise ValueError(
                f"Its parameters have {others[0]}, which cannot be enforced in this model's "
                "format. Give only properties and required."
            )
        shared = {k: parameters[k] for k in ("$defs", "definitions") if k in parameters}
        required = parameters.get("required", ())
        properties = dict.fromkeys(required, True) | dict(schemas.properties_of(parameters))
        # What may follow a pair that has been written, and what may come if none has.
        later = sooner = ""
        for key, schema in reversed(properties.items()):
            head = notation.before_key + key + notation.before_value
            pair = self.pair(head, schema, shared, notation)
            comma = self.literal(notation.separator)
            skipped, mark = ("", "") if key in required else (f" | {sooner or _NOTHING}", "?")
            sooner = self.named(f"{pair} {later}{skipped}")
            later = self.named(f"({comma} {pair}){mark} {later}")
        opening, closing = map(self.literal, notation.brackets)
        return f"{opening} {sooner} {closing}"

    def pair(self, head: str, schema: Any, shared: Schema, notation: Notation) -> str:
        string = schemas.plain_string(schema, shared)
        if notation.quote is None or string is None:
            value = self.json({**shared, **schema} if isinstance(schema, Mapping) else schema)
            return self.named(f"{self.literal(head)} {value} {self.literal(notation.after_value)}")
        quote, after = notation.quote, notation.after_value
        null = "null" in schemas.types_of(schema, shared)
        if listed := schemas.values_of(string):
            null &= None in listed or "null" not in schemas.types_of(string, shared)
            texts = [f"{quote}{v}{quote}" for v in listed if isinstance(v, str)]
            texts += ["null"] if null else []
            return self.named(" | ".join(self.literal(head + text + after) for text in texts))
        least, most = int(string.get("minLength", 0)), string.get("maxLength")
        text = f"/(?s:.{{{least},{'' if most is None else int(most)}}})/"
        if null and not quote:  # the lexer could not tell it from a string's beginning
            text, null = f'({text} | "null")', False
        ways = [f"{self.literal(quote)} {self.text_until(quote + after, text)}"]
        ways += [self.literal(f"null{after}")] if null else []
        return self.named(f"{self.literal(head)} ({' | '.join(ways)})")

    def text_until(self, end: str, text: str = _ANY) -> str:
        """The lexer never goes back, so the text and the characters that end it are one lexeme."""
        plain = self.marker.split(end)[0]
        lexeme = f"({self.without(end.strip(), text)}) {_quoted(plain) if plain else ''}"
        return f"{self.named(lexeme, 'T')} {self.literal(end[len(plain) :])}"

    def without(self, marker: str, text: str = _ANY) -> str:
        return f"{text} & ~({_ANY} {_quoted(marker)} {_ANY})"

    def json(self, schema: Any) -> str:
        schema = schema if isinstance(schema, Mapping) else {"allOf": [schema]}
        grammar.check_patterns(schemas.patterns_in(schema), "schema")
        return self.named(f"%json {json.dumps({**schema, 'x-guidance': grammar.JSON_OPTIONS})}")

    def literal(self, text: str) -> str:
        pieces = filter(None, self.marker.split(text))
        return " ".join(f"<[{self.ids[p]}]>" if p in self.ids else _quoted(p) for p in pieces)

    def named(self, expression: str, kind: str = "r") -> str:
        """A rule, or with a capital letter a lexeme."""
        name = f"{kind}{len(self.rules)}"
        self.rules.append(f"{name}: {expression}")
        return name


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
