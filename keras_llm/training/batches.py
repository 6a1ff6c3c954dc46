"""A run's batches. Each follows from the seed and its number alone, so a run can resume."""

import functools
import inspect
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple, TypeVar

import numpy as np

from keras_llm.backends import backend
from keras_llm.data.corpus import Corpus
from keras_llm.data.packing import Batch, Packer, Text
from keras_llm.models.building import LAYER_FOR
from keras_llm.models.changes.replacing import replaced_paths
from keras_llm.models.decoder import Decoder
from keras_llm.models.distribution import parts_of_batch
from keras_llm.training.images import add_images, text_of, trained_tower
from keras_llm.training.settings import Settings
from keras_llm.training.step import Scorer, Step

_PLANNED = 256  # passes, from which the shapes to compile are chosen
Example = Sequence[Text]
Item = TypeVar("Item")


class Passes(NamedTuple):
    """One step's micro-batches, their sequences' `lengths`, and further metrics to log."""

    batches: list[Batch]
    lengths: list[int]
    about: dict[str, float]


class Split:
    """Holds out evenly spaced rows, and deals the others in a new order in every epoch."""

    def __init__(self, rows: int, settings: Settings) -> None:
        held = settings.held_out(rows)
        self.spacing = rows // held if held else rows + 1
        self.validation = range(self.spacing - 1, held * self.spacing, self.spacing)
        self.size, self.seed = rows - held, settings.seed

    def training_row(self, draw: int) -> int:
        epoch, place = divmod(draw, self.size)
        stride, shift = _shuffle(self.size, self.seed, epoch)
        index = (stride * place + shift) % self.size
        return index + min(index // (self.spacing - 1), len(self.validation))


@functools.lru_cache(maxsize=4)
def _shuffle(size: int, seed: int, epoch: int) -> tuple[int, int]:
    """A stride with no factor in common with the size visits every row, and needs no table."""
    random = np.random.default_rng([seed, epoch])
    while math.gcd(stride := int(random.integers(size // 4, size - size // 4 + 1)), size) != 1:
        pass
    return stride, int(random.integers(size))


class Batches:
    """The passes of a step, each divided among the devices. An example is one text, or several."""

    columns: tuple[str, ...] = ("val_perplexity",)  # what the log has beside the losses
    watched = "val_loss"

    def __init__(
        self,
        corpus: Corpus,
        held: Corpus | None,
        settings: Settings,
        decoder: Decoder,
        verbose: bool = False,
    ) -> None:
        self.corpus, self.held, self.settings, self.verbose = corpus, held, settings, verbose
        self.decoder = decoder
        self.split = Split(len(corpus), settings)
        self.devices = parts_of_batch()
        self.shards = min(self.devices, backend.process_count())  # processes with other rows
        self.shard = backend.process_index() * self.shards // backend.process_count()
        if settings.batch_size % self.devices:
            raise ValueError(
                f"batch_size ({settings.batch_size}) must be a multiple of the "
                f"{self.devices} data-parallel devices."
            )
        longest = settings.context + max(corpus.overhang(), held.overhang() if held else 0)
        a = decoder.architecture
        apart = corpus.layout.packed or not _can_pack(decoder, longest)
        self.packer = Packer(longest, 2 * a.hidden_size, apart, backend.compiles_shapes)

    def prepare(self, step: Step, kept: dict[str, np.ndarray]) -> None:
        """Called once, before training or restoring. Arrays put in `kept` are checkpointed."""
        steps = range(min(self.settings.steps, -(-_PLANNED // self.settings.accumulation)))
        groups = [group for n in steps for group in self._groups(self._drawn(n))]
        self.packer.plan(
            [
                [len(row) - 1 for index in own for row in self.corpus[index]]
                for own in self._shares(g)
            ]
            for g in groups
        )

    @property
    def validates(self) -> bool:
        return bool(self.held or self.split.validation)

    def _drawn(self, step: int, count: int | None = None) -> list[int]:
        count = count or self.settings.batch_size * self.settings.accumulation
        return [self.split.training_row(step * count + index) for index in range(count)]

    def _held_out(self) -> tuple[Corpus, Sequence[int]]:
        return (
            (self.held, range(len(self.held)))
            if self.held
            else (self.corpus, self.split.validation)
        )

    def examples(self, corpus: Corpus, indices: Sequence[int]) -> list[Example]:
        """Their weights add up to 1, so that the loss is a mean over their tokens."""
        return by_token([self.texts(corpus, index)[0] for index in indices])

    def texts(self, corpus: Corpus, index: int) -> list[Text]:
        images = corpus.images.of(index)
        return [text_of(self.decoder, row, images) for row in corpus[index]]

    def of_step(self, step: int) -> Passes:
        return self.passes(self.examples(self.corpus, self._drawn(step)), step)

    def passes(self, examples: list[Example], step: int) -> Passes:
        batches = []
        for part, group in enumerate(self._groups(examples)):
            seed = np.random.default_rng([self.settings.seed, step, part, self.shard]).integers(
                2**30
            )
            # The optimizer averages the passes.
            batches.append(self._own(group, self.settings.accumulation, int(seed)))
        return Passes(batches, [len(text) for example in examples for text in example], {})

    def validate(self, step: Step) -> dict[str, float]:
        totals = Counter[str]()
        for group in self._groups(self.examples(*self._held_out())):
            totals.update(step.test_on_batch(self._own(group, 1, 0), return_dict=True))
        found = {f"val_{name}": value for name, value in of_all_processes(totals).items()}
        perplexity = math.exp(min(found["val_loss"], 700))
        return found | {"val_perplexity": perplexity} if "val_perplexity" in self.columns else found

    def _groups(self, items: Sequence[Item]) -> list[Sequence[Item]]:
        size = self.settings.batch_size
        return [items[start : start + size] for start in range(0, len(items), size)]

    def _shares(self, group: Sequence[Item]) -> list[Sequence[Item]]:
        size = self.settings.batch_size // self.devices
        return [group[device * size :][:size] for device in range(self.devices)]

    def _collate(self, group: Sequence[Example]) -> tuple[Batch, list[tuple[int, int]]]:
        batch, places = self.packer.collate([list(chain(*own)) for own in self._shares(group)])
        add_images(batch, list(chain(*group)), places, bool(trained_tower(self.decoder)))
        return batch, places

    def _own(self, group: Sequence[Example], scale: int, seed: int) -> Batch:
        """This process's part."""
        batch, _ = self._collate(group)
        batch["weights"] *= scale * (self.shards if backend.averages_processes else 1)
        batch["seed"] = np.full(len(batch["tokens"]), seed, "int32")
        return {name: np.split(array, self.shards)[self.shard] for name, array in batch.items()}

    def logprobs(self, scorer: Scorer, examples: Sequence[Example]) -> Iterator[np.ndarray]:
        """Of each text's targets in turn, by the present weights."""
        for group in self._groups(examples):
            batch, places = self._collate(group)
            scores = scorer(batch)
            for text, (row, start) in zip(chain(*group), places, strict=True):
                yield scores[row, start : start + len(text)]


def of_all_processes(logs: Mapping[str, float]) -> dict[str, float]:
    return {name: float(backend.mean_over_processes(value)) for name, value in logs.items()}


def _can_pack(decoder: Decoder, longest: int) -> bool:
    """Whether sequences that share a row get the results that they would get alone."""
    a = decoder.architecture
    mixers = (
        LAYER_FOR[type(body)] for body in a.bodies if body.mixes_tokens and type(body) in LAYER_FOR
    )
    takes = (inspect.signature(each.call).parameters.keys() for each in mixers)
    if replaced_paths(decoder) or not all(names & {"context", "several_texts"} for names in takes):
        return False
    return not any(rope.regime(longest) for rope in a.ropes_that_follow_length)


def by_token(texts: Sequence[Text]) -> list[Example]:
    weight = np.float32(1 / max(sum(int(text.learned.sum()) for text in texts), 1))
    return [[replace(t, columns={**t.columns, "weights": t.learned * weight})] for t in texts]
