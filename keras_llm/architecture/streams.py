"""The dials of several residual streams, of which a block computes only one (AltUp)."""

from collections.abc import Iterator
from dataclasses import dataclass

from keras_llm.architecture.base import Dials
from keras_llm.architecture.norm import Norm
from keras_llm.architecture.weights import Weight, dense


@dataclass(frozen=True)
class Streams(Dials):
    """A block predicts every stream, runs on one, and corrects all by that one's error.

    Attributes:
        count: The streams, which lie side by side in the last axis.
        active: The one that the branches read.
        norm: Precedes the router that mixes them.
        scaled: A learned vector multiplies what the per-layer gate reads.
        limit: In training, the mixing coefficients are clipped to it.
    """

    count: int
    active: int = 0
    norm: Norm = Norm()
    scaled: bool = True
    limit: float | None = None

    def projection_weights(self, width: int) -> Iterator[Weight]:
        """The projections into the extra streams. As many merge them after the last block."""
        for index in range(self.count - 1):
            yield from dense(f"projection_{index}", width, width, adapted=False)

    def mixing_weights(self, width: int) -> Iterator[Weight]:
        """The weights with which each block predicts and corrects the streams."""
        yield Weight("correct_output_scale", (width,))
        yield Weight("correction_coefs.kernel", (self.count, self.count))
        yield Weight("prediction_coefs.kernel", (self.count, self.count**2))
        yield Weight("modality_router.kernel", (width, self.count))
        yield from self.norm.weights("router_norm", width)
