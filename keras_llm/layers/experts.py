"""Sparse mixtures of experts."""

from typing import Any

from keras import ops

from keras_llm import migrations
from keras_llm.architecture import DenseAndExperts, Experts
from keras_llm.backends import Tensor
from keras_llm.layers.base import ACTIVATIONS, DialledLayer, built, maybe, register, split
from keras_llm.layers.context import ForwardContext, call_in
from keras_llm.layers.mlp import MLP, GatedMLP, gated
from keras_llm.layers.norm import make_norm
from keras_llm.layers.storage.products import grouped_matmul
from keras_llm.layers.storage.quantized import QuantizedMatrix


class Router(DialledLayer[Experts]):
    """Chooses `top_k` experts for each token and weighs them, in float32."""

    dials_class = Experts

    def build(self, input_shape: tuple[int, ...]) -> None:
        each = (self.dials.num_experts,)
        self.kernel = self.add_weight((input_shape[-1], *each), self.initializer(), name="kernel")
        if self.dials.groups and self.dials.selection_bias:
            self.e_score_correction_bias = self.add_weight(
                each, "zeros", "float32", trainable=False, autocast=False, name="selection_bias"
            )
        if self.dials.learned_scales:
            self.per_expert_scale = self.add_weight(each, "ones", name="per_expert_scale")
        if self.dials.bias:
            self.bias = self.add_weight(each, "zeros", name="bias")

    def call(self, x: Tensor, context: ForwardContext | None = None) -> tuple[Tensor, Tensor]:
        """[B, T, width] -> the experts [B, T, top_k] and their weights [B, T, top_k]"""
        d, context = self.dials, context or ForwardContext()
        logits = ops.matmul(ops.cast(x, "float32"), ops.cast(self.kernel, "float32"))
        logits = logits + ops.cast(self.bias, "float32") if d.bias else logits
        logits = context.site("router.logits", logits)
        scores = self.scores(logits)
        # Large logits differ where their sigmoids have all rounded to 1.
        ranked = self._in_best_groups(scores, *d.groups) if d.groups else logits
        chosen = ops.cast(ops.top_k(ranked, d.top_k)[1], "int32")
        if context.is_hooked("router.experts"):  # a kernel would read beyond the last expert
            chosen = ops.clip(context.site("router.experts", chosen), 0, d.num_experts - 1)
        weights = ops.take_along_axis(scores, chosen, axis=-1)
        if d.normalize:
            weights = weights / (ops.sum(weights, axis=-1, keepdims=True) + d.epsilon)
        if d.learned_scales:
            weights = weights * ops.take(ops.cast(self.per_expert_scale, "float32"), chosen)
        return chosen, weights * d.scale

    def scores(self, logits: Tensor) -> Tensor:
        return ops.softmax(logits) if self.dials.scoring == "softmax" else ops.sigmoid(logits)

    def _in_best_groups(self, scores: Tensor, kept: int, total: int) -> Tensor:
        """The scores, with -inf outside the groups whose two best experts score highest."""
        biased = scores
        if self.dials.selection_bias:
            biased = scores + ops.convert_to_tensor(self.e_score_correction_bias)
        if kept == total:
            return biased
        grouped = ops.reshape(biased, (-1, total, self.dials.num_experts // total))
        _, best = ops.top_k(ops.sum(ops.top_k(grouped, 2)[0], axis=-1), kept)
        is_kept = ops.any(ops.equal(best[:, None], ops.arange(total)[:, None]), axis=-1)
        masked = ops.where(is_kept[..., None], grouped, float("-inf"))
        return ops.reshape(masked, ops.shape(scores))


class ExpertStack(DialledLayer[Experts]):
    """Every expert's MLP, as two stacks of `[out, in]` kernels."""

    dials_class = Experts

    def build(self, input_shape: tuple[int, ...]) -> None:
        for name, shape in self.dials.stacks(input_shape[-1]).items():
            setattr(self, name, self.add_weight(shape, self.initializer(), name=name))
            setattr(self, f"packed_{name}", QuantizedMatrix(f"packed_{name}"))
            if self.dials.bias:
                bias = self.add_weight(shape[:2], "zeros", name=f"{name}_bias")
                setattr(self, bias.name, bias)

    def load_own_variables(self, store: Any) -> None:
        stacks = {name: getattr(self, f"packed_{name}") for name in self.dials.stacks(1)}
        if any(matrix.parts for matrix in stacks.values()):
            floats, store = migrations.split_off_float_experts(store)
            for matrix, stored in zip(stacks.values(), floats, strict=False):
                matrix.adopt(stored)
        super().load_own_variables(store)

    def _multiply(self, name: str, rows: Tensor, experts: Tensor, capacity: int | None) -> Tensor:
        if (quantized := getattr(self, f"packed_{name}")).parts:
            y = quantized.multiply(rows, experts, capacity)
        else:
            y = grouped_matmul(rows, ops.convert_to_tensor(getattr(self, name)), experts, capacity)
        if self.dials.bias:
            return y + ops.take(ops.convert_to_tensor(getattr(self, f"{name}_bias")), experts, 0)
        return y

    def _activated(self, rows: Tensor, experts: Tensor, capacity: int | None) -> Tensor:
        d = self.dials
        if not d.gated:
            return ACTIVATIONS[d.activation](self._multiply("up_proj", rows, experts, capacity))
        rows = self._multiply("gate_up_proj", rows, experts, capacity)
        if not d.clamp:
            return gated(rows, d.activation)
        (gate, up), (limit, slope) = split(rows, [d.width, d.width]), d.clamp
        gate = ops.minimum(gate, limit)
        return (ops.clip(up, -limit, limit) + 1) * gate * ops.sigmoid(slope * gate)

    def call(
        self, x: Tensor, chosen: Tensor, context: ForwardContext, weights: Tensor | None = None
    ) -> Tensor:
        """[B, T, width] and [B, T, top_k] -> [B, T, top_k, width]. Only chosen experts do any work.

        `weights` [B, T, top_k] multiply their inputs.
        """
        by_expert = ops.argsort(ops.reshape(chosen, (-1,)))
        experts = ops.take(ops.reshape(chosen, (-1,)), by_expert)
        tokens = ops.reshape(x, (-1, x.shape[-1]))
        rows = ops.take(tokens, by_expert // self.dials.top_k, axis=0)
        if weights is not None:
            rows = rows * ops.take(ops.reshape(weights, (-1, 1)), by_expert, axis=0)
        # No token chooses an expert twice, unless a hook makes it.
        is_bounded = isinstance(tokens.shape[0], int) and not context.is_hooked("router.experts")
        capacity = tokens.shape[0] if is_bounded else None

        def by_token(rows: Tensor) -> Tensor:
            unsorted = ops.take(rows, ops.argsort(by_expert), axis=0)
            return ops.reshape(unsorted, (*ops.shape(chosen), rows.shape[-1]))

        hidden = self._activated(rows, experts, capacity)
        if context.is_hooked("mlp.hidden"):
            hooked = context.site("mlp.hidden", by_token(hidden))
            hidden = ops.take(ops.reshape(hooked, (-1, hidden.shape[-1])), by_expert, axis=0)
        return by_token(self._multiply("down_proj", hidden, experts, capacity))


@register
class MixtureOfExperts(DialledLayer[Experts]):
    """A weighted sum of the few MLPs that a router picks. No token is ever dropped.

    `MixtureOfExperts(num_experts=8, top_k=2, width=512)(x)`
    """

    dials_class = Experts

    def build(self, input_shape: tuple[int, ...]) -> None:
        d, width = self.dials, input_shape[-1]
        self.gate = built(Router(**vars(d), **self.options("gate")), width)
        self.experts = built(ExpertStack(**vars(d), **self.options("experts")), d.latent or width)
        self.to_latent = self.from_latent = None
        if d.latent:
            self.to_latent = self.dense("to_latent", width, d.latent, d.dense_bias)
            self.from_latent = self.dense("from_latent", d.latent, width, d.dense_bias)
        if d.shared_width:
            kind = GatedMLP if d.gated else MLP
            shared = kind(**vars(d.shared), **self.options("shared_experts"))
            self.shared_experts = built(shared, width)
        if d.shared_gate:
            self.shared_expert_gate = self.dense("shared_expert_gate", width, 1)

    def call(
        self, x: Tensor, router_input: Tensor | None = None, context: ForwardContext | None = None
    ) -> Tensor:
        context, routed = context or ForwardContext(), x if router_input is None else router_input
        chosen, weights = call_in(context, self.gate, routed, mixes=False)
        rows = maybe(self.to_latent, x)
        if self.dials.weighs == "input":
            outputs = self.experts(
                rows, chosen, context=context, weights=ops.cast(weights, x.dtype)
            )
        else:
            outputs = self.experts(rows, chosen, context=context)
            outputs = ops.cast(outputs, "float32") * weights[..., None]
        y = maybe(self.from_latent, ops.cast(ops.sum(outputs, axis=-2), x.dtype))
        if not self.dials.shared_width:
            return y
        share = ops.sigmoid(self.shared_expert_gate(x)) if self.dials.shared_gate else 1
        return y + share * call_in(context.within("shared_"), self.shared_experts, x, mixes=False)


@register
class DenseAndSparseMLP(DialledLayer[DenseAndExperts]):
    """The sum of a gated MLP and a mixture of experts. It normalises its own input."""

    dials_class = DenseAndExperts
    normalizes_input = DenseAndExperts.normalizes_input

    def build(self, input_shape: tuple[int, ...]) -> None:
        d, width = self.dials, input_shape[-1]
        self.dense_mlp = built(GatedMLP(**vars(d.dense), **self.options("dense_mlp")), width)
        self.sparse = built(MixtureOfExperts(**vars(d.experts), **self.options("sparse")), width)
        for part in ("pre_dense", "post_dense", "pre_sparse", "post_sparse", "router"):
            name = f"{part}_norm"
            setattr(self, name, built(make_norm(d.norm, **self.options(name)), width))

    def call(self, x: Tensor, context: ForwardContext | None = None) -> Tensor:
        shared = (context or ForwardContext()).within("shared_")
        dense = call_in(shared, self.dense_mlp, self.pre_dense_norm(x), mixes=False)
        router_input = self.router_norm(x) * int(x.shape[-1]) ** -0.5
        sparse = self.sparse(self.pre_sparse_norm(x), router_input=router_input, context=context)
        return self.post_dense_norm(dense) + self.post_sparse_norm(sparse)
