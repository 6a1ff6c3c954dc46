"""`keras_llm.evaluate`: how well a model predicts a text, and how far it is from another model."""

import itertools
import math
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from keras import ops

from keras_llm.backends import Tensor, backend
from keras_llm.data.datafiles import Data, gathered
from keras_llm.data.layouts import Record, checked_columns
from keras_llm.data.packing import plain_ids
from keras_llm.data.records import read_records
from keras_llm.data.targets import Encoder
from keras_llm.generation.tokens import power_of_two
from keras_llm.models import CausalLM
from keras_llm.models.decoder import decoder_of
from keras_llm.models.edits import edits_of
from keras_llm.text.tokenizer import Tokenizer, codec_of
from keras_llm.utils.fields import Config
from keras_llm.utils.progress import progress_bar

_AT_ONCE = 32  # positions whose logits exist together


@dataclass(frozen=True)
class Evaluation:
    """The last three are None, unless there was a model to compare against.

    Attributes:
        tokens: Those that were predicted.
        perplexity: e to the mean loss of a token.
        bits_per_byte: The whole loss over the text's UTF-8 bytes, whatever the tokenizer.
        other_perplexity: The other model's.
        kl_divergence: Of this model from the other, in nats for a token.
        top1_agreement: The share of the tokens at which both find the same one likeliest.
    """

    tokens: int
    perplexity: float
    bits_per_byte: float
    other_perplexity: float | None = None
    kl_divergence: float | None = None
    top1_agreement: float | None = None


def evaluate(
    model: CausalLM | str | os.PathLike[str],
    data: Data,
    *,
    against: CausalLM | str | os.PathLike[str] | None = None,
    context: int | None = None,
    max_tokens: int | None = None,
    columns: Mapping[str, str] | None = None,
    verbose: bool = True,
) -> Evaluation:
    """Score every token of some texts, or the assistant's turns of conversations, once.

    Args:
        model: A model, or what `from_pretrained` takes. It runs as it does when it generates.
        data: As for `finetune`.
        against: A model with the same tokens, such as the original of a quantized or tuned one.
        context: The tokens that are read at once. The default is the model's for a conversation,
            and up to 1,024 for a text.
        max_tokens: Stop after about so many.
        columns: The data's names for our columns.
        verbose: Show the progress.

    Returns:
        An `Evaluation`.

    Example:
        >>> bits = keras_llm.evaluate(model, ["The river rose."], verbose=False).bits_per_byte
    """
    given = Config({"context": context, "max_tokens": max_tokens})
    columns, most = checked_columns(columns), given.optional_count("max_tokens", most=2**62)
    with gathered(data, verbose=verbose) as source:
        named = [model] if against is None else [model, against]
        models = [m if isinstance(m, CausalLM) else CausalLM.from_pretrained(m) for m in named]
        limit = min(decoder_of(each).architecture.context for each in models)
        length = given.optional_count("context", most=limit) or limit
        of_texts = length if context else min(limit, 1024)
        tokenizer, size = decoder_of(models[0]).required_tokenizer(), _shared_tokens(models)
        readers, totals = [_Reader(each, length) for each in models], Counter[str]()
        with progress_bar(verbose, most, "token") as bar:
            sees = any(decoder_of(each).vision for each in models)
            for row, size_in_bytes in _rows(source, tokenizer, of_texts, length, columns, sees):
                totals.update({"bytes": size_in_bytes})
                if plain_ids(row).max() >= size:
                    raise ValueError("The data has a token that is outside the vocabulary.")
                for targets, *logprobs in zip(
                    _targets(row), *(r.read(row) for r in readers), strict=True
                ):
                    totals.update(_sums(targets, logprobs, size))
                bar.update(totals["tokens"] - bar.n)
                if most and totals["tokens"] >= most:
                    break
    if not (tokens := totals["tokens"]):
        raise ValueError("The data is empty, or has nothing that an assistant says.")
    bits = totals["loss"] / math.log(2) / max(totals["bytes"], 1)
    own = tokens, math.exp(min(totals["loss"] / tokens, 700)), bits
    if against is None:
        return Evaluation(*own)
    other = math.exp(min(totals["other"] / tokens, 700))
    return Evaluation(*own, other, max(totals["kl"] / tokens, 0.0), totals["same"] / tokens)


def _shared_tokens(models: list[CausalLM]) -> int:
    codecs = [codec_of(model.tokenizer) for model in models if model.tokenizer]
    if len({codec.vocabulary_digest for codec in codecs}) > 1:
        raise ValueError("The two models have other tokens. Compare their bits per byte instead.")
    return min(decoder_of(model).architecture.vocab_size for model in models)


def _rows(
    data: Data,
    tokenizer: Tokenizer,
    of_texts: int,
    of_chats: int,
    columns: Mapping[str, str],
    reads_images: bool,
) -> Iterator[tuple[np.ndarray, float]]:
    """Of up to so many inputs, with `~id` for context, and the bytes of each one's targets."""
    encoder, held = Encoder(tokenizer, replies_only=True), np.zeros((2, 0))
    for record in read_records(data, columns=columns, verbatim=True):
        if record.images and reads_images:
            raise ValueError(f"{record.where}: it has images, which evaluate does not read.")
        try:
            new = _of_chat(encoder, record) if record.messages else _of_text(tokenizer, record)
        except ValueError as error:
            raise ValueError(f"{record.where}: {error}") from error
        held = new if record.opens else np.concatenate([held, new], axis=1)
        length = of_chats if record.messages else of_texts
        while held.shape[1] > (1 if record.closes else length):
            (row, sizes), held = held[:, : length + 1], held[:, length:]
            if (row[1:] >= 0).any():
                yield row.astype("int32"), float(sizes[1:].sum())


def _of_text(tokenizer: Tokenizer, record: Record) -> np.ndarray:
    """The ids above their bytes. The first is predicted from the token that begins every text."""
    ids, spans = codec_of(tokenizer).encode(record.text, add_special_tokens=False)
    ends = [0, *(end for _, end in spans[:-1]), len(record.text)][: len(ids) + 1]
    sizes = [len(record.text[start:end].encode()) for start, end in itertools.pairwise(ends)]
    first = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    opening = [~first] if record.opens and first is not None else []
    return np.array([opening + ids, [0] * len(opening) + sizes])


def _of_chat(encoder: Encoder, record: Record) -> np.ndarray:
    learned = (tokens := encoder.encode(record)) >= 0
    said = encoder.tokenizer.decode(tokens[learned].tolist(), skip_special_tokens=True)
    return np.array([tokens, learned * len(said.encode()) / max(learned.sum(), 1)])


def _targets(row: np.ndarray) -> list[np.ndarray]:
    learned = row[1:][row[1:] >= 0]
    return np.split(learned, range(_AT_ONCE, len(learned), _AT_ONCE))


def _sums(targets: np.ndarray, logprobs: list[np.ndarray], size: int) -> dict[str, Any]:
    losses = (-each[np.arange(len(targets)), targets].sum(dtype="float64") for each in logprobs)
    found = {
        "tokens": len(targets),
        **dict(zip(("loss", "other"), map(float, losses), strict=False)),
    }
    if len(logprobs) == 1:
        return found
    ours, theirs = (each[:, :size] for each in logprobs)
    found["same"] = int((logprobs[0].argmax(-1) == logprobs[1].argmax(-1)).sum())
    return found | {"kl": float((np.exp(theirs) * (theirs - ours)).sum(dtype="float64"))}


class _Reader:
    def __init__(self, model: CausalLM, length: int) -> None:
        decoder = self._decoder = decoder_of(model)

        def hidden(state: Any, ids: Tensor, count: Tensor) -> tuple[Any, Tensor]:
            context = decoder.context(lengths=count)
            return state, decoder.forward(decoder.embed(ids, context), context)

        def logprobs(state: Any, x: Tensor, positions: Tensor) -> tuple[Any, Tensor]:
            logits = decoder.logits(x, decoder.context(positions=positions))
            return state, ops.log_softmax(ops.cast(logits, "float32"))

        with decoder.on_its_device():
            self._hidden, self._logprobs = (
                backend.compile(f, model.weights) for f in (hidden, logprobs)
            )
        self._length, self._patched = length, model if edits_of(model).eager else None

    def read(self, row: np.ndarray) -> Iterator[np.ndarray]:
        """The log-probabilities of every token, for a few of the targets at a time."""
        count = len(row) - 1
        if self._patched is not None:
            logits = self._patched.predict_on_batch(plain_ids(row)[None, :-1])[0]
            logits = logits[row[1:] >= 0].astype("float32")
            logprobs = backend.to_numpy(ops.log_softmax(logits))
            yield from np.split(logprobs, range(_AT_ONCE, len(logprobs), _AT_ONCE))
            return
        width = min(power_of_two(count, 32), count + -count % 1024, self._length)
        ids = np.zeros((1, width), "int32")
        ids[0, :count] = plain_ids(row)[:-1]
        with self._decoder.on_its_device():
            hidden = backend.to_numpy(self._hidden([], ids, np.array([count], "int32"))[1])
        wanted = np.flatnonzero(row[1:] >= 0).astype("int32")
        for start in range(0, len(wanted), _AT_ONCE):
            own = wanted[start : start + _AT_ONCE]
            padded = np.pad(own, (0, _AT_ONCE - len(own)))
            with self._decoder.on_its_device():
                found = backend.to_numpy(self._logprobs([], hidden[:, padded], padded[None])[1])
            yield found[0, : len(own)]
