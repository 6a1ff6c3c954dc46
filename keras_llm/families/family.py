"""What a family file declares."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from keras_llm.architecture import Architecture
from keras_llm.support.fields import Config

# Where a block has no norms on its outputs, checkpoints name the MLP's norm for what it follows.
PRE_NORM_NAMES = {"pre_feedforward_layernorm": "post_attention_layernorm"}


@dataclass(frozen=True)
class TensorNames:
    """How a family's checkpoints depart from our attribute paths.

    Attributes:
        renames: Regular expressions and their replacements, applied in order.
        prefix: Precedes every name but the head's.
        conv1d: Kernels are stored as we hold them: `[in, out]`, with fused projections whole.
        stacked_experts: A layer's experts are written as two tensors, not three per expert.
        spare: Gives a pattern for tensors that a checkpoint may hold and the model never reads.
    """

    renames: Mapping[str, str] = field(default_factory=lambda: PRE_NORM_NAMES)
    prefix: str = "model."
    conv1d: bool = False
    stacked_experts: bool = False
    spare: Callable[[Architecture, Collection[str]], list[str]] = lambda architecture, names: []


@dataclass(frozen=True)
class Family:
    """One `model_type`.

    Attributes:
        name: The class in `keras_llm`.
        model_type: As config.json has it.
        transformers_class: The class that transformers loads an exported folder with.
        defaults: The values of omitted fields.
        read: Turns a config into dials.
        tensors: The names in its checkpoints.
        wrapper: The `model_type` of multimodal checkpoints that hold it as `text_config`.
        wrapper_defaults: Defaults that differ inside such a checkpoint.
        overflows_float16: The published weights may drive activations past 65,504.
        dropout_fields: Those that one dropout rate sets.
    """

    name: str
    model_type: str
    transformers_class: str
    defaults: Mapping[str, Any]
    read: Callable[[Config], Architecture]
    tensors: TensorNames = TensorNames()
    wrapper: str | None = None
    wrapper_defaults: Mapping[str, Any] = field(default_factory=dict)
    overflows_float16: bool = False
    dropout_fields: tuple[str, ...] = ("attention_dropout", "residual_dropout")
