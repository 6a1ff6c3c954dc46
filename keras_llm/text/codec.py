"""What the package itself needs of a tokenizer. `Tokenizer` is its public face."""

import copy
import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from keras_llm.text import declared
from keras_llm.text.control import Controls, without_breaks
from keras_llm.utils.files import write_json

GENERIC = "PreTrainedTokenizerFast"  # it makes transformers take the pipeline as it is written


class Codec:
    def __init__(self, pipeline: Any, settings: dict[str, Any]) -> None:
        self.pipeline, self.settings = pipeline, settings
        self.templates: dict[str, str] = {}
        self._known_controls: dict[str, Controls] = {}

    def encode(
        self, text: str, add_special_tokens: bool, pipeline: Any = None
    ) -> tuple[list[int], list[tuple[int, int]]]:
        """The ids, and where each lies in the text."""
        _check_text(text)
        encoding = (pipeline or self.for_plain_text).encode(
            text, add_special_tokens=add_special_tokens
        )
        ids = encoding.ids
        doubled = int(
            ids[:2] == [self.special_id("bos_token")] * 2 and encoding.special_tokens_mask[0]
        )
        return ids[doubled:], encoding.offsets[doubled:]

    def truncated(self, text: str, limit: int) -> tuple[list[int], bool]:
        """At most `limit` ids, with the tokenizer's own first and last. True if any were cut."""
        _check_text(text)
        encoding = self.for_plain_text.encode(text, add_special_tokens=False)
        room = max(limit - self.pipeline.num_special_tokens_to_add(False), 1)
        is_cut = len(encoding) > room
        encoding.truncate(room, direction=self.settings.get("truncation_side", "right"))
        return self.pipeline.post_process(encoding).ids, is_cut

    @functools.cached_property
    def for_plain_text(self) -> Any:
        if not self.settings.get("split_special_tokens"):
            return self.pipeline
        splitting = copy.deepcopy(self.pipeline)  # a template's own tokens stay whole
        splitting.encode_special_tokens = True
        return splitting

    @functools.cached_property
    def without_breaks(self) -> Any:
        return without_breaks(self.pipeline)

    def controls(self, template: str) -> Controls:
        if template not in self._known_controls:
            self._known_controls[template] = Controls(self.pipeline, template, self.named_tokens())
        return self._known_controls[template]

    @functools.cached_property
    def special_tokens(self) -> dict[int, str]:
        added = self.pipeline.get_added_tokens_decoder()
        return {index: token.content for index, token in added.items() if token.special}

    @functools.cached_property
    def added_tokens(self) -> dict[int, str]:
        added = self.pipeline.get_added_tokens_decoder()
        return {index: token.content for index, token in added.items()}

    @functools.cached_property
    def vocabulary_digest(self) -> int:
        """A hash of the vocabulary. It omits added tokens, in which chat models often differ."""
        added = self.pipeline.get_added_tokens_decoder()
        return hash(
            frozenset(pair for pair in self.pipeline.get_vocab().items() if pair[1] not in added)
        )

    def markers(self, end_ids: Iterable[int]) -> set[int]:
        """The special tokens that belong in a reply, such as those around reasoning."""
        silent = {self.special_id(f"{name}_token") for name in ("bos", "eos", "pad", "unk")}
        return {token for token in self.special_tokens if token not in silent} - {*end_ids}

    def named_tokens(self) -> dict[str, str]:
        return declared.named_tokens(self.settings)

    def template_for(self, asked: str | None, tools: Any) -> str:
        """`asked` is a template, or the name of one."""
        name = "tool_use" if tools is not None and "tool_use" in self.templates else "default"
        if asked and asked not in self.templates and "messages" not in asked:
            raise ValueError(
                f"chat_template is {asked!r:.60}, but must be the text of a template that reads "
                f"`messages`, or the name of one of this checkpoint's: {list(self.templates)}."
            )
        if template := self.templates.get(asked or name, asked):
            return template
        if self.templates:
            raise ValueError(f"Choose a chat_template: one of {', '.join(self.templates)}.")
        raise ValueError(
            "This checkpoint has no chat template, so it is probably a base model. Use "
            "`generate` with a plain prompt, or load an instruction-tuned checkpoint."
        )

    def write(self, folder: Path) -> None:
        dropped = {"chat_template", "auto_map", "processor_class"}
        settings = {k: v for k, v in self.settings.items() if k not in dropped}
        settings["tokenizer_class"] = GENERIC
        # With this field, no reader turns to an earlier tokenizer's special_tokens_map.json.
        settings["added_tokens_decoder"] = {
            index: {name: getattr(token, name) for name in ("content", *declared.FLAGS)}
            for index, token in sorted(self.pipeline.get_added_tokens_decoder().items())
        }
        (folder / "tokenizer.json").write_text(self.pipeline.to_str(), encoding="utf-8")
        write_json(folder / "tokenizer_config.json", settings)
        for name, template in self.templates.items():
            file = (
                "chat_template.jinja" if name == "default" else f"{declared.TEMPLATES}/{name}.jinja"
            )
            (folder / file).parent.mkdir(exist_ok=True)
            (folder / file).write_text(template, encoding="utf-8")

    def special_id(self, name: str) -> int | None:
        token = self.named_tokens().get(name)
        return self.pipeline.token_to_id(token) if token else None


def _check_text(text: str) -> None:
    if not isinstance(text, str):
        raise TypeError(f"Expected a string to encode, not {type(text).__name__}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"The text is not valid Unicode at character {error.start}.") from error
