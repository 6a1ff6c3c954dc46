"""Training data as one file of tokens, read as rows."""

import hashlib
import itertools
import json
import warnings
from array import array
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np

from keras_llm.data import token_files
from keras_llm.data.datafiles import Data, Files, gathered
from keras_llm.data.images import ImageStore, with_prepared
from keras_llm.data.layouts import Record
from keras_llm.data.packing import plain_ids
from keras_llm.data.records import read_records
from keras_llm.data.targets import Encoder
from keras_llm.migrations import tokens_of_older_run
from keras_llm.text import Tokenizer
from keras_llm.text.chat.parts import images_in
from keras_llm.text.tokenizer import codec_of
from keras_llm.utils.outputs import recover, staged
from keras_llm.utils.progress import if_slow
from keras_llm.vision.processor import ImageProcessor, PreparedImage

_VERSION = 3  # raise it when the same data comes to give other tokens


class OtherData(ValueError):
    """The tokens are not those of the run that is to go on."""


@dataclass(frozen=True)
class RowFormat:
    """How records become rows of at most `length` inputs.

    Attributes:
        packed: Records follow one another and are cut into full rows. Otherwise a conversation
            is a row, and a long text several.
        replies_only: Only the assistant's turns of a conversation are learned.
        sanitize: Special tokens that a user or a tool wrote are plain characters.
        kind: Of the examples: "texts", "pairs" of rows, or "prompts".
        columns: The data's name for each of ours.
        raw: A prompt that is a string does not go through the chat template.
        longest: With it, a conversation stays whole past `length`, and one past this is an error.
    """

    length: int
    vocab_size: int
    packed: bool
    replies_only: bool
    sanitize: bool = True
    kind: str = "texts"
    columns: Mapping[str, str] = field(default_factory=dict)
    raw: bool = False
    longest: int | None = None


class Corpus:
    """Example `i` is a row or two. Each token of a row but the first is a target.

    Attributes:
        digest: Of the tokens. If one is `expected`, any other is an error that changes no file.
        date: What the chat template took for today.
        ends: The tokens with which the model learns to end a turn.
        images: Each example's, if there is a `processor` for them.
    """

    def __init__(
        self,
        data: Data,
        tokenizer: Tokenizer,
        layout: RowFormat,
        folder: Path,
        expected: str | None = None,
        date: str | None = None,
        processor: ImageProcessor | None = None,
    ) -> None:
        recover(folder)
        self._rows: list[dict[str, Any]] = []
        self.images = ImageStore(None if layout.packed or layout.kind == "prompts" else processor)
        about, damaged = token_files.read_about(folder)
        with gathered(data) as source:
            key = _key(source, tokenizer, layout)
            if expected and about.get("digest") == expected and about.get("version") != _VERSION:
                about = tokens_of_older_run(about, key)
            stale = key["origin"] is None or any(about.get(name) != key[name] for name in key)
            stale = stale or layout.kind == "prompts"  # their columns are kept only in memory
            stale = stale or bool(about.get("images") or (processor and not expected))  # these too
            if damaged and expected and layout.kind != "prompts":
                warnings.warn(
                    f"{damaged} is damaged, so the data is tokenized again.", stacklevel=2
                )
            if stale or damaged or expected not in (None, about["digest"]):
                date = date or (expected and about.get("date")) or datetime.now().isoformat()
                with staged(folder) as new:
                    about = _write(source, tokenizer, layout, new, date, self._rows, self.images)
                    if expected not in (None, about["digest"]):
                        raise OtherData(
                            f"data differs, and {damaged} is damaged" if damaged else "data differs"
                        )
                    token_files.seal(new, about := about | key | {"date": date})
        self.layout, self._size = layout, 2 if layout.kind == "pairs" else 1
        self.digest: str = about["digest"]
        self.date: str | None = about.get("date")
        self.ends: list[int] = about.get("ends", [])
        self._folder, self._count = folder, token_files.count(folder)
        self.bounds = None if layout.packed else np.load(folder / token_files.ROWS)
        for problem, count in about["problems"].items():
            warnings.warn(f"{count:,} of {about['records']:,} examples {problem}.", stacklevel=2)

    def __len__(self) -> int:
        if self.bounds is None:
            return (self._count - 1) // self.layout.length
        return (len(self.bounds) - 1) // self._size

    def __getitem__(self, index: int) -> list[np.ndarray]:
        if self.bounds is None:
            start = index * self.layout.length
            return [token_files.read(self._folder, start, start + self.layout.length + 1)]
        bounds = self.bounds[index * self._size :][: self._size + 1].tolist()
        return [token_files.read(self._folder, *row) for row in itertools.pairwise(bounds)]

    def __iter__(self) -> Iterator[list[np.ndarray]]:
        return (self[index] for index in range(len(self)))

    def row(self, index: int) -> dict[str, Any]:
        """A prompt's columns."""
        return self._rows[index]

    def lengths(self) -> np.ndarray:
        """The tokens of each row."""
        if self.bounds is None:
            return np.full(len(self), self.layout.length + 1)
        return np.diff(self.bounds)

    def overhang(self) -> int:
        """By how many inputs the longest row passes the layout's `length`."""
        return (
            0 if self.bounds is None else max(int(self.lengths().max()) - 1 - self.layout.length, 0)
        )


def _key(data: Data, tokenizer: Tokenizer, layout: RowFormat) -> dict[str, Any]:
    """The cache key of the tokenized data. An iterable has none, so it is tokenized again."""
    if not isinstance(data, Files):
        return {"origin": None, "encoding": None, "version": _VERSION}
    shape, codec = asdict(layout), codec_of(tokenizer)
    rules = [shape.pop(name) for name in ("sanitize", "kind", "columns", "raw", "longest")]
    rules += [codec.templates, codec.named_tokens()]
    encoding = hashlib.sha256(json.dumps([rules, [f.kind == "json" for f in data]]).encode())
    # Saved runs hold the origin, so its formula cannot change.
    settings = [shape, tokenizer.chat_template, codec.pipeline.to_str()]
    origin = hashlib.sha256(json.dumps(settings).encode())
    for source in data:
        with source.path.open("rb") as file:
            origin.update(hashlib.file_digest(file, "sha256").digest())
    return {"origin": origin.hexdigest(), "encoding": encoding.hexdigest(), "version": _VERSION}


def _write(
    data: Data,
    tokenizer: Tokenizer,
    layout: RowFormat,
    folder: Path,
    date: str,
    kept: list[dict[str, Any]],
    store: ImageStore,
) -> dict[str, Any]:
    now = datetime.fromisoformat(date)
    encoder = Encoder(tokenizer, layout.replies_only, layout.sanitize, now, layout.raw)
    digest, problems = hashlib.sha256(), encoder.problems
    bounds, records, total = array("q", [0]), 0, 0
    with (folder / token_files.TOKENS).open("wb") as file:
        unread = read_records(data, layout.kind, layout.columns)
        for record in if_slow(unread, "Tokenizing", " rows"):
            try:
                if store.processor and record.messages:
                    record = with_prepared(record, store.processor)
                records, rows = records + record.opens, _rows_of(record, encoder, layout)
            except ValueError as error:
                raise ValueError(f"{record.where}: {error}") from error
            if record.images:
                problems["have a column of images, which is not read"] += 1
            if rows and (images := images_in(record.messages)):
                store.add((len(bounds) - 1) // len(rows), images)
                digest.update(b"".join(image.digest for image in images))
            if rows and record.row:
                kept.append(record.row)
                digest.update(json.dumps(record.row, default=_plain).encode())
            for row in rows:
                file.write(row.tobytes())
                digest.update(row.tobytes())
                total += len(row)
                if not layout.packed:
                    bounds.append(total)
    if not records:
        raise ValueError("The data is empty.")
    if layout.packed and total <= layout.length:
        raise ValueError(
            f"The data has {total} tokens, too few for one row of {layout.length + 1}. Give more "
            "text, or a shorter context."
        )
    if not total:
        raise ValueError(
            f"None of the {records} examples can be used: they {' or '.join(problems)}."
        )
    np.save(folder / token_files.ROWS, bounds)
    about = {"digest": digest.hexdigest(), "records": records, "problems": problems}
    return about | {"ends": encoder.ends} | ({"images": store.count} if store.count else {})


def _plain(value: Any) -> Any:
    """A stable stand-in for a value that JSON cannot hold: its list, or its type's name."""
    return value.tolist() if hasattr(value, "tolist") else type(value).__name__


def _rows_of(record: Record, encoder: Encoder, layout: RowFormat) -> list[np.ndarray]:
    problems = encoder.problems
    if layout.kind == "prompts":
        encoded = [~np.array(encoder.prompt(record), "int32")]
    else:
        encoded = encoder.with_replies(record) if record.replies else [encoder.encode(record)]
    images = images_in(record.messages)
    encoded = [_without_images_to_learn(tokens, images) for tokens in encoded]
    words = [t[t != ~images[0].processor.image_token] for t in encoded] if images else encoded
    if (highest := max(plain_ids(t).max(initial=0) for t in words)) >= layout.vocab_size:
        raise ValueError(
            f"its token id {highest} is outside the model's vocabulary of {layout.vocab_size}. The "
            "tokenizer is another model's."
        )
    room = layout.longest or layout.length
    if layout.longest and record.messages and (needed := max(map(_inputs, encoded))) > room:
        raise ValueError(
            f"it has {needed:,} tokens, and the model's context has room for {room:,}. Shorten it, "
            "or choose a context, past which a conversation is cut and a prompt left out."
        )
    if layout.kind == "prompts" and not 0 < len(encoded[0]) <= room:
        problems[f"are empty or have over {room:,} tokens, and are left out"] += 1
        return []
    if layout.packed or layout.kind == "prompts":
        return encoded
    found = Counter[str]()
    rows = [row for tokens in encoded for row in _rows(tokens, not record.messages, layout, found)]
    problems.update(found.keys())
    return rows if len(rows) >= len(encoded) else []


def _without_images_to_learn(tokens: np.ndarray, images: list[PreparedImage]) -> np.ndarray:
    """Mask image tokens out of the loss. A row ends at a target, so no cut splits an image."""
    ids, done = plain_ids(tokens), 0
    for image in images:
        places = np.flatnonzero(ids == image.processor.image_token)[done:][: image.token_count]
        tokens[places[0] : places[-1] + 1] = ~ids[places[0] : places[-1] + 1]
        done += image.token_count
    return tokens


def _inputs(tokens: np.ndarray) -> int:
    """How many tokens come before the last target, or all if there is no target."""
    return int(learned[-1]) if len(learned := np.flatnonzero(tokens >= 0)) else len(tokens)


def _rows(
    tokens: np.ndarray, is_text: bool, layout: RowFormat, problems: Counter[str]
) -> Iterator[np.ndarray]:
    size = layout.length + 1
    if is_text and len(tokens) > 1:
        yield from (tokens[i : i + size] for i in range(0, len(tokens) - 1, layout.length))
        return
    size = (layout.longest or layout.length) + 1
    if _inputs(tokens) >= size:
        problems[f"are cut to the context of {size - 1:,} tokens"] += 1
    if len(learned := np.flatnonzero(tokens[1:size] >= 0)):
        yield tokens[: learned[-1] + 2]  # what follows the last target changes nothing
    else:
        problems["have no target to learn within the context, and are left out"] += 1
