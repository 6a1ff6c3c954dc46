"""A family's preprocessing: how an image is cut into tiles, and what text stands for it."""

from __future__ import annotations

import functools
import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

Size = tuple[int, int]  # height and width, in pixels
Token = str | int  # a piece of text, or a token's id


class Tile(NamedTuple):
    """What the tower sees at once: the part of `size` at `corner`, after the image's `resizes`.

    Where that lies outside the image, it is black.
    """

    resizes: tuple[Size, ...]
    size: Size
    corner: Size = (0, 0)

    @classmethod
    def whole(cls, *resizes: Size) -> Tile:
        return cls(resizes, resizes[-1])


class Layout(NamedTuple):
    """An image's tiles, and its text, which has the image token once for each of their tokens."""

    tiles: Sequence[Tile]
    text: Sequence[Token]


@dataclass(frozen=True, eq=False)
class ImageProcessor:
    """transformers' image processor, and the part of its processor that writes an image's text.

    Attributes:
        lay_out: For an image of that height and width.
        marker: What a chat template writes for an image. The layout's text replaces it.
        image_token: The id whose vectors the tower's replace.
        levels: [256, 3]: what the tower is given for each level of each colour.
        resample: Pillow's number for the filter.
        like_torchvision: transformers resizes this family's images with that alone.
        stand_in: The id that the model looks up in the image token's place, if that is another.
        two_way: If an image's tokens attend to each other, the fields of a `ForwardContext` that
            say so: `"lookahead"` or `"window_lookahead"`, and perhaps `"lookbehind"`.
    """

    lay_out: Callable[[int, int], Layout]
    marker: Token
    image_token: int
    levels: np.ndarray
    resample: int
    like_torchvision: bool = False
    stand_in: int | None = None
    two_way: tuple[str, ...] = ()

    def prepare(self, image: Any) -> PreparedImage:
        from keras_llm.vision import files  # text alone does without Pillow

        try:
            pixels = files.decoded(content := files.snapshot(image))
            layout = self.lay_out(pixels.height, pixels.width)
        except ValueError as error:
            is_file = isinstance(image, str | os.PathLike) and os.path.isfile(image)  # noqa: PTH113
            raise (ValueError(f"{image}: {error}") if is_file else error) from None
        digest = hashlib.sha256(repr((pixels.size, layout, self.resample)).encode())
        digest.update(self.levels.tobytes() + pixels.tobytes())
        return PreparedImage(self, content, layout, digest.digest())


@dataclass(frozen=True, eq=False)
class PreparedImage:
    """An image that has been checked. Its tiles are large, so they are made when they are needed.

    Attributes:
        digest: Of its pixels, and of all that is done to them.
    """

    processor: ImageProcessor
    content: Any
    layout: Layout
    digest: bytes

    @property
    def token_count(self) -> int:
        return self.layout.text.count(self.processor.image_token)

    def tiles(self) -> Iterator[np.ndarray]:
        """Each is [H, W, 3] in 8 bits."""
        from PIL import Image

        from keras_llm.vision import files

        @functools.cache
        def resized(sizes: tuple[Size, ...]) -> Image.Image:
            if not sizes:
                return files.decoded(self.content)
            before, resample = resized(sizes[:-1]), self.processor.resample
            if not self.processor.like_torchvision:
                return before.resize(sizes[-1][::-1], resample)
            from keras_llm.vision.resizing import like_torchvision

            return Image.fromarray(like_torchvision(np.asarray(before), sizes[-1], resample))

        for resizes, (height, width), (top, left) in self.layout.tiles:
            yield np.asarray(resized(resizes).crop((left, top, left + width, top + height)))
        resized.cache_clear()
