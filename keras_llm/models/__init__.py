"""A class for each family. What tells them apart is in `keras_llm.families`."""

from keras_llm.layers.base import register
from keras_llm.models.causal_lm import CausalLM
from keras_llm.models.classifier import Classifier
from keras_llm.models.embedder import Embedder
from keras_llm.models.registry import register_family

__all__ = ["CausalLM", "Classifier", "Embedder", "register_family"]

from_pretrained = CausalLM.from_pretrained


@register
class GPT2(CausalLM):
    """GPT-2 and DistilGPT-2."""


@register
class Llama(CausalLM):
    """Llama 2 to 3.3, and SmolLM2."""


@register
class SmolLM3(CausalLM):
    """SmolLM3."""


@register
class Mistral(CausalLM):
    """Mistral, and the text model of Mistral Small 3."""


@register
class Mixtral(CausalLM):
    """Mixtral."""


@register
class Ministral3(CausalLM):
    """Ministral 3, alone or as the text model of a `mistral3` checkpoint."""


@register
class Qwen2(CausalLM):
    """Qwen2 and Qwen2.5."""


@register
class Qwen3(CausalLM):
    """Qwen3's dense models."""


@register
class Qwen3MoE(CausalLM):
    """Qwen3's mixtures of experts."""


@register
class Qwen3_5(CausalLM):
    """Qwen3.5's text model, dense or, given `num_experts`, a mixture of experts."""


@register
class Gemma(CausalLM):
    """The first Gemma."""


@register
class Gemma2(CausalLM):
    """Gemma 2."""


@register
class Gemma3(CausalLM):
    """Gemma 3's text model."""


@register
class Gemma4(CausalLM):
    """Gemma 4's text model."""


@register
class DeepSeekV3(CausalLM):
    """DeepSeek-V3 and R1."""
