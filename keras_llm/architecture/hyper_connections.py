"""The dials of several residual streams, which every branch mixes anew (hyper-connections)."""

from collections.abc import Iterator
from dataclasses import dataclass

from keras_llm.architecture.base import Dials
from keras_llm.architecture.block import ATTENTION, MLP
from keras_llm.architecture.norm import Norm
from keras_llm.architecture.weights import Weight, dense

# Branch name -> the block's attribute for its hyper-connection. Others read the streams whole.
CONNECTED = {ATTENTION: "attn_hyper_connection", MLP: "mlp_hyper_connection"}


@dataclass(frozen=True)
class HyperConnections(Dials):
    """A branch reads a gated mean of the streams, and each stream gains a share of its output.

    The streams start as copies of the embedding. One more such mean ends them, in the place of the
    model's last norm.

    Attributes:
        count: The streams, which lie side by side in the last axis.
        rank: The inner width of the MLP that makes the gates.
        norm: Of each stream, before it is read.
    """

    count: int
    rank: int
    norm: Norm = Norm()

    def weights(self, width: int, writes: bool) -> Iterator[Weight]:
        """Of one connection. `width` is one stream's."""
        yield from self.norm.weights("hc_norm", total := self.count * width)
        yield from dense("input_mix_weight_down", total, self.rank, adapted=False)
        yield from dense("input_mix_weight_up", self.rank, total, adapted=False)
        if writes:
            yield Weight("block_inject_weight.kernel", (total, self.count))
