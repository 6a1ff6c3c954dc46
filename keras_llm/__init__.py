"""Open language models in Keras 3, with transformers' numbers on JAX, Torch and TensorFlow."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from keras_llm.support import startup

if TYPE_CHECKING:
    from keras_llm import layers
    from keras_llm.export.exporter import export_onnx
    from keras_llm.generation.transcripts import Completion
    from keras_llm.models import (
        GLM4,
        GPT2,
        GPTOSS,
        LFM2,
        CausalLM,
        Classifier,
        DeepSeekV3,
        Embedder,
        Exaone4,
        Gemma,
        Gemma2,
        Gemma3,
        Gemma3n,
        Gemma4,
        Gemma4Unified,
        GLM4MoE,
        GLM4MoELite,
        GPTNeoX,
        Granite,
        GraniteMoEHybrid,
        HyperCLOVAX,
        LFM2MoE,
        Llama,
        Llama4,
        Ministral3,
        Mistral,
        Mixtral,
        NemotronH,
        Olmo2,
        Olmo3,
        Phi3,
        Qwen2,
        Qwen2MoE,
        Qwen3,
        Qwen3_5,
        Qwen3MoE,
        Qwen3Next,
        SmolLM3,
        from_pretrained,
        register_family,
    )
    from keras_llm.models.distribution import distribute, layout_map
    from keras_llm.sizing.inspection import inspect
    from keras_llm.sizing.picking import pick
    from keras_llm.text import Tokenizer
    from keras_llm.training.evaluation import evaluate
    from keras_llm.training.pretraining import pretrain
    from keras_llm.training.tokenizer import train_tokenizer
    from keras_llm.training.tuning import dpo, finetune, grpo

__version__ = "0.1.0"

__all__ = [
    "GLM4",
    "GPT2",
    "GPTOSS",
    "LFM2",
    "CausalLM",
    "Classifier",
    "Completion",
    "DeepSeekV3",
    "Embedder",
    "Exaone4",
    "GLM4MoE",
    "GLM4MoELite",
    "GPTNeoX",
    "Gemma",
    "Gemma2",
    "Gemma3",
    "Gemma3n",
    "Gemma4",
    "Gemma4Unified",
    "Granite",
    "GraniteMoEHybrid",
    "HyperCLOVAX",
    "LFM2MoE",
    "Llama",
    "Llama4",
    "Ministral3",
    "Mistral",
    "Mixtral",
    "NemotronH",
    "Olmo2",
    "Olmo3",
    "Phi3",
    "Qwen2",
    "Qwen2MoE",
    "Qwen3",
    "Qwen3MoE",
    "Qwen3Next",
    "Qwen3_5",
    "SmolLM3",
    "Tokenizer",
    "distribute",
    "dpo",
    "evaluate",
    "export_onnx",
    "finetune",
    "from_pretrained",
    "grpo",
    "inspect",
    "layers",
    "layout_map",
    "pick",
    "pretrain",
    "register_family",
    "train_tokenizer",
]

_HOMES = {
    "Completion": "keras_llm.generation.transcripts",
    "Tokenizer": "keras_llm.text",
    "distribute": "keras_llm.models.distribution",
    "layout_map": "keras_llm.models.distribution",
    "export_onnx": "keras_llm.export.exporter",
    "evaluate": "keras_llm.training.evaluation",
    **dict.fromkeys(("finetune", "dpo", "grpo"), "keras_llm.training.tuning"),
    "pretrain": "keras_llm.training.pretraining",
    "train_tokenizer": "keras_llm.training.tokenizer",
    "inspect": "keras_llm.sizing.inspection",
    "pick": "keras_llm.sizing.picking",
}


def __getattr__(name: str) -> Any:
    # Keras and its backend take seconds to import, so they wait until a name needs them.
    if name == "layers":
        return importlib.import_module("keras_llm.layers")
    if name in __all__:
        return getattr(importlib.import_module(_HOMES.get(name, "keras_llm.models")), name)
    raise AttributeError(f"module 'keras_llm' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


startup.prepare_keras(
    [name for name in __all__ if name[0].isupper() and name not in (*_HOMES, "CausalLM")]
)
