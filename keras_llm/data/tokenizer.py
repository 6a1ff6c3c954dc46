"""Trains a byte-level BPE tokenizer. Nothing here imports Keras."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import tokenizers
from tokenizers import decoders, pre_tokenizers

from keras_llm.data.datafiles import Data, gathered, paths_of
from keras_llm.data.layouts import checked_columns
from keras_llm.data.records import read_records
from keras_llm.text.tokenizer import Tokenizer, codec_of, has_tokenizer, tokenizer_files
from keras_llm.utils.fields import Config
from keras_llm.utils.outputs import claimed

PAD, START, END = "<pad>", "<|im_start|>", "<|im_end|>"
CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def train_tokenizer(
    data: Data,
    output: str | os.PathLike[str] | None = None,
    *,
    vocab_size: int = 4096,
    columns: Mapping[str, str] | None = None,
    overwrite: bool = False,
    verbose: bool = True,
) -> Tokenizer:
    """Learn a tokenizer that can spell any text, with ChatML's tokens and template.

    Args:
        data: A file, a folder, a list of files, or an iterable of strings or rows.
        output: A folder to save it in.
        vocab_size: The most entries, with the 256 bytes and the 3 special tokens.
        columns: The data's names for our columns, such as `{"text": "body"}`.
        overwrite: Replace a tokenizer that is in `output`.
        verbose: Say which files are read.

    Returns:
        The `Tokenizer`.

    Example:
        >>> tokenizer = keras_llm.train_tokenizer(["The river rose."], vocab_size=300)
    """
    vocab_size = Config({"vocab_size": vocab_size}).count("vocab_size", least=259, most=2**20)
    columns = checked_columns(columns)
    folder = None if output is None else Path(output).expanduser()
    with contextlib.ExitStack() as stack:
        source = stack.enter_context(gathered(data, folder, verbose))
        if folder is None:
            return _learned(source, vocab_size, columns)
        held = stack.enter_context(claimed(folder, paths_of(source)))
        if has_tokenizer(folder) and not overwrite:
            raise FileExistsError(f"{folder} has a tokenizer. Choose another, or pass --overwrite.")
        tokenizer = _learned(source, vocab_size, columns)
        with held.staged(tokenizer_files) as new:
            codec_of(tokenizer).write(new)
    return tokenizer


def _learned(data: Data, vocab_size: int, columns: Mapping[str, str]) -> Tokenizer:
    pipeline = tokenizers.Tokenizer(tokenizers.models.BPE())
    pipeline.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    pipeline.decoder = decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[PAD, START, END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    pipeline.train_from_iterator(_texts(data, columns), trainer)
    return Tokenizer(pipeline, {"pad_token": PAD, "eos_token": END}, CHATML)


def _texts(data: Data, columns: Mapping[str, str]) -> Iterator[str]:
    empty = True
    for record in read_records(data, columns=columns):
        turns = [f"{m['role']}\n{m.get('content') or ''}" for m in record.messages]
        for text in filter(str.strip, [record.text, *turns]):
            empty = False
            yield text
    if empty:
        raise ValueError("The data is empty.")
