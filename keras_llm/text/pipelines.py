"""Builds the `tokenizers` pipeline of a checkpoint, to give the ids that transformers gives.

For a few `tokenizer_class` values, transformers takes only the vocabulary from tokenizer.json and
splits text by the class's own rule. Those rules also complete a bare vocab.json and merges.txt,
or a SentencePiece model.
"""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers, processors

from keras_llm.text import declared, sentencepiece
from keras_llm.utils.files import read_json, read_optional_json, read_text

MERGES_FILES = ("vocab.json", "merges.txt")
CONTRACTIONS, BEFORE_A_WORD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_QWEN_LETTERS = {"Qwen2Tokenizer": r"\p{L}", "Qwen3_5Tokenizer": r"\p{L}\p{M}"}
_BYTE_LEVEL = ("GPT2Tokenizer", "GPTNeoXTokenizer", *_QWEN_LETTERS)
_OF_PIECES = ("LlamaTokenizer", "GemmaTokenizer")
# The class of a checkpoint that names none, by how its model_type begins.
_IMPLIED = {
    "gpt2": "GPT2Tokenizer",
    "gpt_neox": "GPTNeoXTokenizer",
    "qwen3_5": "Qwen3_5Tokenizer",
    "qwen4": "Qwen3_5Tokenizer",
    "qwen": "Qwen2Tokenizer",
    "gemma4": "",  # unlike the earlier Gemmas
    "gemma": "GemmaTokenizer",
}
# For these, transformers reads the file as it stands, whatever class is named.
_FILE_DECIDES = tuple(
    "mistral mixtral ministral deepseek smollm3 phi3 olmo2 olmo3 granite glm4 hyperclovax".split()
)
_DEFAULT_TOKENS = {
    **{kind: {"eos": "<|endoftext|>"} for kind in _BYTE_LEVEL},
    "GPTNeoXTokenizer": {"eos": "<|endoftext|>", "pad": "<|padding|>"},
    "LlamaTokenizer": {"bos": "<s>", "eos": "</s>", "unk": "<unk>"},
    "GemmaTokenizer": {name: f"<{name}>" for name in ("bos", "eos", "unk", "pad", "mask")},
}


def has_merges(folder: Path) -> bool:
    return all((folder / name).is_file() for name in MERGES_FILES)


def read_pipeline(folder: Path, settings: dict[str, Any], written: dict[str, Any]) -> Any:
    """With its added tokens. `settings` gains the named tokens that go without saying."""
    config = read_optional_json(folder / "config.json")
    named = _declared_class(settings, config)
    kind = "" if str(config.get("model_type")).startswith(_FILE_DECIDES) else named
    if (folder / "tokenizer.json").is_file():
        pipeline = _from_json(folder / "tokenizer.json")
        if _has_rule(pipeline, kind):
            _apply_class_rule(pipeline, kind, settings)
        declared.add_declared_tokens(pipeline, settings, written, folder)
    elif named in _BYTE_LEVEL and has_merges(folder):
        pipeline = _from_merges(folder)
        _apply_class_rule(pipeline, named, settings)
        declared.add_declared_tokens(pipeline, settings, written, folder)
        add_ends(pipeline, settings)
    elif (folder / sentencepiece.FILE).is_file():
        pipeline = _from_pieces(folder, kind, settings, written)
        add_ends(pipeline, settings)
    else:
        raise ValueError(
            f"{folder} has no tokenizer.json, and vocab.json with merges.txt needs a "
            f"tokenizer_class of {' or '.join(_BYTE_LEVEL)} in tokenizer_config.json."
        )
    pipeline.no_truncation()
    pipeline.no_padding()
    return pipeline


def _declared_class(settings: dict[str, Any], config: dict[str, Any]) -> str:
    model_type = str(config.get("model_type"))
    implied = next((kind for start, kind in _IMPLIED.items() if model_type.startswith(start)), "")
    named = settings.get("tokenizer_class") or config.get("tokenizer_class") or implied
    named = str(named).removesuffix("Fast")
    # Qwen3.5's checkpoints name the older class, and transformers overrules them.
    return implied if (named, implied) == ("Qwen2Tokenizer", "Qwen3_5Tokenizer") else named


def _from_json(path: Path) -> Any:
    text = read_text(path)
    try:
        return tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # tokenizers raises no narrower type
        raise ValueError(f"{path} is not a valid tokenizer: {error}.") from error


def _from_merges(folder: Path) -> Any:
    vocab = read_json(folder / "vocab.json")
    lines = read_text(folder / "merges.txt").split("\n")
    merges: Any = [tuple(line.split()) for line in lines if line.strip() and line[:8] != "#version"]
    try:
        pipeline = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, merges))
    except Exception as error:
        raise ValueError(f"vocab.json and merges.txt in {folder} do not fit: {error}.") from error
    pipeline.decoder = decoders.ByteLevel()
    return pipeline


def _from_pieces(folder: Path, kind: str, settings: dict[str, Any], written: dict[str, Any]) -> Any:
    listed = declared.listed_tokens(settings, folder)
    names = {index: token.content for index, token in listed.items()}
    pieces = sentencepiece.Pieces(folder / sentencepiece.FILE, names)
    # transformers runs these classes' BPE on a Unigram model too, which no model was trained with.
    if by_class := kind in _OF_PIECES and pieces.is_bpe:
        _apply_class_rule(pipeline := pieces.bare_pipeline(), kind, settings)
    else:
        pipeline = pieces.own_pipeline(settings)
    if not declared.lists_special_tokens(folder):
        pipeline.add_tokens(pieces.symbols(by_class, declared.named_tokens(settings).values()))
    declared.add_declared_tokens(pipeline, settings, written, folder)
    if pieces.adds_space and not by_class:
        declared.find_in_raw_text(pipeline, names.values())
    return pipeline


def add_ends(pipeline: Any, settings: dict[str, Any]) -> None:
    """BOS and EOS around a text. A tokenizer.json has its own say in this."""
    named = declared.named_tokens(settings)
    first, last = (
        [name] if settings.get(f"add_{name}") and named.get(name) else []
        for name in ("bos_token", "eos_token")
    )
    tokens = [
        {"id": name, "ids": [pipeline.token_to_id(named[name])], "tokens": [named[name]]}
        for name in first + last
    ]
    if tokens:
        pipeline.post_processor = processors.TemplateProcessing(
            single=[*first, "$A", *last], special_tokens=tokens
        )


def _has_rule(pipeline: Any, kind: str) -> bool:
    if not isinstance(pipeline.model, tokenizers.models.BPE):
        return False
    if isinstance(pipeline.decoder, decoders.ByteLevel):
        return kind in _BYTE_LEVEL
    return kind in _OF_PIECES and pipeline.model.byte_fallback


def _apply_class_rule(pipeline: Any, kind: str, settings: dict[str, Any]) -> None:
    for name, token in _DEFAULT_TOKENS[kind].items():
        settings.setdefault(f"{name}_token", token)
    prefix_space = settings.get("add_prefix_space")
    if kind == "GPT2Tokenizer":
        pipeline.normalizer = normalizers.Sequence([])
        pipeline.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(prefix_space))
    elif kind == "GPTNeoXTokenizer":
        pipeline.normalizer, pipeline.post_processor = normalizers.NFC(), None
        pipeline.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(prefix_space))
    elif kind in _QWEN_LETTERS:
        pattern = tokenizers.Regex(split_pattern(_QWEN_LETTERS[kind], r"\p{N}"))
        pipeline.normalizer = normalizers.NFC()
        pipeline.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Split(pattern, behavior="isolated"),
                pre_tokenizers.ByteLevel(add_prefix_space=bool(prefix_space), use_regex=False),
            ]
        )
    elif kind == "GemmaTokenizer":
        pipeline.normalizer = normalizers.Replace(" ", sentencepiece.SPACE)
        pipeline.pre_tokenizer, pipeline.decoder = None, sentencepiece.decoder(False)
    else:
        scheme = (
            "never" if prefix_space is False else "always" if settings.get("legacy") else "first"
        )
        pipeline.normalizer = normalizers.Sequence([])
        pipeline.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
        pipeline.decoder = sentencepiece.decoder(scheme != "never")


def decode_as_written(pipeline: Any, tokens: Iterable[str]) -> None:
    """A byte-level decoder would take the é of an added token for the byte that it stands for."""
    letters = set(pre_tokenizers.ByteLevel.alphabet())
    if not (
        misread := [token for token in tokens if not token.isascii() and set(token) <= letters]
    ):
        return
    decoder = json.loads(pipeline.to_str())["decoder"] or {}
    *earlier, last = decoder.get("decoders", [decoder])
    if last.get("type") != "ByteLevel" or not all("Regex" in s.get("pattern", ()) for s in earlier):
        return
    in_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str
    changes = {step["pattern"]["Regex"]: step["content"] for step in earlier}
    changes |= {_whole(token): in_bytes(token)[0][0] for token in misread}
    steps = [decoders.Replace(tokenizers.Regex(old), new) for old, new in changes.items()]
    pipeline.decoder = decoders.Sequence([*steps, decoders.ByteLevel()])


def _whole(token: str) -> str:
    return rf"\A{re.escape(token)}\z"


def is_decoded_as_written(decoder: dict[str, Any], token: str) -> bool:
    return any(s.get("pattern") == {"Regex": _whole(token)} for s in decoder.get("decoders", ()))


def split_pattern(letters: str, digits: str) -> str:
    """The pre-tokenizer of GPT-4, from which Llama 3's and Qwen's differ in these two."""
    others = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return f"{CONTRACTIONS}|{BEFORE_A_WORD}[{letters}]+|{digits}|{others}|{SPACES}"
