"""What the notebooks share: opening a checkpoint, and checking a result against it."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from keras import config, ops

import keras_llm
from keras_llm import verify
from keras_llm.checkpoints.source import Source
from keras_llm.checkpoints.table import PREFIX
from keras_llm.checkpoints.tensors import find_tensors
from keras_llm.text.pipelines import MERGES_FILES

HERE = Path(__file__).parent
TINY = os.environ.get("KERAS_LLM_TINY", "0") != "0"

plt.rcParams.update({"figure.figsize": (7, 3), "figure.dpi": 80, "image.cmap": "Blues"})
plt.rcParams["figure.constrained_layout.use"] = True


class Lesson:
    """A published checkpoint or, with KERAS_LLM_TINY=1, the random one in tiny/ that is like it.

    Attributes:
        model: The library's model, in float32.
        config: The fields of config.json, over its family's defaults.
        folder: Where its files are.
        tokenizer_folder: Where its tokenizer's are.
    """

    def __init__(self, published: str, tiny: str) -> None:
        self.source = str(HERE / "tiny" / tiny) if TINY else published
        try:
            self.model = keras_llm.from_pretrained(self.source, dtype="float32")
        except (OSError, ValueError) as error:
            error.add_note("To follow along on a tiny model, set KERAS_LLM_TINY=1 and restart.")
            raise
        source = Source(self.source)
        self.folder = self.tokenizer_folder = source.folder
        self._tensors = {PREFIX.sub("", name): t for name, t in find_tensors(source).items()}
        self.config = {**self.model._decoder.config.family.defaults, **self.model.config}
        self.config |= self.config.get("rope_parameters") or {}
        self._recorded = (
            HERE.parent / f"tests/fixtures/published/{Path(published).name}.safetensors"
        )
        what = f"the published weights of {published}"
        if TINY:
            self.tokenizer_folder = HERE / "tiny/tokenizer"
            self.model.tokenizer = keras_llm.Tokenizer.from_folder(self.tokenizer_folder)
            self._recorded = self.folder / "reference.safetensors"
            what = f"a tiny model with RANDOM weights, in place of {published}. Its text is noise"
        print(f"Running {what}.\n{self.model.count_params():,} parameters, on {config.backend()}.")

    def weights(self, prefix: str = "") -> Callable[[str], Any]:
        """A function from a tensor's name, less `prefix` and any ".weight", to its value."""

        def read(name: str) -> Any:
            stored = self._tensors.get(f"{prefix}{name}.weight") or self._tensors[prefix + name]
            return ops.convert_to_tensor(stored.read().astype("float32"))

        return read

    def raw(self, name: str) -> np.ndarray:
        """A tensor as it is stored."""
        return self._tensors[name].read()

    def head(self) -> Any:
        """The output matrix, [vocab, width]."""
        return self.weights()("embed_tokens" if self.config["tie_word_embeddings"] else "lm_head")

    def labels(self, ids: Sequence[int]) -> list[str]:
        return [self.model.tokenizer.decode([token]) for token in ids]

    def check(self, forward: Callable[[np.ndarray], Any]) -> None:
        """`forward` takes token ids [T] to logits [T, vocab]. Both others have to agree with it."""
        if self._recorded.exists():
            reference = verify.Reference.load(self._recorded)
        else:
            reference = verify.record(self.source)  # runs transformers now
        logits, tolerance = to_numpy(forward(reference.token_ids[0])), 1e-4 if TINY else 1e-3
        same(logits, self.model(reference.token_ids)[0], "keras_llm's logits", tolerance)
        theirs = f"the logits of transformers {reference.transformers_version}"
        same(logits[:, reference.columns["logits"]], reference.outputs["logits"], theirs, tolerance)


def to_numpy(tensor: Any) -> np.ndarray:
    return ops.convert_to_numpy(tensor)


def same(ours: Any, expected: Any, what: str, tolerance: float = 1e-4) -> None:
    ours, expected = to_numpy(ours), to_numpy(expected)
    np.testing.assert_allclose(ours, expected, rtol=0, atol=tolerance, equal_nan=False)
    print(f"Same as {what}, to within {np.abs(ours - expected).max():.0e}.")


def show_maps(maps: dict[str, Any], labels: Sequence[str] | None = None) -> None:
    """Draws [query, key] matrices side by side."""
    _, axes = plt.subplots(1, len(maps), figsize=(3.1 * len(maps), 3.2), squeeze=False)
    for axis, (title, matrix) in zip(axes[0], maps.items(), strict=True):
        axis.imshow(to_numpy(matrix).astype("float32"), vmin=0, vmax=1)
        axis.set(title=title, xlabel="key")
        if labels:
            axis.set_xticks(range(len(labels)), labels, rotation=90)
            axis.set_yticks(range(len(labels)), labels)
    axes[0, 0].set_ylabel("query")
    plt.show()


def tokenizer_files(lesson: Lesson) -> list[Path]:
    """vocab.json and merges.txt, which the library downloads only if it needs them."""
    Source(lesson.source).fetch(MERGES_FILES)
    return [lesson.tokenizer_folder / name for name in MERGES_FILES]
