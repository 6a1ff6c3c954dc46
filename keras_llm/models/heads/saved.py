"""Which head a `.keras` file holds, without loading it."""

from pathlib import Path

from keras_llm.models.heads.classifier import Classifier
from keras_llm.models.heads.embedder import Embedder
from keras_llm.models.io import keras_files


def saved_head(path: Path) -> type[Classifier | Embedder] | None:
    """None for a language model, and for a file of which loading will say what is wrong."""
    try:
        config = keras_files.saved_config(path)
    except (OSError, ValueError):
        return None
    return Embedder if "pooling" in config else Classifier if "num_labels" in config else None
