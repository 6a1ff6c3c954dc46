"""A tokenizer as llama.cpp takes it. A file holds no rule for splitting text, only its name."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from keras_llm.text.codec import Codec
from keras_llm.text.sentencepiece import SPACE

_NORMAL, _UNKNOWN, _CONTROL, _ADDED, _UNUSED, _BYTE = range(1, 7)
_SHORT_FORMS, _LEAD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2, _DIGITS = "ByteLevel", "Digits"


def _words(letters: str, digits: str) -> str:
    return rf"{_SHORT_FORMS}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(ending: str, digits: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_RULES = {
    (_GPT2,): "gpt-2",
    (_DIGITS, _GPT2): "smollm",
    (_words(r"\p{L}", r"\p{N}"),): "qwen2",
    (_words(r"\p{L}\p{M}", r"\p{N}"),): "qwen35",
    (_words(r"\p{L}", r"\p{N}{1,3}"),): "dbrx",
    (_cased_words("", r"\p{N}"),): "tekken",
    (_cased_words(f"{_SHORT_FORMS}?", r"\p{N}{1,3}"),): "gpt-4o",
}


def vocabulary_settings(codec: Codec | None, size: int, end_ids: Sequence[int]) -> dict[str, Any]:
    """The keys under `tokenizer.`, for a model with `size` rows of logits."""
    if codec is None:
        return {"ggml.model": "none"}
    described = json.loads(codec.pipeline.to_str())
    if (kind := described["model"]["type"]) != "BPE":
        raise ValueError(f"This tokenizer is a {kind} model, and only BPE can be written as GGUF.")
    texts = {index: text for text, index in codec.pipeline.get_vocab().items()}
    tokens = [texts.get(index, f"[PAD{index}]") for index in range(size)]
    merges = described["model"]["merges"]
    in_bytes = any(step["type"] == "ByteLevel" for step in _steps(described["pre_tokenizer"]))
    own = _of_bytes(described, merges) if in_bytes else _of_pieces(codec, tokens, merges)

    types = [_NORMAL if index in texts else _UNUSED for index in range(size)]
    for index, token in codec.pipeline.get_added_tokens_decoder().items():
        if index < size:
            types[index] = _CONTROL if token.special else _ADDED
    for index, text in enumerate(tokens if not in_bytes else ()):
        if re.fullmatch("<0x[0-9A-F]{2}>", text):
            types[index] = _BYTE
        elif text == described["model"]["unk_token"]:
            types[index] = _UNKNOWN

    named = {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad"}
    ids = {name: codec.special_id(f"{ours}_token") for name, ours in named.items()}
    ends = dict.fromkeys(end for end in (ids["eos"], *end_ids) if end is not None)
    ids |= dict(zip(("eos", "eot", "eom"), ends, strict=False))
    marked = codec.pipeline.encode("a")
    first, last = (bool(marked.special_tokens_mask[at]) for at in (0, -1))
    ids |= {"bos": marked.ids[0]} if first else {}
    own |= {f"{name}_token_id": i for name, i in ids.items() if i is not None and i < size}
    own |= {"tokens": tokens, "token_type": types, "add_bos_token": first, "add_eos_token": last}
    templates = {f"chat_template.{name}": text for name, text in codec.templates.items()}
    settings = {key.removesuffix(".default"): text for key, text in templates.items()}
    return settings | {f"ggml.{key}": value for key, value in own.items()}


def _steps(step: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    if step and step["type"] == "Sequence":
        for each in step.get("pretokenizers") or step.get("normalizers") or ():
            yield from _steps(each)
    elif step:
        yield step


def _of_bytes(described: dict[str, Any], merges: list[list[str]]) -> dict[str, Any]:
    rule = [step["type"] for step in _steps(described["normalizer"]) if step["type"] != "NFC"]
    for step in _steps(described["pre_tokenizer"]):
        if step["type"] == "Split":
            rule.append(step["pattern"].get("Regex", "").replace(r"?\p{L}+", r"?[\p{L}]+"))
        elif step.get("add_prefix_space") or step.get("individual_digits") is False:
            rule.append(json.dumps(step))
        elif step.get("use_regex", True):
            rule.append(step["type"])
    if not (name := _RULES.get(tuple(rule))):
        raise ValueError(f"llama.cpp has no name for the way this tokenizer splits text: {rule}.")
    if name == "dbrx" and described["model"]["ignore_merges"]:
        name = "llama-bpe"
    return {"model": "gpt2", "pre": name, "merges": [" ".join(pair) for pair in merges]}


def _of_pieces(codec: Codec, tokens: list[str], merges: list[list[str]]) -> dict[str, Any]:
    """llama.cpp joins the two neighbours that make the piece with the best score."""
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    first = codec.pipeline.encode("a", add_special_tokens=False).tokens[0]
    return {
        "model": "llama",
        "pre": "default",
        "scores": [-float(ranks.get(token, len(merges))) for token in tokens],
        "add_space_prefix": first.startswith(SPACE),
    }
