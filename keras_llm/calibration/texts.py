"""The rows of tokens to calibrate on, and those to judge by: a user's, or the model's own."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from keras_llm.checkpoints.base import Checkpoint
from keras_llm.data.datafiles import Data
from keras_llm.data.records import read_records
from keras_llm.data.targets import Encoder
from keras_llm.models.io.filling import from_checkpoint
from keras_llm.models.registry import model_around
from keras_llm.text.tokenizer import Tokenizer

LENGTH, _SHORTEST = 512, 32  # of a row
_JUDGED_ROWS, _JUDGED_SHARE = 4, 8  # at most so many, and one row in so many
_READ = 64  # times the tokens that are needed, at most, to draw rows from
_WRITTEN_AT_ONCE = 12
_MARK = "\N{OBJECT REPLACEMENT CHARACTER}"


class Rows(NamedTuple):
    """Each is [rows, length], and in a random order."""

    calibration: np.ndarray
    judged: np.ndarray


def from_data(
    data: Data, columns: Mapping[str, str], tokenizer: Tokenizer, tokens: int, context: int
) -> Rows:
    """Its records are laid end to end, and rows are drawn from all over."""
    pieces, total = [np.zeros(0, "int32")], 0
    for ids in _encoded(data, columns, tokenizer):
        pieces.append(ids)
        if (total := total + len(ids)) >= _READ * tokens:
            break
    if total < 2 * _SHORTEST:
        raise ValueError(
            f"The calibration data has {total} tokens, and needs {2 * _SHORTEST}. Thousands are "
            "better. Without any, the model writes its own."
        )
    opening = np.array(_opening(tokenizer), "int32")
    length = min(LENGTH, context, tokens, max(total // _JUDGED_SHARE, _SHORTEST)) - len(opening)
    rows = np.concatenate(pieces)[: total // length * length].reshape(-1, length)
    rows = np.random.default_rng(0).permutation(rows)
    return _split(np.hstack([np.tile(opening, (len(rows), 1)), rows]), tokens)


def _encoded(data: Data, columns: Mapping[str, str], tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    encoder = Encoder(tokenizer, replies_only=False)
    for record in read_records(data, columns=columns, verbatim=True):
        try:
            yield encoder.encode(record)
        except ValueError as error:
            raise ValueError(f"{record.where}: {error}") from error


def _opening(tokenizer: Tokenizer) -> list[int]:
    """The BOS token, if every text starts with it."""
    return [token for token in tokenizer.encode("a")[:1] if token == tokenizer.bos_token_id]


def _split(rows: np.ndarray, tokens: int) -> Rows:
    judged = min(_JUDGED_ROWS, max(len(rows) // _JUDGED_SHARE, 1))
    return Rows(rows[judged:][: max(tokens // rows.shape[1], 1)], rows[:judged])


def written_by(
    checkpoint: Checkpoint, tokenizer: Tokenizer, tokens: int, context: int, verbose: bool
) -> Rows:
    """The model, in 4 bits, goes on from a random word; or writes both sides of a chat."""
    decoder = from_checkpoint(checkpoint, "float32", "q4", cached=False)
    model, random = model_around(decoder), np.random.default_rng(0)
    length = min(LENGTH, context, tokens)
    count = tokens // length + min(_JUDGED_ROWS, max(tokens // length // _JUDGED_SHARE, 1))
    # A vocabulary's early tokens are its common ones.
    size = min(tokenizer.vocab_size, decoder.architecture.vocab_size)
    words = random.integers(size // 64, size // 4 + 1, count).tolist()
    chat = _start_of_chat(tokenizer)[: length // 2]
    prompts = [chat if chat and i % 2 else [*_opening(tokenizer), w] for i, w in enumerate(words)]
    new = model.generate_ids(
        prompts,
        max_new_tokens=length - 1,
        temperature=1.0,
        top_k=0,
        top_p=0.98,
        seed=0,
        stop_token_ids=[],
        batch_size=_WRITTEN_AT_ONCE,
        progress=verbose,
    )
    rows = [[*prompt, *rest][:length] for prompt, rest in zip(prompts, new, strict=True)]
    return _split(np.array(rows, "int32"), tokens)


def _start_of_chat(tokenizer: Tokenizer) -> list[int]:
    """Up to the user's first word."""
    if not tokenizer.chat_template:
        return []
    text = tokenizer.apply_chat_template([{"role": "user", "content": _MARK}])
    return tokenizer.encode(text.partition(_MARK)[0], add_special_tokens=False)
