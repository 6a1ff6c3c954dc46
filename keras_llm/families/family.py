"""What a family file declares."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from keras_llm.architecture import Architecture
from keras_llm.utils.fields import Config

# Where a block has no norms on its outputs, checkpoints name the MLP's norm for what it follows.
PRE_NORM_NAMES = {"pre_feedforward_layernorm": "post_attention_layernorm"}


@dataclass(frozen=True)
class TensorNames:
    """How a family's checkpoints depart from our attribute paths.

    Attributes:
        renames: Regular expressions and their replacements, applied in order. Parts of a fused
            projection that come to have one name are one tensor.
        prefix: Precedes every name but the head's.
        conv1d: Kernels are stored as we hold them: `[in, out]`, with fused projections whole.
        stacked_experts: A layer's experts are written as two tensors, not three per expert.
        spare: Gives a pattern for tensors that a checkpoint may hold and the model never reads.
        experts_by_input: Those stacks are `[experts, in, out]`.
        orders: Gives a permutation of the outputs, for each tensor whose name holds the key.
        head: The name of the output head.
        module_prefix: What an adapter has for `prefix`, if transformers renames that on loading.
        constants: Gives the tensors that checkpoints hold, but which follow from the config.
    """

    renames: Mapping[str, str] = field(default_factory=lambda: PRE_NORM_NAMES)
    prefix: str = "model."
    conv1d: bool = False
    stacked_experts: bool = False
    spare: Callable[[Architecture, Collection[str]], list[str]] = lambda architecture, names: []
    experts_by_input: bool = False
    orders: Callable[[Architecture], Mapping[str, np.ndarray]] = lambda architecture: {}
    head: str = "lm_head.weight"
    module_prefix: str | None = None
    constants: Callable[[Architecture], Mapping[str, np.ndarray]] = lambda architecture: {}


def interleaving(widths: Iterable[int], groups: int) -> np.ndarray:
    """The permutation that interleaves parts of these widths: qqkkvv -> qkvqkv for 2 groups."""
    parts = np.split(np.arange(sum(widths := list(widths))), np.cumsum(widths)[:-1])
    return np.hstack([part.reshape(groups, -1) for part in parts]).ravel()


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

    @property
    def transformers_stem(self) -> str:
        """How its other classes' names begin, such as the one for classification."""
        stem = self.transformers_class.removesuffix("ForCausalLM").removesuffix("LMHeadModel")
        return f"{stem}Text" if self.model_type.endswith("_text") else stem
