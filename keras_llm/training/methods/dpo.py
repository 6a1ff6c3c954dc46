"""DPO, and its batches: pairs of replies, with what the starting model made of each."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Unpack

import numpy as np

from keras_llm.data.corpus import Corpus, RowFormat
from keras_llm.data.datafiles import Data
from keras_llm.models.causal_lm import CausalLM
from keras_llm.training.batches import Batches, Example
from keras_llm.training.jobs import PathLike
from keras_llm.training.methods.tuning import tune
from keras_llm.training.objectives import DpoLoss
from keras_llm.training.options import RunSettings, TuningOptions
from keras_llm.training.plan import Method
from keras_llm.training.settings import Settings
from keras_llm.training.step import Scorer, Step
from keras_llm.utils.fields import Config
from keras_llm.utils.keywords import with_keywords
from keras_llm.utils.progress import progress_bar


@with_keywords(RunSettings, TuningOptions)
def dpo(
    source: CausalLM | PathLike,
    pairs: Data,
    output: PathLike | None = None,
    *,
    beta: float = 0.1,
    **options: Unpack[TuningOptions],
) -> Any:
    """Teach a model to prefer each row's `chosen` reply to its `rejected` one.

    Args:
        source: A model, or what `from_pretrained` takes.
        pairs: The data. A batch counts pairs.
        output: As for `finetune`.
        beta: The higher it is, the closer the model stays to what it was.

    Returns:
        The model, as `finetune` does.

    Example:
        >>> pairs = [{"prompt": "Hello!", "chosen": "Good day.", "rejected": "What?"}]
        >>> tuned = keras_llm.dpo(model, pairs, steps=1, verbose=False)
    """
    beta = Config({"beta": beta}).number("beta")

    def plan(layout: RowFormat, settings: Settings) -> tuple[RowFormat, Method]:
        objective = DpoLoss(beta=beta, count=settings.batch_size)
        return layout, Method(objective, Pairs, {"beta": beta})

    return tune("pairs", plan, source, pairs, output, **options)


class Pairs(Batches):
    """The starting model scores every pair before the first step, so no copy of it is kept."""

    columns = ("accuracy", "margin", "val_accuracy", "val_margin")

    def prepare(self, step: Step, kept: dict[str, np.ndarray]) -> None:
        super().prepare(step, kept)
        draws = self.settings.steps * self.settings.batch_size * self.settings.accumulation
        drawn = self._drawn(0, min(draws, self.split.size))
        for name, (corpus, indices) in {
            "training": (self.corpus, drawn),
            "held": self._held_out(),
        }.items():
            if name not in kept:
                kept[name] = self._reference(step.scorer, corpus, indices)
        self._references = {id(self.corpus): kept["training"]}
        if self.held:
            self._references[id(self.held)] = kept["held"]
        else:
            self._references[id(self.corpus)] = kept["training"] + kept["held"]

    def _reference(self, scorer: Scorer, corpus: Corpus, indices: Sequence[int]) -> np.ndarray:
        """[pairs, 2], and 0 for those that are not among `indices`."""
        found = np.zeros((len(corpus), 2))
        with progress_bar(
            self.verbose and bool(indices), len(indices), "pair", desc="Reference"
        ) as bar:
            for group in self._groups(indices):
                pairs = [self.texts(corpus, index) for index in group]
                texts = (text for pair in pairs for text in pair)
                each = zip(texts, self.logprobs(scorer, pairs), strict=True)
                sums = [scores[text.learned].sum(dtype="float64") for text, scores in each]
                found[list(group)] = np.reshape(sums, (-1, 2))
                bar.update(len(group))
        return found

    def examples(self, corpus: Corpus, indices: Sequence[int]) -> list[Example]:
        """Each pair has the same weight."""
        pairs: list[Example] = []
        for place, index in enumerate(indices):
            texts = self.texts(corpus, index)
            weight = 1 / len(indices) / sum(int(text.learned.sum()) for text in texts)
            references = self._references[id(corpus)][index]
            pair = []
            for text, sign, reference in zip(texts, (1, -1), references, strict=True):
                learned = text.learned.astype("float32")
                columns = {
                    "weights": learned * np.float32(weight),
                    "signs": learned * np.float32(sign),
                    "reference": learned * np.float32(reference / learned.sum()),
                    "pairs": np.full(len(text), place % self.settings.batch_size, "int32"),
                }
                pair.append(replace(text, columns=columns))
            pairs.append(pair)
        return pairs
