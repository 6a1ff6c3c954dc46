"""Training data as one memory-mapped file of tokens, read as rows."""

from __future__ import annotations

import hashlib
import json
import warnings
from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from keras_llm.files import read_optional_json, staged, write_json
from keras_llm.text import Tokenizer
from keras_llm.training.records import Data, files_of, read_records
from keras_llm.training.targets import Encoder


@dataclass(frozen=True)
class Layout:
    """How records become rows of at most `length` inputs.

    Attributes:
        packed: Records follow one another and are cut into full rows. Otherwise a conversation
            is a row, and a long text several.
        replies_only: Only the assistant's turns of a conversation are learned.
    """

    length: int
    vocab_size: int
    packed: bool
    replies_only: bool


class Corpus:
    """Row `i` is up to `length + 1` tokens: each but the first is the target of the one before."""

    def __init__(self, data: Data, tokenizer: Tokenizer, layout: Layout, folder: Path) -> None:
        self.layout, origin = layout, _origin(data, tokenizer, layout)
        about = read_optional_json(folder / "tokens.json")
        if origin is None or about.get("origin") != origin:
            with staged(folder) as new:
                about = {"origin": origin} | _write(data, tokenizer, layout, new)
                write_json(new / "tokens.json", about)
        self.digest: str = about["digest"]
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


def _origin(data: Data, tokenizer: Tokenizer, layout: Layout) -> str | None:
    """The same for the same tokens. An iterable has to be read to know."""
    if (files := files_of(data)) is None:
        return None
    settings = [asdict(layout), tokenizer.chat_template, tokenizer._pipeline.to_str()]
    digest = hashlib.sha256(json.dumps(settings).encode())
    for path in files:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def _write(data: Data, tokenizer: Tokenizer, layout: Layout, folder: Path) -> dict[str, object]:
    encoder, digest = Encoder(tokenizer, layout.replies_only), hashlib.sha256()
    problems: Counter[str] = Counter()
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
    return {"digest": digest.hexdigest(), "records": records, "problems": problems}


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
