"""From our tokenizer to the settings that llama.cpp makes its own of."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from keras_llm.checkpoints.gguf import rules
from keras_llm.text.codec import Codec
from keras_llm.text.sentencepiece import SPACE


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

    types = [rules.NORMAL if index in texts else rules.UNUSED for index in range(size)]
    for index, token in codec.pipeline.get_added_tokens_decoder().items():
        if index < size:
            types[index] = rules.CONTROL if token.special else rules.ADDED
    for index, text in enumerate(tokens if not in_bytes else ()):
        if re.fullmatch("<0x[0-9A-F]{2}>", text):
            types[index] = rules.BYTE
        elif text == described["model"]["unk_token"]:
            types[index] = rules.UNKNOWN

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
    spelled = tuple(step.replace("\r", r"\r").replace("\n", r"\n") for step in rule)
    if not (same := [known for known in rules.RULES if known.steps == spelled]):
        raise ValueError(f"llama.cpp has no name for the way this tokenizer splits text: {rule}.")
    best = min(same, key=lambda known: known.ignore_merges != described["model"]["ignore_merges"])
    name = best.names.split()[0]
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
