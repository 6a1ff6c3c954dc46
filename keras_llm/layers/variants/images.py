"""How the tower's features enter the text model."""

from keras import ops

from keras_llm.backends import Tensor
from keras_llm.layers.context import ForwardContext


def with_images(x: Tensor, context: ForwardContext) -> Tensor:
    """The embeddings, with an image's in the places of its tokens."""
    if context.image_features is None:
        return x
    features = ops.cast(context.image_features[..., : x.shape[-1]], x.dtype)
    return ops.where(ops.cast(context.is_image, "bool")[..., None], features, x)


def with_deepstack(x: Tensor, context: ForwardContext, index: int, width: int) -> Tensor:
    """Qwen3-VL adds further features to the outputs of its first blocks. For text they are 0."""
    start, features = (index + 1) * width, context.image_features
    if features is None or features.shape[-1] <= start:
        return x
    return x + ops.cast(features[..., start : start + width], x.dtype)
