"""gpt-oss: attention sinks, alternating windows, and biased experts with a clamped SwiGLU."""

from keras_llm.architecture import Architecture, Experts
from keras_llm.families import common
from keras_llm.families.family import PRE_NORM_NAMES, Family, TensorNames, interleaving
from keras_llm.families.rope import given_rope, read_rope, rope_settings
from keras_llm.utils.fields import Config

DEFAULTS = common.DEFAULTS | {
    "vocab_size": 201_088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150_000.0,
    "sliding_window": 128,
    "attention_bias": True,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "swiglu_limit": 7.0,
    "swiglu_alpha": 1.702,
    **dict.fromkeys(("experts_per_token", "initial_context_length")),  # they repeat other fields
}
ROPE = {"type": "yarn", "factor": 32, "truncate": False, "original_max_position_embeddings": 4096}

TENSORS = TensorNames(
    PRE_NORM_NAMES | {r"\.gate\.": ".router."},
    stacked_experts=True,
    experts_by_input=True,
    orders=lambda a: {
        "gate_up_proj": interleaving([a.first(Experts).width] * 2, a.first(Experts).width)
    },
)


def read(config: Config) -> Architecture:
    count = config.spelling("num_experts", "num_local_experts")
    clamp = config.number("swiglu_limit"), config.number("swiglu_alpha")
    experts = common.experts(config, count, "intermediate_size", clamp=clamp, bias=True)
    rope = read_rope(rope_settings(config, given_rope(config) or ROPE))
    dials = {"rope": rope, "sinks": True} | common.attention_bias(config)
    windows = common.windows(config, common.window(config), [i % 2 == 0 for i in config.layers])
    attentions = [common.attention(config, window=window, **dials) for window in windows]
    return common.decoder(config, [common.block(config, each, experts) for each in attentions])


FAMILY = Family(
    "GPTOSS", "gpt_oss", "GptOssForCausalLM", DEFAULTS, read, TENSORS, overflows_float16=True
)
