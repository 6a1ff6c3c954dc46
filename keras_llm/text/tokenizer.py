"""A checkpoint's tokenizer, with its special tokens and chat template."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, overload

from keras_llm.text import declared, sentencepiece
from keras_llm.text.chat.conversation import Chat
from keras_llm.text.codec import GENERIC, Codec
from keras_llm.text.pipelines import MERGES_FILES, has_merges, read_pipeline
from keras_llm.utils.files import peek_json
from keras_llm.utils.outputs import recover, staged

FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
)
FALLBACK_FILES = (sentencepiece.FILE, *MERGES_FILES)
NO_FILES = "no tokenizer.json, no tokenizer.model, and no vocab.json with merges.txt"
Messages = Sequence[Mapping[str, Any]]
# Options of transformers' apply_chat_template that shape its tensors.
_NOT_OFFERED = (
    "padding truncation max_length return_tensors return_dict return_assistant_tokens_mask "
    "tokenizer_kwargs"
).split()


class Tokenizer:
    """Turns text into token ids and back. Get one from `model.tokenizer` or `from_folder`.

    Attributes:
        chat_template: The Jinja source that lays out a conversation, or None. Setting it
            replaces all of a checkpoint's named templates; a dict sets several.
    """

    def __init__(
        self, pipeline: Any, settings: dict[str, Any], template: str | dict[str, str] | None
    ) -> None:
        self._codec = Codec(pipeline, settings)
        self.chat_template = template

    @property
    def chat_template(self) -> str | None:
        return self._codec.templates.get("default")

    @chat_template.setter
    def chat_template(self, template: str | dict[str, str] | None) -> None:
        named = template if isinstance(template, dict) else {"default": template or ""}
        for name, source in named.items():
            if not isinstance(source, str) or not re.fullmatch(r"\w[\w.-]*", str(name)):
                raise ValueError(f"The chat template {name!r} needs a plain name, and a string.")
        self._codec.templates = {name: source for name, source in named.items() if source}

    @classmethod
    def from_folder(cls, folder: str | os.PathLike[str]) -> Tokenizer:
        """Read a tokenizer, and the files beside it that name its tokens and chat template.

        Args:
            folder: With tokenizer.json; or else a SentencePiece tokenizer.model, or vocab.json and
                merges.txt.

        Returns:
            The `Tokenizer`.

        Example:
            >>> model.tokenizer.save("tokenizer")
            >>> tokenizer = keras_llm.Tokenizer.from_folder("tokenizer")
        """
        recover(folder := Path(folder).expanduser())
        if not has_tokenizer(folder):
            raise FileNotFoundError(f"{folder} has {NO_FILES}.")
        written = declared.read_settings(folder)
        settings = {name: declared.plain(value) for name, value in written.items()}
        pipeline = read_pipeline(folder, settings, written)
        return cls(pipeline, settings, declared.read_templates(folder, settings))

    @property
    def vocab_size(self) -> int:
        """The number of tokens. A model's embedding may have more rows."""
        return self._codec.pipeline.get_vocab_size()

    @property
    def bos_token_id(self) -> int | None:
        return self._codec.special_id("bos_token")

    @property
    def eos_token_id(self) -> int | None:
        return self._codec.special_id("eos_token")

    @property
    def pad_token_id(self) -> int | None:
        return self._codec.special_id("pad_token")

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Turn text into ids.

        Args:
            text: A string.
            add_special_tokens: Add any BOS, unless the text has it.

        Returns:
            The ids.

        Example:
            >>> ids = model.tokenizer.encode("The river")
        """
        return self._codec.encode(text, add_special_tokens)[0]

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        """Turn ids into text.

        Args:
            ids: Token ids.
            skip_special_tokens: Leave those out.

        Returns:
            The text.

        Example:
            >>> text = model.tokenizer.decode([5, 9])
        """
        ids = [int(i) for i in ids]
        if min(ids, default=0) < 0:
            raise ValueError(f"{min(ids)} is no token id. Leave out the labels that are masked.")
        return self._codec.pipeline.decode(ids, skip_special_tokens=skip_special_tokens)

    @overload
    def apply_chat_template(
        self,
        messages: Messages,
        add_generation_prompt: bool | None = None,
        *,
        tokenize: Literal[False] = False,
        **variables: Any,
    ) -> str: ...
    @overload
    def apply_chat_template(
        self,
        messages: Messages,
        add_generation_prompt: bool | None = None,
        *,
        tokenize: Literal[True],
        **variables: Any,
    ) -> list[int]: ...
    def apply_chat_template(
        self,
        messages: Messages,
        add_generation_prompt: bool | None = None,
        *,
        tokenize: bool = False,
        **variables: Any,
    ) -> str | list[int]:
        """Render a conversation.

        Args:
            messages: A list such as `[{"role": "user", "content": "Hi"}]`.
            add_generation_prompt: Open the assistant's turn. It is the default, unless
                `continue_final_message` is given.
            tokenize: Give ids, in which special tokens that a message holds are plain characters.
            **variables: The template's, such as `tools`; and `continue_final_message`,
                `chat_template` and `sanitize_control_tokens`, as in `chat`.

        Returns:
            Its text, or with `tokenize` the ids that `chat` reads.

        Example:
            >>> text = model.tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}])
        """
        if refused := [name for name in _NOT_OFFERED if variables.get(name)]:
            raise TypeError(f"{refused[0]} is not supported: this gives a text or a list of ids.")
        variables |= {"add_generation_prompt": add_generation_prompt}
        if not tokenize:
            if variables.get("sanitize_control_tokens"):
                raise ValueError("sanitize_control_tokens applies to ids. Add tokenize=True.")
            variables["sanitize_control_tokens"] = False
        chat = Chat(self._codec, messages, variables)
        if unread := [name for name in chat.unread() if name not in _NOT_OFFERED]:
            warnings.warn(f"This chat template does not read {', '.join(unread)}.", stacklevel=2)
        return chat.ids() if tokenize else chat.text()

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write files that `from_folder` and transformers read back to the same ids.

        Args:
            folder: Created if need be.

        Example:
            >>> model.tokenizer.save("tokenizer")
        """
        with staged(Path(folder).expanduser(), tokenizer_files) as new:
            self._codec.write(new)


def codec_of(tokenizer: Tokenizer) -> Codec:
    return tokenizer._codec


def tokenizer_files(folder: Path) -> list[Path]:
    """The tokenizer's files in `folder` that saving replaces. Any others lose their effect."""
    if not has_tokenizer(folder):
        return []
    if not (folder / FILES[0]).is_file() and not has_merges(folder):
        return [folder / "tokenizer_config.json"]  # no template beside a tokenizer.model is ours
    names = ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]
    names += [] if is_as_we_save(folder) else ["chat_template.json"]
    return [*(folder / name for name in names), *folder.glob(f"{declared.TEMPLATES}/*.jinja")]


def is_as_we_save(folder: Path) -> bool:
    return peek_json(folder / "tokenizer_config.json").get("tokenizer_class") == GENERIC


def has_tokenizer(folder: Path) -> bool:
    return has_merges(folder) or any((folder / f).is_file() for f in (FILES[0], sentencepiece.FILE))
