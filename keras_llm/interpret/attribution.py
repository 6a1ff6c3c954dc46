"""What each head and each MLP writes straight into the logits."""

from typing import Any

import numpy as np
from keras import ops

from keras_llm.architecture import Branch
from keras_llm.backends import backend
from keras_llm.interpret.heatmap import Heatmap
from keras_llm.interpret.task import Task
from keras_llm.layers.variants.block import site_name
from keras_llm.models import CausalLM
from keras_llm.models.decoder import Decoder, decoder_of
from keras_llm.models.introspection.traces import Trace


def direct_logit_attribution(model: CausalLM, prompts: Any, answers: Any) -> Heatmap:
    """Split the answers' logits among the parts that add to the residual stream.

    The final norm's scale is held fixed, which makes the logits a sum. The embedding and the biases
    have the rest of it, and a soft cap comes after it.

    Args:
        model: A language model.
        prompts: Texts, conversations or rows of token ids.
        answers: For each prompt, the right next token, or a pair of a right and a wrong one.

    Returns:
        By layer, the mean logit or logit difference that is due to each head, and to each other
        branch, such as `"mlp"`.

    Example:
        >>> best = keras_llm.interpret.direct_logit_attribution(model, "The river", (7, 8)).top()
    """
    task, decoder = Task(model, prompts, answers), decoder_of(model)
    if decoder.architecture.streams:
        raise ValueError("This model mixes several streams, so its logits are no sum of parts.")
    trace = model.trace(task.rows, "layers.**{output,heads}")
    final, scale = trace.last(f"layers.{len(decoder.layers) - 1}.output"), 1.0
    rows: list[dict[Any, float]] = []
    with decoder.on_its_device(), backend.no_gradients():
        for index, block in reversed([*enumerate(decoder.layers)]):
            scale *= backend.to_numpy(block.layer_scalar).item() if block.output_scalar else 1
            rows.insert(0, {})
            for branch in reversed([branch for stage in block.stages for branch in stage]):
                scale *= branch.stream_scale
                labels, parts = _parts(block, branch, trace, f"layers.{index}.")
                parts = _through(decoder.norm, scale * parts, final)
                rows[0] |= zip(labels, _mean_logits(decoder, parts, task.answers), strict=True)
    columns = sorted({label for row in rows for label in row}, key=lambda x: (type(x) is str, x))
    values = np.array([[row.get(label, np.nan) for label in columns] for row in rows], "float32")
    what = "logit difference" if task.answers.shape[1] == 2 else "logit"
    return Heatmap(
        f"Direct effect on the {what}", values, {"layer": range(len(rows)), "head": columns}
    )


def _parts(block: Any, branch: Branch, trace: Trace, prefix: str) -> tuple[list[Any], np.ndarray]:
    """What a branch adds at the last token, [B, parts, width], with the parts' labels."""
    name = site_name(block, branch)
    whole = trace.last(f"{prefix}{name}.output")
    labels, parts = [name], whole[:, None]
    if name == "attention" and f"{prefix}attention.heads" in trace:
        heads, project = trace.last(f"{prefix}attention.heads"), block.self_attn.o_proj
        labels = [*range(count := heads.shape[1])]
        alone = (np.eye(count)[..., None] * heads[:, None]).reshape(len(heads), count, -1)
        parts = _call(project, alone) - _call(project, 0 * alone)
    after = getattr(block, [*branch.norms][1])
    return labels, branch.scale * (_through(after, parts, whole) if after else parts)


def _through(norm: Any, parts: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """A norm of each part [B, parts, width], with the scale that it has for the `whole`."""

    def size(x: np.ndarray) -> np.ndarray:
        x = x - x.mean(-1, keepdims=True) if norm.dials.kind == "layer" else x
        return np.sqrt(np.square(x).mean(-1, keepdims=True) + norm.dials.epsilon)

    return (_call(norm, parts) - _call(norm, 0 * parts)) * size(parts) / size(whole[:, None])


def _mean_logits(decoder: Decoder, parts: np.ndarray, answers: np.ndarray) -> np.ndarray:
    logits = _call(decoder.lm_head.project, parts) * decoder.architecture.logit_scale
    chosen = np.take_along_axis(logits, answers[:, None], axis=-1)
    return (chosen[..., 0] - chosen[..., 1:].sum(-1)).mean(0)


def _call(layer: Any, x: np.ndarray) -> np.ndarray:
    return backend.to_numpy(ops.cast(layer(ops.convert_to_tensor(x, "float32")), "float32"))
