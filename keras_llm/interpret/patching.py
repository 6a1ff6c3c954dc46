"""What a part of a model contributes, found by replacing its value."""

import functools
from typing import Any, Literal

import numpy as np
from keras import ops

from keras_llm.backends import Tensor
from keras_llm.generation.tokens import shared_length
from keras_llm.interpret.heatmap import Heatmap, by_layer, token_labels
from keras_llm.interpret.replay import tiled
from keras_llm.interpret.task import Task
from keras_llm.layers.hooks import HookContext, layer_of
from keras_llm.models import CausalLM
from keras_llm.models.introspection.traces import Trace
from keras_llm.utils.fields import Config
from keras_llm.utils.progress import if_slow

HEADS = "layers.*.attention.heads"
By = Literal["head", "position"]


def head_ablation(
    model: CausalLM, prompts: Any, answers: Any, replacement: Literal["mean", "zero"] = "mean"
) -> Heatmap:
    """Knock out each attention head in turn.

    Args:
        model: A language model.
        prompts: Texts, conversations or rows of token ids.
        answers: For each prompt, the right next token, or a pair of a right and a wrong one. The
            metric is the first's mean log-probability, or the pair's mean logit difference.
        replacement: A head's output becomes its mean over all these tokens, or zero.

    Returns:
        The metric's change, by layer and head.

    Example:
        >>> harm = keras_llm.interpret.head_ablation(model, "The river", (7, 8)).top(lowest=True)
    """
    Config({"replacement": replacement}).choice("replacement", ["mean", "zero"])
    task = Task(model, prompts, answers)
    values = model.trace(task.rows, HEADS)
    for x in values.values():
        x[:] = x[values.padding_mask].mean(0) if replacement == "mean" else 0
    changes = _sweep(task, values, "head")
    return by_layer(f"Change in {task.name} without each head", changes, "head")


def activation_patching(
    model: CausalLM, clean: Any, corrupted: Any, answers: Any, sites: str = HEADS, by: By = "head"
) -> Heatmap:
    """Run the corrupted prompts, with one part of the clean prompts' run put in each time.

    Args:
        model: A language model.
        clean: Prompts whose `answers` the model gives.
        corrupted: Their twins, each with as many tokens, that lead elsewhere.
        answers: As for `head_ablation`.
        sites: A pattern that names one site in each layer, such as `"layers.*.input"`.
        by: Replace one head at all positions, or everything at one position.

    Returns:
        The share of the metric that each part restores: 0 is the corrupted run's, and 1 the clean.

    Example:
        >>> shares = keras_llm.interpret.activation_patching(model, [5, 9], [6, 9], (7, 8)).values
    """
    task, values, gap = _contrast(model, clean, corrupted, answers, sites, by)
    return _restored(task, values, _sweep(task, values, by), gap, by)


def attribution_patching(
    model: CausalLM, clean: Any, corrupted: Any, answers: Any, sites: str = HEADS, by: By = "head"
) -> Heatmap:
    """Estimate all of `activation_patching` from one gradient (Nanda, 2023).

    Args:
        model: A language model.
        clean: As for `activation_patching`.
        corrupted: Likewise.
        answers: Likewise.
        sites: Likewise.
        by: Likewise.

    Returns:
        The first-order estimate. It is poor where a part changes much.

    Example:
        >>> shares = keras_llm.interpret.attribution_patching(model, [5, 9], [6, 9], (7, 8)).values
    """
    task, values, gap = _contrast(model, clean, corrupted, answers, sites, by)
    own = model.trace(task.rows, sites)
    slopes = model.gradients(task.rows, lambda logits: task.metrics(task.last(logits))[0], sites)
    changes = {}
    for name, slope in slopes.items():
        change = np.moveaxis((values[name] - own[name]) * slope, _axis(values, name, by), 0)
        changes[layer_of(name)] = change.reshape(len(change), -1).sum(-1)
    return _restored(task, values, changes, gap, by)


def _contrast(
    model: CausalLM, clean: Any, corrupted: Any, answers: Any, sites: str, by: By
) -> tuple[Task, Trace, float]:
    """The corrupted task, the clean values, and how much higher the clean metric is."""
    Config({"by": by}).choice("by", ["head", "position"])
    good, task = Task(model, clean, answers), Task(model, corrupted, answers)
    if not np.array_equal(good.batch.lengths, task.batch.lengths):
        lengths = f"{good.batch.lengths.tolist()} and {task.batch.lengths.tolist()}"
        raise ValueError(f"Clean and corrupted prompts need equal lengths. They have {lengths}.")
    values = model.trace(good.rows, sites)
    if len(set(map(layer_of, values)) - {None}) < len(values):
        raise ValueError(f"sites is {sites!r}, but must name at most one site in each layer.")
    shared = min(*map(shared_length, good.rows, task.rows), task.batch.lengths.min() - 1)
    good.unchanged = task.unchanged = int(shared)
    if not (gap := (good.measure() - task.measure()).item()):
        raise ValueError(f"The clean and the corrupted prompts give the same {task.name}.")
    return task, values, gap


def _axis(values: Trace, name: str, by: By) -> int:
    if by == "head" and values[name].ndim < 4:
        raise ValueError(f'{name} has no heads. Use by="position".')
    heads, tokens = (1, 2) if name in values.with_keys else (2, 1)
    return heads if by == "head" else tokens


def _patched(x: Tensor, context: HookContext, new: Tensor, by: By, indices: Any) -> Tensor:
    """`x` is a copy of the batch for each of `indices`, and perhaps only its later tokens."""
    heads, tokens = (2, 1) if context.key_positions is None else (1, 2)
    own = ops.convert_to_tensor(np.repeat(indices, new.shape[0])[:, None], "int32")
    new = ops.take(new, context.positions[0], axis=tokens)
    if context.key_positions is not None:  # a sliding window's cache has them in another order
        new = ops.take(new, ops.clip(context.key_positions[0], 0, new.shape[3] - 1), axis=3)
    new = tiled(ops.cast(new, x.dtype), len(indices))
    if by == "position":
        return ops.where(context.at(own), new, x)
    is_chosen = ops.equal(ops.arange(x.shape[heads], dtype="int32"), own)  # [rows, heads]
    return ops.where(
        is_chosen[:, None, :, None] if heads == 2 else is_chosen[..., None, None], new, x
    )


def _sweep(task: Task, values: Trace, by: By) -> dict[Any, np.ndarray]:
    """For each site and each index along an axis, the metric's change if that part is replaced."""
    changes, before, most = {}, task.measure(), task.most_copies()
    for name in if_slow(list(values), "Patching", "layer"):
        row = changes[layer_of(name)] = np.zeros(values[name].shape[_axis(values, name, by)])
        put = functools.partial(_patched, new=ops.convert_to_tensor(values[name]), by=by)
        for start in range(task.unchanged if by == "position" else 0, len(row), most):
            some = np.arange(start, min(start + most, len(row)))
            row[some] = task.measure(name, functools.partial(put, indices=some), len(some)) - before
    return changes


def _restored(task: Task, clean: Trace, changes: dict[Any, Any], gap: float, by: By) -> Heatmap:
    shares = {layer: row / gap for layer, row in changes.items()}
    tokens = token_labels(task.model, clean.token_ids[clean.lengths.argmax()])
    labels = [f"{place}: {token}" for place, token in enumerate(tokens)] if by != "head" else []
    return by_layer(f"Share of the {task.name} that each {by} restores", shares, by, labels)
