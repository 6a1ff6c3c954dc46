"""What a run minimises: a function of the targets' log-probabilities, and of the batch.

Every array has an entry for each target, [rows, length]. A batch's `weights` are 0 where nothing is
learned, and over the passes of a step their sums average 1.
"""

from dataclasses import dataclass
from typing import ClassVar

from keras import ops

from keras_llm.backends import Tensor

Batch = dict[str, Tensor]


@dataclass(frozen=True)
class Objective:
    """Plain cross-entropy. A call gives the loss, and then the other `metrics`."""

    temperature: float = 1.0
    metrics: ClassVar[tuple[str, ...]] = ("loss",)
    drops_out: ClassVar[bool] = True

    def __call__(self, logprobs: Tensor, batch: Batch) -> list[Tensor]:
        return [-ops.sum(logprobs * batch["weights"])]


@dataclass(frozen=True)
class DpoLoss(Objective):
    """DPO (Rafailov et al., 2023).

    `pairs` numbers each target's pair, and `signs` are 1 in a chosen reply and -1 in a rejected
    one. A reply's `reference` entries add up to its log-probability under the starting model.
    """

    beta: float = 0.1
    count: int = 8  # of pairs in a pass
    metrics = ("loss", "accuracy", "margin")
    drops_out = False

    def __call__(self, logprobs: Tensor, batch: Batch) -> list[Tensor]:
        owners = ops.one_hot(batch["pairs"], self.count)
        gains = self.beta * batch["signs"] * (logprobs - batch["reference"])
        margins, shares = (
            ops.sum(x[..., None] * owners, (0, 1)) for x in (gains, batch["weights"])
        )
        each = -ops.log_sigmoid(margins), ops.cast(margins > 0, "float32"), margins
        return [ops.sum(values * shares) for values in each]


@dataclass(frozen=True)
class GrpoLoss(Objective):
    """GRPO (Shao et al., 2024), averaged over a step's tokens.

    Replies are learned from once, by the weights that drew them. So `ratio` is 1 and needs no
    clipping: only its gradient counts.
    """

    beta: float = 0.0

    def __call__(self, logprobs: Tensor, batch: Batch) -> list[Tensor]:
        ratio = ops.exp(logprobs - ops.stop_gradient(logprobs))
        losses = -ratio * batch["advantages"]
        if self.beta:
            gap = ops.where(batch["weights"] > 0, batch["reference"] - logprobs, 0.0)
            losses = losses + self.beta * ratio * (ops.exp(gap) - gap - 1)
        return [ops.sum(losses * batch["weights"])]
