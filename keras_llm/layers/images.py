"""How the tower's features enter the text model."""

from dataclasses import dataclass

from keras import ops

from keras_llm.backends import Tensor


@dataclass(kw_only=True)
class ImageFields:
    """This part of a `ForwardContext`. For text all are None.

    Attributes:
        image_features: [B, T, ...], from the tower, for the tokens that `is_image` [B, T] marks.
        rope_positions: [B, T, axes], if RoPE takes an image's rows and columns (M-RoPE).
        lookahead: [B, T]: how many later tokens each may see, within an image.
        window_lookahead: Likewise, but only in the layers that have a sliding window.
        lookbehind: [B, T]: how many earlier ones it sees, even past a window.
    """

    image_features: Tensor | None = None
    is_image: Tensor | None = None
    rope_positions: Tensor | None = None
    lookahead: Tensor | None = None
    window_lookahead: Tensor | None = None
    lookbehind: Tensor | None = None

    def ahead(self, window: int | None) -> Tensor | None:
        """The lookahead of a layer with that window."""
        return self.window_lookahead if window and self.lookahead is None else self.lookahead


def with_images(x: Tensor, context: ImageFields) -> Tensor:
    """The embeddings, with an image's in the places of its tokens."""
    if context.image_features is None:
        return x
    features = ops.cast(context.image_features[..., : x.shape[-1]], x.dtype)
    return ops.where(ops.cast(context.is_image, "bool")[..., None], features, x)


def with_deepstack(x: Tensor, context: ImageFields, index: int, width: int) -> Tensor:
    """Qwen3-VL adds further features to the outputs of its first blocks. For text they are 0."""
    start, features = (index + 1) * width, context.image_features
    if features is None or features.shape[-1] <= start:
        return x
    return x + ops.cast(features[..., start : start + width], x.dtype)
