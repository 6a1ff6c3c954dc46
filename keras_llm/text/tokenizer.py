"""A checkpoint's tokenizer, with its special tokens and chat template."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from keras_llm.files import read_optional_json, read_text, staged, write_json
from keras_llm.text import chat_template
from keras_llm.text.pipelines import declared_class, read_pipeline

FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
)
FALLBACK_FILES = ("vocab.json", "merges.txt")


class Tokenizer:
    """Turns text into token ids and back. Get one from `model.tokenizer` or `from_folder`.

    Attributes:
        chat_template: The Jinja source that lays out a conversation, or None. It can be set.
    """

    def __init__(self, pipeline: Any, settings: dict[str, Any], template: str | None) -> None:
        self._pipeline, self._settings = pipeline, settings
        self.chat_template = template

    @classmethod
    def from_folder(cls, folder: str | os.PathLike[str]) -> Tokenizer:
        """Read tokenizer.json, or vocab.json with merges.txt, and the files beside them."""
        folder = Path(folder)
        if not has_tokenizer(folder):
            raise FileNotFoundError(
                f"{folder} has no tokenizer.json, nor vocab.json and merges.txt."
            )
        settings = _read_settings(folder)
        model_type = str(read_optional_json(folder / "config.json").get("model_type"))
        if declared_class(settings, model_type).startswith(("GPT2", "Qwen")):
            settings.setdefault("eos_token", "<|endoftext|>")
        pipeline = read_pipeline(folder, settings, model_type)
        _add_declared_tokens(pipeline, settings, folder)
        return cls(pipeline, settings, _read_template(folder, settings))

    @property
    def vocab_size(self) -> int:
        """The number of tokens. A model's embedding may have more rows."""
        return self._pipeline.get_vocab_size()

    @property
    def bos_token_id(self) -> int | None:
        return self._special_id("bos_token")

    @property
    def eos_token_id(self) -> int | None:
        return self._special_id("eos_token")

    @property
    def pad_token_id(self) -> int | None:
        return self._special_id("pad_token")

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """The ids of `text`. A tokenizer that starts with BOS adds it, unless the text has it."""
        return self._encode_with_spans(text, add_special_tokens)[0]

    def _encode_with_spans(
        self, text: str, add_special_tokens: bool
    ) -> tuple[list[int], list[tuple[int, int]]]:
        if not isinstance(text, str):
            raise TypeError(f"Expected a string to encode, not {type(text).__name__}.")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(
                f"The text is not valid Unicode at character {error.start}."
            ) from error
        encoding = self._pipeline.encode(text, add_special_tokens=add_special_tokens)
        ids = encoding.ids
        doubled = int(ids[:2] == [self.bos_token_id] * 2 and encoding.special_tokens_mask[0])
        return ids[doubled:], encoding.offsets[doubled:]

    def _is_special(self, token: int) -> bool:
        return self.decode([token], skip_special_tokens=True) != self.decode([token])

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        return self._pipeline.decode([int(i) for i in ids], skip_special_tokens=skip_special_tokens)

    def apply_chat_template(
        self,
        messages: Sequence[Mapping[str, Any]],
        add_generation_prompt: bool = True,
        **variables: Any,
    ) -> str:
        """The text of a conversation. Encode it with `add_special_tokens=False`."""
        if not self.chat_template:
            raise ValueError(
                "This checkpoint has no chat template, so it is probably a base model. Use "
                "`generate` with a plain prompt, or load an instruction-tuned checkpoint."
            )
        variables |= {"add_generation_prompt": add_generation_prompt}
        return chat_template.render(
            self.chat_template, messages, named_tokens(self._settings) | variables
        )

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write files that `from_folder` and transformers read back to the same ids."""
        # A generic class makes transformers take the pipeline as it is written.
        dropped = {"chat_template", "added_tokens_decoder", "auto_map", "processor_class"}
        settings = {k: v for k, v in self._settings.items() if k not in dropped}
        with staged(Path(folder), supersedes=FILES) as new:
            (new / "tokenizer.json").write_text(self._pipeline.to_str(), encoding="utf-8")
            write_json(
                new / "tokenizer_config.json",
                settings | {"tokenizer_class": "PreTrainedTokenizerFast"},
            )
            if self.chat_template:
                (new / "chat_template.jinja").write_text(self.chat_template, encoding="utf-8")

    def _special_id(self, name: str) -> int | None:
        token = named_tokens(self._settings).get(name)
        return self._pipeline.token_to_id(token) if token else None


def has_tokenizer(folder: Path) -> bool:
    return (folder / FILES[0]).is_file() or all((folder / f).is_file() for f in FALLBACK_FILES)


def _read_settings(folder: Path) -> dict[str, Any]:
    settings = read_optional_json(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in settings:  # the older layout
        settings |= read_optional_json(folder / "special_tokens_map.json")
    return {name: _plain(value) for name, value in settings.items()}


def _plain(value: Any) -> Any:
    """A token may be written as an object with its text under "content"."""
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return value.get("content", value) if isinstance(value, dict) else value


def named_tokens(settings: dict[str, Any]) -> dict[str, str]:
    return {k: v for k, v in settings.items() if k.endswith("_token") and isinstance(v, str)}


def _add_declared_tokens(pipeline: Any, settings: dict[str, Any], folder: Path) -> None:
    """Tokens that only the files beside tokenizer.json or vocab.json list."""
    flags = ("single_word", "lstrip", "rstrip", "normalized", "special")
    older = read_optional_json(folder / "added_tokens.json")
    listed = settings.get("added_tokens_decoder") or {i: {"content": t} for t, i in older.items()}
    known = {token.content for token in pipeline.get_added_tokens_decoder().values()}
    try:
        added = [
            tokenizers.AddedToken(token["content"], **{f: token[f] for f in flags if f in token})
            for _, token in sorted(listed.items(), key=lambda item: int(item[0]))
        ]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"added_tokens_decoder is malformed in {folder}: {error!r}.") from error
    pipeline.add_tokens([token for token in added if token.content not in known])
    known |= {token.content for token in added if token.special}
    special = [
        *named_tokens(settings).values(),
        *(settings.get("additional_special_tokens") or []),
    ]
    pipeline.add_special_tokens([token for token in special if token not in known])


def _read_template(folder: Path, settings: dict[str, Any]) -> str | None:
    if (folder / "chat_template.jinja").is_file():
        return read_text(folder / "chat_template.jinja")
    template = settings.get("chat_template") or read_optional_json(
        folder / "chat_template.json"
    ).get("chat_template")
    if isinstance(template, list):  # several, by name
        named = {entry.get("name"): entry.get("template") for entry in template}
        template = named.get("default")
    return template
