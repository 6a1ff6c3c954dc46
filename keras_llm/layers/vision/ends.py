"""The two ends of a tower: from pixels to vectors, and from those to the text model's tokens."""

from keras import ops

from keras_llm.architecture.vision import Merger, Patches
from keras_llm.backends import Tensor
from keras_llm.layers.base import ACTIVATIONS, DialledLayer, maybe
from keras_llm.layers.norm import add_norm


class PatchEmbedding(DialledLayer[Patches]):
    """[B, N, pixels] -> [B, N, width]. A convolution whose stride is its size is one projection."""

    dials_class = Patches

    def __init__(self, width: int, **kwargs: object) -> None:
        super().__init__(**kwargs)
        self.width = width

    def build(self, input_shape: tuple[int, ...]) -> None:
        d, pixels, width = self.dials, input_shape[-1], self.width
        self.pixel_norm = add_norm(self, "pixel_norm", d.pixel_norm, pixels)
        self.projection = self.dense("projection", pixels, width, d.bias)
        self.projected_norm = add_norm(self, "projected_norm", d.projected_norm, width)
        if d.positions != "none":
            shape = (*d.table_shape, width)
            self.position_table = self.add_weight(shape, self.initializer(), name="position_table")
        if d.class_token:
            self.class_embedding = self.add_weight((width,), self.initializer(), name="class")
        self.norm = add_norm(self, "norm", d.norm, width)

    def call(
        self, pixels: Tensor, table_rows: Tensor | None = None, table_shares: Tensor = None
    ) -> Tensor:
        """A patch's learned position is a sum of `table_rows` [B, N, k], by their shares."""
        d = self.dials
        x = maybe(self.pixel_norm, 2 * pixels - 1 if d.centred else pixels)
        x = maybe(self.projected_norm, self.projection(x))
        if table_rows is not None:
            if d.class_token:  # which has the table's last row
                x = ops.where(table_rows == d.side**2, ops.cast(self.class_embedding, x.dtype), x)
            table = ops.reshape(ops.cast(self.position_table, x.dtype), (-1, self.width))
            rows = ops.take(table, table_rows, axis=0)
            x = x + ops.sum(rows * table_shares[..., None], axis=2)
        return maybe(self.norm, x)


class Projector(DialledLayer[Merger]):
    """[B, N, width] -> [B, N / size², the text model's width]"""

    dials_class = Merger

    def build(self, input_shape: tuple[int, ...]) -> None:
        d, width = self.dials, self.dials.merged_width(input_shape[-1])
        self.norm = add_norm(self, "norm", d.norm, input_shape[-1])
        if d.standardize:
            self.std_bias = self.add_weight((width,), "zeros", trainable=False, name="std_bias")
            self.std_scale = self.add_weight((width,), "ones", trainable=False, name="std_scale")
        self.merged_norm = add_norm(self, "merged_norm", d.merged_norm, width)
        for number, layer in enumerate(d.layers, 1):
            name = f"linear_{number}"
            setattr(self, name, self.dense(name, width, layer.width, layer.bias))
            width = layer.width

    def call(self, x: Tensor) -> Tensor:
        d, (batch, length, width) = self.dials, x.shape
        tokens = length // d.size**2
        squares = ops.reshape(maybe(self.norm, x), (batch, tokens, d.size**2, width))
        if d.merge == "average":  # in float32, because Gemma 4's would overflow float16
            x = ops.mean(ops.cast(squares, "float32"), axis=2)
        else:
            squares = ops.swapaxes(squares, 2, 3) if d.merge == "interleave" else squares
            x = ops.reshape(squares, (batch, tokens, d.size**2 * width))
        x = x if d.scale == 1 else x * d.scale
        if d.standardize:
            x = (x - ops.cast(self.std_bias, x.dtype)) * ops.cast(self.std_scale, x.dtype)
        x = maybe(self.merged_norm, x)
        for number, layer in enumerate(d.layers, 1):
            x = getattr(self, f"linear_{number}")(x)
            x = ACTIVATIONS[layer.activation](x) if layer.activation else x
        return x
