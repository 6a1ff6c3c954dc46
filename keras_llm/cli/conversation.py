"""The loop of `keras-llm chat`: it reads a line, and prints the reply."""

from __future__ import annotations

import contextlib
import importlib
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from keras_llm.cli.common import note

if TYPE_CHECKING:
    from keras_llm.generation.calls import Call


def converse(model: Any, opening: list[Any], files: list[Path], options: dict[str, Any]) -> None:
    from keras_llm.models.decoder import decoder_of
    from keras_llm.models.generation.methods import reply_call
    from keras_llm.models.vision.inputs import preparer

    def image_part(file: Path) -> dict[str, Any]:
        return {"type": "image", "image": preparer(decoder_of(model))(file)}

    reply_call(model, [*opening, {"role": "user", "content": "Hi"}], options)  # only checks
    messages, images = opening, [*map(image_part, files)]
    if decoder_of(model).vision and sys.stdin.isatty():
        note("/image FILE adds an image to the next message.")
    for line in _user_lines():
        if line == "/new":
            messages, images = opening, []
            continue
        content = [*images, {"type": "text", "text": line}] if images else line
        asked = [*messages, {"role": "user", "content": content}]
        reply = {"role": "assistant", "content": ""}
        try:
            if line.split()[:1] == ["/image"]:
                images.append(image_part(_typed_path(line.removeprefix("/image").strip())))
                continue
            _print_reply(reply_call(model, asked, options), reply)
        except KeyboardInterrupt:
            note("[stopped]")
        except (ValueError, FileNotFoundError, IsADirectoryError, PermissionError) as error:
            if not sys.stdin.isatty():
                raise
            note(f"error: {error} /new starts over.")
            continue
        messages, images = [*asked, reply], []


def _typed_path(text: str) -> Path:
    """A terminal quotes or escapes the name of a file that is dropped on it."""
    if not text:
        raise ValueError("/image needs a file: /image photo.jpg.")
    unquoted = text.strip("'\"").replace("\\ ", " ")
    return Path(text if Path(text).expanduser().exists() else unquoted)


def _user_lines() -> Iterator[str]:
    interactive = sys.stdin.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # gives input() line editing and history
        note("Ctrl-C stops a reply, /new starts over, and Ctrl-D or /exit leaves.")
    while True:
        try:
            line = input("> " if interactive and sys.stdout.isatty() else "").strip("\ufeff \t\r")
        except EOFError:
            return
        except KeyboardInterrupt:
            if not interactive:
                raise
            note("\nCtrl-D or /exit leaves.")
            continue
        if line == "/exit":
            return
        if line:
            yield line


def _print_reply(call: Call, message: dict[str, str]) -> None:
    """Reasoning is dimmed, and goes to stderr. What is printed is added to `message`."""
    was_reasoning = False
    try:
        for kind, value in (part for *_, piece in call.pieces() for part in piece.parts):
            if was_reasoning and kind != "reasoning":
                note("\n")
            if was_reasoning := kind == "reasoning":
                message["reasoning_content"] = message.get("reasoning_content", "") + value
                typer.secho(value, dim=True, italic=True, nl=False, err=True)
            else:
                text = json.dumps(value["function"]) if kind == "call" else value
                message["content"] += text
                print(text, end="", flush=True)
    finally:
        print(flush=True)
