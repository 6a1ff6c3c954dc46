"""Where a prompt's images lie among its tokens, and what the text model has to know of them."""

from __future__ import annotations

from collections.abc import Generator, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from keras_llm.architecture.vision import Tower
from keras_llm.vision.processor import PreparedImage

Features = Mapping[bytes, np.ndarray]  # each image's [tokens, feature width], by its digest
Fields = dict[str, np.ndarray]  # of a `ForwardContext`
FIELDS = (
    "image_features",
    "is_image",
    "rope_positions",
    "lookahead",
    "window_lookahead",
    "lookbehind",
)


class Encoder(Protocol):
    """A `models.vision.encoder.ImageEncoder`."""

    dials: Tower

    def steps(self, image: PreparedImage) -> Generator[None, None, np.ndarray]: ...
    def encode(self, image: PreparedImage) -> np.ndarray: ...
    def revision(self) -> object: ...
    def digest(self) -> bytes: ...


class Placed(NamedTuple):
    """An image, and the positions of its tokens. Other tokens may lie between those."""

    image: PreparedImage
    places: np.ndarray

    @property
    def span(self) -> range:
        return range(self.places[0], self.places[-1] + 1)


class PromptImages:
    """`token_ids` hold the image token once for each token of the `images`, in their order.

    Args:
        has_axes: The model has M-RoPE.

    Attributes:
        token_ids: With the family's stand-in, if it has one, for the image token.
        rope_shift: What M-RoPE adds to the positions after the last image. None without that.
    """

    def __init__(
        self,
        token_ids: Sequence[int],
        images: Sequence[PreparedImage],
        encoder: Encoder,
        has_axes: bool,
    ) -> None:
        self.encoder, self._processor = encoder, images[0].processor
        self.token_ids = np.array(token_ids, "int32")
        places = np.flatnonzero(self.token_ids == self._processor.image_token)
        ends = np.cumsum([image.token_count for image in images])
        if len(places) != ends[-1]:
            raise ValueError(
                f"The ids hold the image token ({self._processor.image_token}) {len(places)} "
                f"times, but the {len(images)} image(s) have {ends[-1]} tokens."
            )
        if self._processor.stand_in is not None:
            self.token_ids[places] = self._processor.stand_in
        self.placed = [*map(Placed, images, np.split(places, ends[:-1]))]
        self.end = self.placed[-1].span.stop
        self._axes = self._rope_positions() if has_axes else None
        self.rope_shift = None if self._axes is None else int(self._axes.max()) + 1 - self.end
        self._revision = encoder.revision()

    def _rope_positions(self) -> np.ndarray:
        """[end, 3]: time, row and column. Text has the same in each, and goes on from the most."""
        parts, at, done = [], 0, 0
        for own in self.placed:
            parts.append(at + np.arange(own.span.start - done)[:, None].repeat(3, axis=1))
            grid = np.array(own.image.layout.tiles[0].size) // self.encoder.dials.token_size
            parts.append(at + len(parts[-1]) + np.indices((1, *grid)).reshape(3, -1).T)
            at, done = parts[-1].max() + 1, own.span.stop
        return np.concatenate(parts)

    def within(self, start: int, stop: int) -> list[Placed]:
        return [own for own in self.placed if own.span.start < stop and start < own.span.stop]

    def two_way_span(self, stop: int) -> range | None:
        """The two-way image span that a prefill chunk ending at `stop` would split."""
        split = self.within(stop, stop) if self._processor.two_way else []
        return split[0].span if split else None

    def fields(self, start: int, stop: int, features: Features | None = None) -> Fields:
        """For those tokens, each [stop - start, ...]. What they do not need is left out.

        Without `features` the images are encoded now. If those are empty, the result has none.
        """
        fields, positions = Fields(), np.arange(start, stop)
        if self._axes is not None and stop > self.placed[0].span.start:
            axes = (positions + (self.rope_shift or 0))[:, None].repeat(3, axis=1)
            axes[positions < self.end] = self._axes[start:stop]
            fields["rope_positions"] = axes.astype("int32")
        if not (placed := self.within(start, stop)):
            return fields
        vectors = np.zeros((stop - start, self.encoder.dials.feature_width), "float32")
        is_image, ahead, behind = np.zeros((3, stop - start), "int32")
        for image, places in placed:
            here = (start <= places) & (places < stop)
            is_image[at := places[here] - start] = 1
            if features != {}:
                own = features[image.digest] if features else self.encoder.encode(image)
                vectors[at] = own[here]
            ahead[at], behind[at] = places[-1] - places[here], places[here] - places[0]
        fields |= {"is_image": is_image} | ({} if features == {} else {"image_features": vectors})
        return fields | {n: ahead if "ahead" in n else behind for n in self._processor.two_way}

    def digest(self, start: int, stop: int) -> bytes:
        """Of what shapes those tokens besides their ids, for the prompt cache."""
        digests = b"".join(own.image.digest for own in self.within(start, stop))
        return digests and self.encoder.digest() + digests

    def keys(self) -> set[tuple[int, bytes, object]]:
        return {(own.span.start, own.image.digest, self._revision) for own in self.placed}


def first_difference(first: PromptImages | None, second: PromptImages | None, most: int) -> int:
    """Where the first image begins that two prompts do not share, if that is before `most`."""
    ours, theirs = (images.keys() if images else set() for images in (first, second))
    return min([most, *(start for start, *_ in ours ^ theirs)])


def stacked(rows: Sequence[Fields], length: int) -> Fields:
    """A batch of rows' fields, padded on the right. A row that lacks one is plain text."""
    batch = Fields()
    for index, fields in enumerate(rows):
        for name, array in fields.items():
            if name not in batch:
                batch[name] = np.zeros((len(rows), length, *array.shape[1:]), array.dtype)
                batch[name][:] = np.arange(length)[:, None] if name == "rope_positions" else 0
            batch[name][index, : len(array)] = array
    return batch


class TokenIds(list[int]):
    """A prompt's ids, with its images."""

    images: PromptImages | None = None


def images_of(ids: object) -> PromptImages | None:
    return ids.images if isinstance(ids, TokenIds) else None


def fields_of(rows: Sequence[Sequence[int]], length: int) -> Fields:
    """`stacked`, for rows of which some are `TokenIds`."""
    each = [(images_of(row), len(row)) for row in rows]
    return stacked([images.fields(0, size) if images else {} for images, size in each], length)
