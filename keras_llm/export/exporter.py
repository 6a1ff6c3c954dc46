"""`keras_llm.export_onnx`."""

import os
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from keras_llm.backends import backend
from keras_llm.checkpoints.writer import checkpoint_files
from keras_llm.export import page
from keras_llm.models.causal_lm import CausalLM
from keras_llm.models.changes import quantizing
from keras_llm.models.changes.replacing import refuse_replaced
from keras_llm.models.decoder import decoder_of
from keras_llm.models.io import saving
from keras_llm.models.io.filling import DEQUANTIZED
from keras_llm.models.pretrained import load, paths_behind
from keras_llm.text.tokenizer import tokenizer_files
from keras_llm.utils import extras
from keras_llm.utils.files import peek_json
from keras_llm.utils.outputs import claimed, is_occupied

TOLERANCE = 1e-3


@dataclass(frozen=True)
class Exported:
    """What `export_onnx` wrote, and how it compared with the Keras model.

    Attributes:
        file: model.onnx.
        size: Its bytes, with any external data.
        error: The largest difference in a logit, on a padded batch and the steps that follow it.
        agreement: The share of those positions at which the likeliest token is the same.
    """

    file: Path
    size: int
    error: float
    agreement: float


def export_onnx(
    model: CausalLM | str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    int8: bool = False,
    web: bool = False,
    node_modules: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
) -> Exported:
    """Write a model as ONNX with a KV cache, and check it in onnxruntime. It needs the onnx extra.

    Args:
        model: A model, or what `from_pretrained` takes.
        output: The folder for model.onnx, the config and the tokenizer.
        int8: Store the large weights in 8 bits.
        web: Add a static chat page.
        node_modules: A folder to copy the page's libraries from. Without it they come from a CDN.
        overwrite: Replace an earlier export in `output`.

    Returns:
        The file, its size and its error.

    Example:
        >>> exported = keras_llm.export_onnx(model, "site")
    """
    folder = Path(output).expanduser()
    libraries = None if node_modules is None else Path(node_modules).expanduser()
    check_request(folder, web, libraries, overwrite)
    from keras_llm.export import graph

    inputs = paths_behind(model)
    if not isinstance(model, CausalLM):
        model = load(CausalLM, model, "float32", quantize=DEQUANTIZED, vision=False)
    if quantizing.mode_of(decoder_of(model)):
        raise ValueError("This model is quantized. Export the original, with int8 if you like.")
    refuse_replaced(decoder_of(model), "An ONNX export")
    if web:
        page.check_model(decoder_of(model), int8)
    if (architecture := decoder_of(model).architecture).ropes_that_follow_length:
        warnings.warn(
            f"This model's RoPE changes past {architecture.steady_context:,} tokens. Give the "
            "graph a longer text in one call with an empty cache, and again when a reply crosses "
            "that length. The chat page stays within it.",
            stacklevel=2,
        )
    with claimed(folder, inputs) as place, place.staged(_exported_files) as new:
        check_request(folder, web, libraries, overwrite)  # another export may have just ended
        graph.write_model(decoder_of(model), new, int8)
        size = sum(path.stat().st_size for path in new.iterdir())
        error, agreement = _compare(model, new / graph.MODEL, int8)
        saving.write_description(decoder_of(model), new, "float32")
        if web:
            page.write(decoder_of(model), new, libraries)
    return Exported(folder / graph.MODEL, size, error, agreement)


def _exported_files(folder: Path) -> list[Path]:
    from keras_llm.export.graph import DATA, MODEL

    if not (folder / MODEL).is_file() or "model_type" not in peek_json(folder / "config.json"):
        return []
    files = [folder / MODEL, folder / DATA, *page.files_of(folder)]
    if checkpoint_files(folder):  # the config and the tokenizer are then that checkpoint's
        return files
    configs = folder / "config.json", folder / "generation_config.json"
    return [*files, *configs, *tokenizer_files(folder)]


def check_request(folder: Path, web: bool, libraries: Path | None, overwrite: bool) -> None:
    """What can be refused before a model is loaded."""
    extras.require("onnx", "Exporting", "onnx", "onnxruntime", "torch")
    if folder.is_file():
        raise FileExistsError(f"{folder} is a file. The output is a folder.")
    if is_occupied(folder) and not overwrite:
        raise FileExistsError(f"{folder} is not empty. Choose another, or pass --overwrite.")
    if libraries and not web:
        raise ValueError("--node-modules is for the chat page. Add --web.")
    if libraries:
        page.check_libraries(libraries)


def _compare(model: CausalLM, file: Path, int8: bool) -> tuple[float, float]:
    from keras_llm.export.runtime import Session

    architecture = decoder_of(model).architecture
    length = min(16, architecture.steady_context)
    prompt, padding = (length + 1) // 2, length // 4
    ids = np.random.default_rng(0).integers(architecture.vocab_size, size=length, dtype="int32")
    expected = backend.to_numpy(model(ids[None]))[0].astype("float32")
    rows = np.stack([ids, np.roll(ids, padding)])
    real = np.arange(length) >= np.array([[0], [padding]])
    session = Session(file)
    session.start(batch=2)
    steps = [slice(0, prompt), *(slice(i, i + 1) for i in range(prompt, length))]
    actual = np.hstack([session.step(rows[:, step], real[:, step]) for step in steps])[real]
    expected = np.concatenate([expected, expected[: length - padding]])
    error = float(np.abs(actual - expected).max())
    exact = not int8 and model.compute_dtype == "float32"
    if not np.isfinite(error) or (exact and error > max(TOLERANCE, 0.01 * np.ptp(expected))):
        raise ValueError(f"The exported logits are off by {error:.2g}, so nothing was written.")
    if exact and error > TOLERANCE:
        warnings.warn(f"The exported logits differ by {error:.2g}.", stacklevel=3)
    return error, float(np.mean(actual.argmax(-1) == expected.argmax(-1)))
