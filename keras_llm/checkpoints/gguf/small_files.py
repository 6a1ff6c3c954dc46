"""Writes a GGUF file whose tensors are all in memory at once."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from keras_llm.utils.outputs import staged_file


@contextmanager
def gguf_writer(path: Path, architecture: str) -> Iterator[Any]:
    import gguf  # slow to import

    with staged_file(path) as new, closing(gguf.GGUFWriter(new, architecture)) as writer:
        yield writer
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
