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


@register
class Phi3(CausalLM):
    """Phi-3 and Phi-4."""


@register
class Olmo2(CausalLM):
    """OLMo 2."""


@register
class Olmo3(CausalLM):
    """Olmo 3."""


@register
class Granite(CausalLM):
    """Granite 3's dense models."""


@register
class GraniteMoEHybrid(CausalLM):
    """Granite 4, with or without Mamba-2 and experts."""


@register
class HyperCLOVAX(CausalLM):
    """HyperCLOVA X."""


@register
class Exaone4(CausalLM):
    """EXAONE 4."""


@register
class GLM4(CausalLM):
    """GLM-4's dense models."""


@register
class GLM4MoE(CausalLM):
    """GLM-4.5 to 4.7."""


@register
class GLM4MoELite(CausalLM):
    """GLM-4.7-Flash."""


@register
class GPTNeoX(CausalLM):
    """GPT-NeoX and Pythia."""


@register
class GPTOSS(CausalLM):
    """gpt-oss."""


@register
class Qwen2MoE(CausalLM):
    """Qwen1.5-MoE and Qwen2-MoE."""


@register
class Qwen3Next(CausalLM):
    """Qwen3-Next."""


@register
class LFM2(CausalLM):
    """LFM2's dense models."""


@register
class LFM2MoE(CausalLM):
    """LFM2's mixtures of experts."""


@register
class NemotronH(CausalLM):
    """Nemotron-H and Nemotron 3."""


@register
class Gemma3n(CausalLM):
    """Gemma 3n's text model."""


@register
class Gemma4Unified(CausalLM):
    """Gemma 4 Unified's text model."""


@register
class Llama4(CausalLM):
    """Llama 4's text model."""
