"""Converts between Hugging Face checkpoints and Keras' files, and to GGUF."""

from pathlib import Path
from typing import Any

from keras_llm.checkpoints.opening import open_source, paths_read
from keras_llm.checkpoints.sentence_folder import has_recipe
from keras_llm.models import CausalLM, placement
from keras_llm.models.decoder import decoder_of
from keras_llm.models.heads.embedder import Embedder, head_of
from keras_llm.models.heads.saved import saved_head
from keras_llm.models.io import saving
from keras_llm.utils.links import place_of
from keras_llm.utils.outputs import is_occupied

_WRITTEN = (".keras", ".gguf", ".weights.h5", ".weights.json")
_OF_FILES = (".keras", ".gguf", ".h5", ".json", ".safetensors", ".onnx", ".bin", ".pt")


def convert(
    source: str,
    output: Path,
    dtype: str | None = None,
    revision: str | None = None,
    overwrite: bool = False,
    quantize: str | None = None,
    strict: bool = True,
) -> None:
    """The name of `output` chooses its format. Without a `dtype`, no value changes."""
    output = output.expanduser()
    if place_of(output) in map(place_of, inputs := paths_read(source)):
        raise ValueError(f"{output} is the source. Choose another output.")
    if is_occupied(output) and not overwrite:
        raise FileExistsError(f"{output} exists. Choose another name, or pass --overwrite.")
    if output.suffix.lower() in _OF_FILES and not output.name.endswith(_WRITTEN):
        raise ValueError(
            f"{output.name} is not a format to convert to. Give NAME.keras, NAME.weights.h5, "
            "NAME.weights.json, NAME.gguf, or a folder for Hugging Face's format."
        )
    if quantize and output.suffix != ".gguf":
        raise ValueError("--quantize is for NAME.gguf.")
    embeds, asked = _is_embedder(source, revision), dtype or placement.AS_STORED
    kind: Any = Embedder if embeds else CausalLM
    model = kind.from_pretrained(source, dtype=asked, revision=revision)
    if output.suffix == ".gguf":
        model.save_gguf(output, quantize=quantize, strict=strict)
    elif output.suffix == ".keras":
        model.save(output)
    elif output.suffix in (".h5", ".json"):
        model.save_weights(output, max_shard_size=2.0 if output.suffix == ".json" else None)
    else:
        head = head_of(model) if embeds else None
        saving.save_pretrained(decoder_of(model), output, dtype, inputs=inputs, head=head)


def _is_embedder(source: str, revision: str | None) -> bool:
    if source.endswith(".keras"):
        return saved_head(Path(source).expanduser()) is Embedder
    try:
        return has_recipe(open_source(source, revision))
    except (OSError, ValueError):  # an adapter. Of anything else, loading says what is wrong
        return False
