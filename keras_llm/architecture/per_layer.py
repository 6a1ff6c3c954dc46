"""The dials of the embeddings that each block gets beside the residual stream."""

from collections.abc import Iterator
from dataclasses import dataclass

from keras_llm.architecture.base import Activation, Dials
from keras_llm.architecture.norm import Norm
from keras_llm.architecture.weights import Weight, dense


@dataclass(frozen=True)
class PerLayerInputs(Dials):
    """A second, narrow embedding of each token for every block."""

    vocab_size: int
    width: int
    activation: Activation = "gelu_tanh"
    norm: Norm = Norm()

    def embedding_weights(self, width: int, blocks: int) -> Iterator[Weight]:
        shape = (self.vocab_size, blocks * self.width)
        yield Weight("embed_tokens_per_layer.table.embeddings", shape, role="embedding")
        yield from dense("per_layer_model_projection", width, shape[1], adapted=False)
        yield from self.norm.weights("per_layer_projection_norm", self.width)

    def gate_weights(self, width: int) -> Iterator[Weight]:
        """The weights with which each block gates its per-layer embedding."""
        yield from dense("per_layer_input_gate", width, self.width, adapted=False)
        yield from dense("per_layer_projection", self.width, width, adapted=False)
        yield from self.norm.weights("post_per_layer_input_norm", width)
