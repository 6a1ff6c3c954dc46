"""The named points of the forward pass, at which a hook may read or replace a value."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

from keras import ops

from keras_llm.backends import Tensor
from keras_llm.layers.hooks import Hooks


@dataclass(kw_only=True)
class Sites:
    """This part of a `ForwardContext`.

    Attributes:
        hooks: What `site` runs.
        site_prefix: Of the sites' names, such as `"layers.3."`.
    """

    positions: Tensor | None = None
    hooks: Hooks = Hooks()  # noqa: RUF009  it is frozen
    site_prefix: str = ""

    def site(self, name: str, x: Tensor) -> Tensor:
        """Name `x` [B, T, ...], so that a hook can read or replace it. With none, this is `x`."""
        if not self.is_hooked(name):
            return x
        return self.hooks.run(self.site_prefix + name, x, positions_of(x, self.positions))

    def head_site(self, name: str, x: Tensor) -> Tensor:
        """`site`, for [B, heads, T, D]. A hook sees [B, T, heads, D]."""
        if not self.is_hooked(name):
            return x
        return ops.swapaxes(self.site(name, ops.swapaxes(x, 1, 2)), 1, 2)

    def score_site(self, mask: Tensor, key_positions: Tensor) -> Callable[..., Tensor] | None:
        """`site`, for [B, heads, T, S], where the masked keys stay `hidden`. None with no hook."""

        def site(name: str, x: Tensor, hidden: float) -> Tensor:
            new = self.hooks.run(self.site_prefix + name, x, self.positions, key_positions)
            return ops.where(mask[:, None], new, ops.cast(hidden, x.dtype))

        return site if self.hooks_scores() else None

    def hooks_scores(self) -> bool:
        return self.is_hooked("attention.scores", "attention.weights")

    def is_hooked(self, *names: str) -> bool:
        return any(self.hooks.at(self.site_prefix + name) for name in names)

    def within(self, prefix: str) -> Self:
        """For a layer whose sites would have the names of another's."""
        return replace(self, site_prefix=self.site_prefix + prefix)


def positions_of(x: Tensor, given: Tensor | None) -> Tensor:
    return ops.arange(ops.shape(x)[1], dtype="int32")[None] if given is None else given
