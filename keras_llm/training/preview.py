"""A dry run: what would be learned, how long the rows are, and the memory that it would take."""

import itertools
import re
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from keras_llm.architecture.quantization import model_bytes
from keras_llm.checkpoints.gguf.source import GgufSource
from keras_llm.checkpoints.opening import is_keras_or_adapter, open_source
from keras_llm.checkpoints.quantized.methods import Method
from keras_llm.data.corpus import Corpus, RowFormat
from keras_llm.data.datafiles import Data
from keras_llm.families import ModelConfig, read_config
from keras_llm.families.vision.config import VisionConfig
from keras_llm.models import placement
from keras_llm.models.causal_lm import CausalLM
from keras_llm.models.changes import vocabulary
from keras_llm.models.changes.quantizing import mode_of
from keras_llm.models.decoder import decoder_of
from keras_llm.models.io.filling import DEQUANTIZED, quantization_for
from keras_llm.models.pretrained import load
from keras_llm.sizing.training import training_memory
from keras_llm.text.tokenizer import NO_FILES, Tokenizer
from keras_llm.training.batches import Split
from keras_llm.training.settings import Settings
from keras_llm.utils.units import show_bytes

_SHOWN, _MOST_CHARACTERS = 3, 600
_REPEATED = re.compile(r"(<[^<>\s]{1,40}>|\[IMG\])\1{3,}")  # an image's tokens


class Weights(NamedTuple):
    """How a run holds them. `dtype` may be one that depends on the device."""

    dtype: Any
    rank: int | None = None
    quantized_bytes: int = 0


def described(
    model: Any, quantize: Any, tokens: Sequence[str]
) -> tuple[ModelConfig, Any, int, VisionConfig | None]:
    """Its config and tokenizer with `tokens`, its bytes if quantized, and its tower's config.

    No weight is read.
    """
    if not isinstance(model, CausalLM) and is_keras_or_adapter(model):
        model = load(CausalLM, model, "auto")
    if isinstance(model, CausalLM):
        decoder, size = decoder_of(model), 0
        config, tokenizer, vision = decoder.config, decoder.tokenizer, decoder.vision
        quantization = (
            decoder.quantization() if mode_of(decoder) else quantization_for(config, quantize)
        )
    else:
        source = open_source(model)
        config, tokenizer = source.config(), source.tokenizer()
        vision = source.vision(config)
        own = {} if quantize is DEQUANTIZED else Method(config).least_quantization()
        quantization = quantization_for(config, quantize) | own
        size = (
            source.weight_bytes()
            if isinstance(source, GgufSource) and quantize is not DEQUANTIZED
            else 0
        )
    if tokenizer and tokens:
        tokenizer = vocabulary.with_tokens(tokenizer, tokens)
        rows = max(config.architecture.vocab_size, tokenizer.vocab_size)
        config = read_config(config.fields | {"vocab_size": rows})
    return (
        config,
        tokenizer,
        size or (model_bytes(config.architecture, quantization) if quantization else 0),
        vision,
    )


def preview(
    config: ModelConfig,
    tokenizer: Tokenizer | None,
    data: Data,
    validation: Data | None,
    layout: RowFormat,
    settings_for: Callable[[int], Settings],
    weights: Weights,
    vision: VisionConfig | None = None,
) -> None:
    if tokenizer is None:
        raise ValueError(f"This model has no tokenizer to read the data with: it has {NO_FILES}.")
    with tempfile.TemporaryDirectory() as scratch:
        processor = vision.processor if vision else None
        corpus = Corpus(data, tokenizer, layout, Path(scratch, "tokens"), processor=processor)
        held = settings_for(0).held_out(len(corpus))
        settings, lengths = settings_for(len(corpus) - held), corpus.lengths()
        print("What is learned stands between ⟦ and ⟧.\n")
        for index in range(min(_SHOWN, len(corpus))):
            labels = (", chosen", ", rejected") if layout.kind == "pairs" else ("",)
            for label, row in zip(labels, corpus[index], strict=True):
                print(f"Row {index}{label}: {len(row):,} tokens\n{_marked(row, tokenizer)}\n")
        low, middle, high, most = (f"{n:,.0f}" for n in np.percentile(lengths, (0, 50, 95, 100)))
        if validation is None:
            print(f"{len(corpus):,} examples, of which {held:,} are held out")
        else:
            held = len(
                Corpus(validation, tokenizer, layout, Path(scratch, "held"), processor=processor)
            )
            print(f"{len(corpus):,} examples, and {held:,} more to validate on")
        learned = sum(np.count_nonzero(row >= 0) for example in corpus for row in example)
        print(f"{lengths.sum():,} tokens, of which {learned:,} are learned")
        if corpus.images.count:
            print(f"{corpus.images.count:,} images, whose tokens are among those")
        print(f"Tokens in a row: least {low}, median {middle}, 95th percentile {high}, most {most}")
        batch = str(settings.batch_size)
        batch += f" x {settings.accumulation}" if settings.accumulation > 1 else ""
        print(f"{settings.steps:,} steps of {batch}, at a peak rate of {settings.learning_rate:g}")
        length, tokens = _largest_pass(corpus, settings)
    dtype = str(placement.choose_dtype(weights.dtype, config, "float32", {"float32"}))
    kept = "bfloat16" if dtype.endswith("16") else "float32"
    memory = training_memory(
        config, length, -(-tokens // length), kept, settings.remat, *weights[1:]
    )
    parts = ", ".join(f"{name} {show_bytes(size)}" for name, size in vars(memory).items())
    print(f"Memory in {dtype}: about {show_bytes(memory.total)} ({parts}), besides the backend")


def _marked(row: np.ndarray, tokenizer: Tokenizer) -> str:
    runs = itertools.groupby(row.tolist(), key=lambda token: token >= 0)
    texts = ((learned, tokenizer.decode(max(t, ~t) for t in run)) for learned, run in runs)
    text = "".join(f"⟦{text}⟧" if learned else text for learned, text in texts)
    text = _REPEATED.sub(lambda run: f"{run[1]} x {len(run[0]) // len(run[1])} ", text)
    half = _MOST_CHARACTERS // 2
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:half]} … {text[-half:]}"


def _largest_pass(corpus: Corpus, settings: Settings) -> tuple[int, int]:
    """Its longest row and its tokens, among the first passes. A reply may be as long as it can."""
    split, size = Split(len(corpus), settings), settings.batch_size
    more = settings.context - corpus.layout.length
    passes = (
        [len(row) + more for i in range(at, at + size) for row in corpus[split.training_row(i)]]
        for at in range(0, min(settings.steps * settings.accumulation, 256) * size, size)
    )
    lengths = max(passes, key=sum)
    return max(max(lengths) - 1, 1), sum(lengths) - len(lengths)
