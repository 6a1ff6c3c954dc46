"""Training data as one memory-mapped file of tokens, read as rows."""

from __future__ import annotations

import hashlib
import json
import warnings
from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np

from keras_llm.support.files import peek_json, write_json
from keras_llm.support.outputs import recover, staged
from keras_llm.text import Tokenizer
from keras_llm.text.tokenizer import codec_of
from keras_llm.training.datafiles import Data, Files, gathered
from keras_llm.training.records import read_records
from keras_llm.training.targets import Encoder

FILES = ("tokens.json", "tokens.bin", "rows.npy")
_ENCODING = 2  # raise it when the same data comes to give other tokens


class OtherData(ValueError):
    """The tokens are not those of the run that is to go on."""


@dataclass(frozen=True)
class Layout:
    """How records become rows of at most `length` inputs.

    Attributes:
        packed: Records follow one another and are cut into full rows. Otherwise a conversation
            is a row, and a long text several.
        replies_only: Only the assistant's turns of a conversation are learned.
        sanitize: Special tokens that a user or a tool wrote are plain characters.
    """

    length: int
    vocab_size: int
    packed: bool
    replies_only: bool
    sanitize: bool = True


class Corpus:
    """Row `i` is up to `length + 1` tokens: each but the first is the target of the one before.

    Attributes:
        digest: Of the tokens. If one is `expected`, any other is an error that changes no file.
        ends: The tokens with which the model learns to end a turn.
    """

    def __init__(
        self,
        data: Data,
        tokenizer: Tokenizer,
        layout: Layout,
        folder: Path,
        expected: str | None = None,
    ) -> None:
        recover(folder)
        about = peek_json(folder / FILES[0]) if all((folder / f).is_file() for f in FILES) else {}
        with gathered(data) as source:
            key = _key(source, tokenizer, layout)
            if "encoding" not in about and expected and about.get("digest") == expected:
                about["encoding"] = key["encoding"]  # an older run ends on the tokens it began with
            stale = key["origin"] is None or any(about.get(name) != key[name] for name in key)
            if stale or expected not in (None, about["digest"]):
                date = (expected and about.get("date")) or datetime.now().isoformat()
                with staged(folder) as new:
                    about = key | {"date": date} | _write(source, tokenizer, layout, new, date)
                    if expected not in (None, about["digest"]):
                        raise OtherData("data differs")
                    write_json(new / FILES[0], about)
        self.layout = layout
        self.digest: str = about["digest"]
        self.ends: list[int] = about.get("ends", [])
        self.tokens = np.memmap(folder / "tokens.bin", "int32", "r")
        self.bounds = None if layout.packed else np.load(folder / "rows.npy")
        for problem, count in about["problems"].items():
            warnings.warn(f"{count:,} of {about['records']:,} examples {problem}.", stacklevel=2)

    def __len__(self) -> int:
        if self.bounds is None:
            return (len(self.tokens) - 1) // self.layout.length
        return len(self.bounds) - 1

    def __getitem__(self, row: int) -> np.ndarray:
        if self.bounds is None:
            return self.tokens[row * self.layout.length :][: self.layout.length + 1]
        return self.tokens[self.bounds[row] : self.bounds[row + 1]]

    @property
    def longest(self) -> int:
        return self.layout.length if self.bounds is None else int(np.diff(self.bounds).max()) - 1


def _key(data: Data, tokenizer: Tokenizer, layout: Layout) -> dict[str, Any]:
    """The same for the same tokens. An iterable has to be read to know."""
    if not isinstance(data, Files):
        return {"origin": None, "encoding": None}
    shape, codec = asdict(layout), codec_of(tokenizer)
    rules = [_ENCODING, shape.pop("sanitize"), codec.templates, codec.named_tokens()]
    encoding = hashlib.sha256(json.dumps([rules, [file.is_json for file in data]]).encode())
    # Saved runs hold the origin, so its formula cannot change.
    settings = [shape, tokenizer.chat_template, codec.pipeline.to_str()]
    origin = hashlib.sha256(json.dumps(settings).encode())
    for source in data:
        with source.path.open("rb") as file:
            origin.update(hashlib.file_digest(file, "sha256").digest())
    return {"origin": origin.hexdigest(), "encoding": encoding.hexdigest()}


def _write(
    data: Data, tokenizer: Tokenizer, layout: Layout, folder: Path, date: str
) -> dict[str, Any]:
    encoder = Encoder(tokenizer, layout.replies_only, layout.sanitize, datetime.fromisoformat(date))
    digest, problems = hashlib.sha256(), encoder.problems
    bounds, records, total = array("q", [0]), 0, 0
    with (folder / "tokens.bin").open("wb") as file:
        for record in read_records(data):
            records, tokens = records + record.opens, encoder.encode(record)
            if (highest := np.maximum(tokens, ~tokens).max(initial=0)) >= layout.vocab_size:
                raise ValueError(
                    f"{record.where} has the token id {highest}, outside the model's vocabulary of "
                    f"{layout.vocab_size}. The tokenizer is another model's."
                )
            rows = (
                [tokens] if layout.packed else _rows(tokens, not record.messages, layout, problems)
            )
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
    np.save(folder / "rows.npy", bounds)
    about = {"digest": digest.hexdigest(), "records": records, "problems": problems}
    return about | {"ends": encoder.ends}


def _rows(
    tokens: np.ndarray, is_text: bool, layout: Layout, problems: Counter[str]
) -> Iterator[np.ndarray]:
    size = layout.length + 1
    if is_text and len(tokens) > 1:
        yield from (tokens[i : i + size] for i in range(0, len(tokens) - 1, layout.length))
        return
    if len(tokens) > size:
        problems[f"are cut to the context of {layout.length:,} tokens"] += 1
    if len(learned := np.flatnonzero(tokens[1:size] >= 0)):
        yield tokens[: learned[-1] + 2]  # what follows the last target changes nothing
    else:
        problems["have no target to learn within the context, and are left out"] += 1
