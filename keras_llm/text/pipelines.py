"""Builds the `tokenizers` pipeline of a checkpoint, to give the ids that transformers gives.

For a few `tokenizer_class` values, transformers takes only the vocabulary from tokenizer.json and
splits text by the class's own rule. Those rules also complete a bare vocab.json and merges.txt.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers, processors

from keras_llm.support.files import read_json, read_text

_QWEN_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[LETTER]+|\p{N}| ?[^\sLETTER\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN_LETTERS = {"Qwen2Tokenizer": r"\p{L}", "Qwen3_5Tokenizer": r"\p{L}\p{M}"}
_BYTE_LEVEL = ("GPT2Tokenizer", *_QWEN_LETTERS)
# For these, transformers reads tokenizer.json as it stands, whatever class is named.
_FILE_DECIDES = ("mistral", "mixtral", "ministral", "deepseek", "smollm3")


def declared_class(settings: dict[str, Any], model_type: str) -> str:
    by_family = {"gpt2": "GPT2", "qwen3_5": "Qwen3_5", "qwen": "Qwen2"}
    implied = next((v for k, v in by_family.items() if model_type.startswith(k)), "Other")
    return str(settings.get("tokenizer_class") or f"{implied}Tokenizer").removesuffix("Fast")


def read_pipeline(folder: Path, settings: dict[str, Any], model_type: str) -> Any:
    kind = declared_class(settings, model_type)
    if (folder / "tokenizer.json").is_file():
        pipeline = _from_json(folder / "tokenizer.json")
        if isinstance(pipeline.model, tokenizers.models.BPE) and not model_type.startswith(
            _FILE_DECIDES
        ):
            _apply_class_rule(pipeline, kind, settings)
    elif kind in _BYTE_LEVEL:
        pipeline = _from_merges(folder, settings)
        _apply_class_rule(pipeline, kind, settings)
    else:
        raise ValueError(
            f"{folder} has no tokenizer.json, and vocab.json with merges.txt needs a "
            f"tokenizer_class of {' or '.join(_BYTE_LEVEL)} in tokenizer_config.json."
        )
    pipeline.no_truncation()
    pipeline.no_padding()
    return pipeline


def _from_json(path: Path) -> Any:
    text = read_text(path)
    try:
        return tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # tokenizers raises no narrower type
        raise ValueError(f"{path} is not a valid tokenizer: {error}.") from error


def _from_merges(folder: Path, settings: dict[str, Any]) -> Any:
    vocab = read_json(folder / "vocab.json")
    lines = read_text(folder / "merges.txt").split("\n")
    merges: Any = [tuple(line.split()) for line in lines if line.strip() and line[:8] != "#version"]
    try:
        pipeline = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, merges))
    except Exception as error:
        raise ValueError(f"vocab.json and merges.txt in {folder} do not fit: {error}.") from error
    pipeline.decoder = decoders.ByteLevel()
    bos = settings.get("bos_token")
    if settings.get("add_bos_token") and bos in vocab:
        pipeline.post_processor = processors.TemplateProcessing(
            single=[bos, "$A"], special_tokens=[(bos, vocab[bos])]
        )
    return pipeline


def _apply_class_rule(pipeline: Any, kind: str, settings: dict[str, Any]) -> None:
    byte_level = isinstance(pipeline.decoder, decoders.ByteLevel)
    prefix_space = settings.get("add_prefix_space")
    if byte_level and kind == "GPT2Tokenizer":
        pipeline.normalizer = normalizers.Sequence([])
        pipeline.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(prefix_space))
    elif byte_level and kind in _QWEN_LETTERS:
        pattern = tokenizers.Regex(_QWEN_SPLIT.replace("LETTER", _QWEN_LETTERS[kind]))
        pipeline.normalizer = normalizers.NFC()
        pipeline.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Split(pattern, behavior="isolated"),
                pre_tokenizers.ByteLevel(add_prefix_space=bool(prefix_space), use_regex=False),
            ]
        )
    elif pipeline.model.byte_fallback and not byte_level and kind == "LlamaTokenizer":
        scheme = (
            "never" if prefix_space is False else "always" if settings.get("legacy") else "first"
        )
        pipeline.normalizer = normalizers.Sequence([])
        pipeline.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
