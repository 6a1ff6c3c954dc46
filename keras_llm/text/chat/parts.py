"""Messages whose content is a list of parts, among which there may be images."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from keras_llm.text.chat_template import render
from keras_llm.text.codec import Codec
from keras_llm.vision.processor import PreparedImage, Token

_IMAGE_TYPES = ("image", "image_url")
_IMAGE_KEYS = ("image", "url", "path", "image_url")  # as transformers and OpenAI name it
_REFUSED = ("audio", "video")
Message = Mapping[str, Any]


def _with_parts(messages: Any, change: Callable[[Mapping[str, Any]], Any]) -> Any:
    """What is no conversation is left for `messages.checked` to refuse."""

    def changed(message: Any) -> Any:
        parts = message.get("content") if isinstance(message, Mapping) else None
        if not isinstance(parts, list | tuple):
            return message
        return {**message, "content": [change(p) if isinstance(p, Mapping) else p for p in parts]}

    return [*map(changed, messages)] if isinstance(messages, list | tuple) else messages


def is_image(part: Mapping[str, Any]) -> bool:
    kind = part.get("type")
    return kind in _IMAGE_TYPES if kind else "image" in part or "image_url" in part


def source_of(part: Mapping[str, Any]) -> Any:
    """The image of such a part, or None."""
    source = next((part[key] for key in _IMAGE_KEYS if part.get(key) is not None), None)
    return source.get("url", source) if isinstance(source, Mapping) else source


def refuse_other_modalities(part: Mapping[str, Any]) -> None:
    for name in _REFUSED:
        if name in str(part.get("type") or list(part)):
            raise ValueError(f"A message holds {name}. Only text and images are supported.")


def with_images(messages: Any, change: Callable[[Any], Any]) -> Any:
    """Each image part becomes `{"type": "image", "image": change(its image)}`."""

    def changed(part: Mapping[str, Any]) -> Any:
        refuse_other_modalities(part)
        return {"type": "image", "image": change(source_of(part))} if is_image(part) else part

    return _with_parts(messages, changed)


def images_in(messages: Sequence[Message]) -> list[PreparedImage]:
    lists = (m["content"] for m in messages if isinstance(m.get("content"), list | tuple))
    found = (part.get("image") for parts in lists for part in parts if isinstance(part, Mapping))
    return [image for image in found if isinstance(image, PreparedImage)]


def for_template(messages: Sequence[Message], template: str) -> list[Message]:
    """Contents in the form that the template reads. It is untrusted, so it gets no pixels."""
    messages = _with_parts(messages, lambda part: {"type": "image"} if is_image(part) else part)
    if not _reads(template, in_parts=True):
        convert = as_text
    elif not _reads(template, in_parts=False):
        convert = as_parts
    else:
        return list(messages)
    return [{**m, "content": convert(m["content"])} if "content" in m else m for m in messages]


@functools.lru_cache(maxsize=16)
def _reads(template: str, in_parts: bool) -> bool:
    """Given the other form, a template fails, drops the content or prints it as Python does."""
    message = {"role": "user", "content": as_parts("KerasLlmText") if in_parts else "KerasLlmText"}
    try:
        text = render(template, [message], {"bos_token": "", "eos_token": ""})
    except ValueError:
        return False
    return "KerasLlmText" in text and not re.search(r"""["']text["']: ["']KerasLlmText""", text)


def is_text(part: Any) -> bool:
    return (
        isinstance(part, Mapping) and part.get("type") == "text" and type(part.get("text")) is str
    )


def as_text(content: Any) -> Any:
    """Parts that are all text become one string."""
    if isinstance(content, list | tuple) and all(map(is_text, content)):
        return "".join(part["text"] for part in content)
    return content


def as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def joined(*contents: Any) -> Any:
    """One content of several. It is a string, unless one of them has parts."""
    if any(isinstance(content, list | tuple) for content in contents):
        return [part for content in contents for part in as_parts(content)]
    return "".join(map(str, contents))


def spelt(token: Token, codec: Codec) -> str:
    if isinstance(token, str):
        return token
    if (text := codec.added_tokens.get(token)) is None:
        raise ValueError(f"config.json has {token} for an image's token. The tokenizer does not.")
    return text


def expanded(text: str, images: Sequence[PreparedImage], codec: Codec) -> str:
    """Each image's marker becomes its whole text."""
    first, *rest = text.split(marker := spelt(images[0].processor.marker, codec))
    if len(rest) != len(images):
        raise ValueError(
            f"There are {len(images)} image(s), but the prompt has {marker} {len(rest)} times. A "
            "text, or the chat template, has to write it once for each."
        )
    words = ("".join(spelt(token, codec) for token in image.layout.text) for image in images)
    return first + "".join(own + after for own, after in zip(words, rest, strict=True))
