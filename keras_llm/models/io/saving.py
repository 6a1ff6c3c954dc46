"""Writes a decoder as a Hugging Face folder, and its adapters as PEFT's."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from keras_llm.architecture import Weight
from keras_llm.architecture.parameters import weights
from keras_llm.backends import backend
from keras_llm.checkpoints import adapters
from keras_llm.checkpoints.sentence_folder import recipe_files
from keras_llm.checkpoints.writer import checkpoint_files, write_tensors
from keras_llm.families.vision.config import PROCESSOR_FILES
from keras_llm.layers.storage.quantized import QuantizedMatrix
from keras_llm.models.changes import lora
from keras_llm.models.changes.replacing import refuse_replaced
from keras_llm.models.decoder import Decoder
from keras_llm.models.io.tower import vision_to_save
from keras_llm.quantization import MXFP4, QuantizedRows
from keras_llm.text.tokenizer import codec_of, is_as_we_save, tokenizer_files
from keras_llm.utils.files import read_json, write_json
from keras_llm.utils.outputs import Inputs, claimed, staged

DTYPES = ("float32", "bfloat16", "float16")
# They describe the files that the model came from, and not the ones written here.
_STALE_FIELDS = (
    "torch_dtype quantization_config quantization auto_map _name_or_path transformers_weights"
).split()


@dataclass(frozen=True)
class Head:
    """What takes the place of a language model's head.

    Attributes:
        score: A classifier's matrix, [labels, width].
        fields: What it adds to config.json.
        write_recipe: Adds an embedder's own files to a folder.
    """

    score: np.ndarray | None
    fields: dict[str, Any]
    write_recipe: Callable[[Path], None] | None = None


def save_pretrained(
    decoder: Decoder,
    folder: Path,
    dtype: str | None = None,
    max_shard_size: float = 2.0,
    inputs: Inputs = (),
    head: Head | None = None,
) -> None:
    def owned(folder: Path) -> list[Path]:
        earlier = checkpoint_files(folder)
        replaced = decoder.tokenizer and (earlier or is_as_we_save(folder))
        earlier += recipe_files(folder) if earlier and head and head.write_recipe else []
        earlier += [folder / name for name in PROCESSOR_FILES if earlier and decoder.vision]
        return earlier + (tokenizer_files(folder) if replaced else [])

    if not backend.is_first_process():
        return write_pretrained(decoder, None, dtype, max_shard_size, head)
    with claimed(folder, inputs) as output, output.staged(owned) as new:
        refuse_adapter_in(folder)
        write_pretrained(decoder, new, dtype, max_shard_size, head)


def refuse_adapter_in(folder: Path) -> None:
    if (folder / adapters.CONFIG).exists():
        raise FileExistsError(
            f"{folder} holds an adapter, which loading would add to a model saved beside it. "
            "Choose another output."
        )


def write_pretrained(
    decoder: Decoder,
    folder: Path | None,
    dtype: str | None = None,
    max_shard_size: float = 2.0,
    head: Head | None = None,
) -> None:
    """Into an empty folder, which is None in every process but the first.

    Adapters are merged into what is written, and not into the model.
    """
    if dtype not in (None, *DTYPES):
        raise ValueError(f"dtype is {dtype!r}, but must be one of {', '.join(DTYPES)}.")
    if not isinstance(max_shard_size, int | float) or not max_shard_size > 0:
        raise ValueError(f"max_shard_size is {max_shard_size!r}, but must be gigabytes, above 0.")
    refuse_replaced(decoder, "A Hugging Face folder")

    config = decoder.config.without_head() if head else decoder.config
    vision = None if head else vision_to_save(decoder)
    value_of, table = lora.Merged(decoder), list(weights(config.architecture))
    dtypes = dict(decoder.provenance.stored_dtypes)
    score = head.score if head else None
    as_stored = not dtype and dtypes and (score is None or fits(score, dtypes[table[0].path]))
    kept = {} if dtype else _in_mxfp4(decoder)
    floats = (weight for weight in table if weight.path not in kept)
    if not as_stored or not all(fits(value_of(w), dtypes[w.path]) for w in floats):
        own = dtype or decoder.policy.variable_dtype
        dtypes = {w.path: "float32" if w.float32 else own for w in table}

    main = dtypes[table[0].path]

    def read(weight: Weight) -> np.ndarray | QuantizedRows:
        if weight.path in kept:
            return next(kept[weight.path].plain())[0]
        value = value_of(weight)
        if weight.path not in dtypes:  # the tower's
            is_exact = dtype or fits(value, main)
            dtypes[weight.path] = main if is_exact else decoder.policy.variable_dtype
        with np.errstate(over="ignore"):
            narrowed = value.astype(dtypes[weight.path], copy=False)
        if narrowed.dtype == "float16" and (np.isinf(narrowed) & np.isfinite(value)).any():
            raise ValueError(f"{weight.path} has values too large for float16. Use bfloat16.")
        return narrowed

    if folder is None:
        for weight in table:  # the first process gathers each weight's shards from the others
            read(weight)
        return
    score = None if score is None else score.astype(main)
    write_tensors(folder, config, read, int(max_shard_size * 1e9), score, vision)
    more = dict(head.fields) if head else {}
    if kept:
        declared = config.get("quantization_config") or {}
        declared = declared if declared.get("quant_method") == MXFP4.name else {}
        more["quantization_config"] = declared | {"quant_method": MXFP4.name}
    write_description(decoder, folder, main, **more)
    if vision:
        fields = read_json(folder / "config.json") | {
            "tie_word_embeddings": config.architecture.tied
        }
        write_json(folder / "config.json", _without_stale(vision.around(fields)))
        for name, content in vision.files.items():
            write_json(folder / name, content)
    if head and head.write_recipe:
        head.write_recipe(folder)


def _in_mxfp4(decoder: Decoder) -> dict[str, QuantizedMatrix]:
    """transformers reads it for gpt-oss's experts alone, and for all of them or none."""
    table = weights(decoder.architecture) if decoder.config.family.model_type == "gpt_oss" else ()
    stacks = {
        weight.path: decoder.quantized(weight) for weight in table if weight.role == "experts"
    }
    kept = {k: one for k, one in stacks.items() if one and {p.format for p in one.parts} == {MXFP4}}
    return kept if len(kept) == len(stacks) else {}


def write_description(decoder: Decoder, folder: Path, dtype: str, /, **more: Any) -> None:
    """Every file but the weights. config.json gains `more` fields."""
    config = decoder.config
    fields = _without_stale(config.fields)
    if (config.get("pad_token_id") or 0) >= config.architecture.vocab_size:
        fields["pad_token_id"] = None  # a family's default, which a small vocabulary may lack
    fields |= {"architectures": [config.family.transformers_class], "dtype": dtype}
    write_json(folder / "config.json", fields | more)
    write_text_settings(decoder, folder)


def _without_stale(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name not in _STALE_FIELDS}


def fits(value: np.ndarray, dtype: str) -> bool:
    return value.dtype == dtype or np.array_equal(value.astype(dtype).astype(value.dtype), value)


def write_text_settings(decoder: Decoder, folder: Path) -> None:
    """The tokenizer, and the generation config, from which alone transformers takes end tokens."""
    if decoder.tokenizer:
        codec_of(decoder.tokenizer).write(folder)
    end = decoder.config.get("eos_token_id")
    fields = ({} if end is None else {"eos_token_id": end}) | decoder.generation_config
    write_json(folder / "generation_config.json", fields)


def files_of_adapter(folder: Path) -> list[Path]:
    own = adapters.adapter_files(folder)
    return own + (tokenizer_files(folder) if own and is_as_we_save(folder) else [])


def save_adapter(decoder: Decoder, folder: Path, head: Head | None = None) -> None:
    if not backend.is_first_process():
        return write_adapter(decoder, None, head)
    with staged(folder, files_of_adapter) as new:
        if checkpoint_files(folder):
            raise FileExistsError(
                f"{folder} holds a model, to which loading would add an adapter saved beside it. "
                "Choose another output."
            )
        write_adapter(decoder, new, head)


def write_adapter(decoder: Decoder, folder: Path | None, head: Head | None = None) -> None:
    """With the template and the end tokens that it was trained with, which its base may lack."""
    adapter, provenance = lora.snapshot(decoder), decoder.provenance
    base = provenance.base_of_adapter(decoder)
    if folder:
        score = head.score if head else None
        wrapper = decoder.vision.family.model_type if decoder.vision else provenance.wrapper
        adapters.write_adapter(folder, adapter, decoder.config, base, wrapper, score)
        write_text_settings(decoder, folder)
        if head:
            write_json(folder / adapters.LABELS, head.fields)
