"""From a config.json to its family and `Architecture`. Nothing here imports Keras."""

from __future__ import annotations

import importlib
import pkgutil
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from keras_llm.architecture import Architecture
from keras_llm.families import generation_fields
from keras_llm.families.family import Family, TensorNames
from keras_llm.families.vision import VISION_FAMILIES
from keras_llm.families.vision.config import VisionConfig
from keras_llm.utils.fields import Config

# A file of this folder adds a family by defining it.
FAMILIES = {
    value.model_type: value
    for module in pkgutil.iter_modules(__path__, f"{__name__}.")
    if not module.name.endswith((".presets", ".tiny"))
    for value in vars(importlib.import_module(module.name)).values()
    if isinstance(value, Family)
}

# Fields that describe the file, the tokens, the training run or another head: not the logits.
_NOT_ARCHITECTURE = re.compile(
    r"_.*|.*_token_id|.*_version|summary_.*|unsloth_.*|mtp(_.*)?|output_.*|model_type|architectures"
    r"|auto_map|(torch_)?dtype|quantization(_config)?|transformers\.js_config|is_llama_config"
    r"|use_cache|cache_implementation|return_dict|pretraining_tp|gradient_checkpointing"
    r"|tokenizer_class|task_specific_params|id2label|label2id|num_labels|problem_type|chunk_size_feed_forward"
    r"|is_decoder|classifier_dropout|num_logits_to_keep"
    r"|router_aux_loss_coef|num_nextn_predict_layers|num_mtp_layers|transformers_weights"
    # transformers 4 wrote these into every nested config.
    r"|torchscript|use_bfloat16|tf_legacy_loss|pruned_heads|tie_encoder_decoder|finetuning_task"
    r"|add_cross_attention|cross_attention_hidden_size|prefix|return_dict_in_generate"
    r"|num_beam_groups|diversity_penalty|remove_invalid_values"
    + "".join(f"|{name}" for name in generation_fields.ALL)
)
# What a multimodal config says at its top level about the text model too.
_OUTER_FIELDS = re.compile(
    r"tie_word_embeddings|(bos|eos|pad)_token_id|(torch_)?dtype|quantization(_config)?"
    r"|id2label|label2id|problem_type"
)


@dataclass(frozen=True)
class ModelConfig:
    """A config that has been read.

    Attributes:
        family: Whose it is.
        fields: The text model's fields, as they were given.
        architecture: The dials that they set.
        unknown: Fields that the family does not have.
        outer: If they are the `text_config` of a multimodal model, the fields beside that.
    """

    family: Family
    fields: dict[str, Any]
    architecture: Architecture
    unknown: tuple[str, ...]
    outer: dict[str, Any]

    def vision(self) -> VisionConfig | None:
        """None if it has no tower, or one that no file of `families/vision` describes."""
        if self.outer.get("model_type") not in VISION_FAMILIES or not self.outer.get(
            "vision_config"
        ):
            return None
        return VisionConfig(self.outer, Config(self.fields, self.family.defaults))

    def without_head(self) -> ModelConfig:
        return replace(self, architecture=replace(self.architecture, headless=True))

    def untied(self) -> ModelConfig:
        spellings = {"tie_word_embeddings", *self.fields.keys() & {"tie_embedding"}}
        return replace(read_config(self.fields | dict.fromkeys(spellings, False)), outer=self.outer)

    def get(self, name: str) -> Any:
        return self.fields.get(name, self.family.defaults.get(name))


def read_config(fields: Mapping[str, Any]) -> ModelConfig:
    """Read a config.json's content; of a multimodal one, the text model."""
    outer_type = fields.get("model_type")
    if not (is_multimodal(outer_type) or any(outer_type == name for name in FAMILIES)):
        _import_plugins()
    fields, outer = _parted(dict(fields)) if is_multimodal(outer_type) else (dict(fields), {})
    model_type = fields.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        problem = "is missing" if model_type is None else f"{model_type!r} is not supported"
        raise ValueError(f"model_type {problem}. The supported ones are {', '.join(FAMILIES)}.")
    family = FAMILIES[model_type]
    config = Config(fields, family.defaults)
    config.choice("is_causal", [True, None])
    config.choice("is_encoder_decoder", [False, None])
    config.token_ids("eos_token_id")
    architecture = family.read(config)
    if "per_layer_config" in config.unread():
        config.choice("per_layer_config", [None, {}])
    unknown = tuple(name for name in config.unread() if not _NOT_ARCHITECTURE.fullmatch(name))
    return ModelConfig(family, fields, architecture, unknown, outer)


def _import_plugins() -> None:
    """An installed package may name a module that calls `register_family`."""
    from importlib import metadata  # slow to import

    for entry in metadata.entry_points(group="keras_llm.families"):
        entry.load()


def is_multimodal(model_type: Any) -> bool:
    return model_type in [*VISION_FAMILIES, *(f.wrapper for f in FAMILIES.values() if f.wrapper)]


def _parted(fields: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The text model's fields, and those beside its `text_config`."""
    if (model_type := fields["model_type"]) in VISION_FAMILIES:
        fields = VISION_FAMILIES[model_type].nested(fields)
    inner = next((f for f in FAMILIES.values() if f.wrapper == model_type), None)
    defaults = {"model_type": inner.model_type, **inner.wrapper_defaults} if inner else {}
    text = Config(fields).section("text_config")
    if not text:
        raise ValueError(f"text_config is missing, and model_type {model_type!r} needs it.")
    outer = {k: v for k, v in fields.items() if _OUTER_FIELDS.fullmatch(k) and v is not None}
    ends = [text.get("eos_token_id"), outer.get("eos_token_id")]
    if None not in ends and ends[0] != ends[1]:  # the text's first, which Qwen4's n-grams read
        listed = [end for own in ends for end in (own if isinstance(own, list) else [own])]
        outer["eos_token_id"] = [end for i, end in enumerate(listed) if end not in listed[:i]]
    return defaults | text | outer, {k: v for k, v in fields.items() if k != "text_config"}


__all__ = ["Config", "Family", "TensorNames"]  # what a family file needs, with `common`
