"""The images of training rows: where a row has them, and how a corpus keeps them."""

import io
import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from keras_llm.data.layouts import Record
from keras_llm.text.chat import parts
from keras_llm.vision.processor import ImageProcessor, PreparedImage

_MARKER = "<image>"  # as LLaVA's datasets write it


def has_images(record: Record) -> bool:
    """In its messages. A column's are put there by `with_prepared`."""
    contents = (message.get("content") for message in record.messages)
    return any(isinstance(content, list) for content in contents)


def with_prepared(record: Record, processor: ImageProcessor) -> Record:
    """Its messages get their own images, and those of its column for the parts that name none."""
    column, messages = list(record.images), record.messages
    if column and not has_images(record):
        messages = _with_places(messages, len(column))

    def prepare(source: Any) -> PreparedImage:
        if source is None and not column:
            raise ValueError("it has more image parts than its images column has images.")
        source = _source(column.pop(0) if source is None else source, record.folder)
        try:
            prepared = processor.prepare(source)
        except (OSError, TypeError) as error:
            raise ValueError(f"its image cannot be read: {error}") from error
        return replace(prepared, content=source) if isinstance(source, Path) else prepared

    messages = parts.with_images(messages, prepare)
    if 0 < len(column) < len(record.images):  # a column may also repeat what the parts name
        raise ValueError("its images column has more images than its messages have image parts.")
    return replace(record, messages=messages, images=(), pair=record.pair and not record.images)


def _with_places(messages: list[Any], count: int) -> list[Any]:
    """Insert `count` image parts: at `<image>` markers, or else before the first user text."""
    asked = [index for index, message in enumerate(messages) if message["role"] == "user"]
    if not asked:
        raise ValueError("it has images, but no message of a user's to put them in.")
    pieces = {index: messages[index]["content"].split(_MARKER) for index in asked}
    if sum(len(own) - 1 for own in pieces.values()) != count:
        pieces = {asked[0]: [*[""] * count, messages[asked[0]]["content"]]}
    placed = list(messages)
    for index, own in pieces.items():
        content = [x for text in own for x in ({"type": "image"}, {"type": "text", "text": text})]
        content = [part for part in content[1:] if part.get("text") != ""]
        placed[index] = {**messages[index], "content": content} if own[1:] else messages[index]
    return placed


def _source(given: Any, folder: Path) -> Any:
    if isinstance(given, Mapping):  # as `datasets` stores an image
        given = given.get("bytes") or given.get("path")
    if isinstance(given, str) and given.lower().startswith(("data:", "http://", "https://")):
        return given
    if not isinstance(given, str | os.PathLike):
        return given
    written = str(given).replace("\\", "/")  # the rows may have been made on Windows
    return (folder / Path(written).expanduser()).absolute()


class ImageStore:
    """Each example's images, as files. Those that came in the rows are written to a scratch folder.

    Attributes:
        count: Of all the images.
    """

    def __init__(self, processor: ImageProcessor | None) -> None:
        self.processor, self.count = processor, 0
        self._files: dict[int, list[tuple[Path, bytes]]] = {}
        self._scratch: tempfile.TemporaryDirectory[str] | None = None

    def add(self, example: int, images: Sequence[PreparedImage]) -> None:
        for image in images:
            self._files.setdefault(example, []).append((self._file(image), image.digest))
            self.count += 1

    def _file(self, image: PreparedImage) -> Path:
        if isinstance(content := image.content, Path):
            return content
        if not isinstance(content, bytes):
            content.save(encoded := io.BytesIO(), "PNG", compress_level=1, exif=b"")
            content = encoded.getvalue()
        self._scratch = self._scratch or tempfile.TemporaryDirectory()
        (file := Path(self._scratch.name, image.digest.hex())).write_bytes(content)
        return file

    def of(self, example: int) -> list[PreparedImage]:
        images = []
        for file, digest in self._files.get(example, ()):
            assert self.processor
            images.append(self.processor.prepare(file))
            if images[-1].digest != digest:
                raise ValueError(f"{file} has changed since this run began.")
        return images
