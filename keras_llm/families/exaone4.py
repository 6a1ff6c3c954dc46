"""EXAONE 4: norms after the branches, QK-Norm, and beside windows global layers without RoPE."""

from keras_llm.architecture import Architecture, Block
from keras_llm.architecture.block import sequential_stages
from keras_llm.families import common
from keras_llm.families.family import Family, TensorNames
from keras_llm.utils.fields import Config

DEFAULTS = common.DEFAULTS | {
    "vocab_size": 102_400,
    "intermediate_size": 16_384,
    "num_key_value_heads": 32,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
    "sliding_window": 4096,
    "sliding_window_pattern": 4,
    "eos_token_id": 2,
}


def _slides(config: Config, index: int) -> bool:
    pattern = config.get("sliding_window_pattern")
    if isinstance(pattern, str) and pattern and set(pattern) <= {"L", "G"}:  # local and global
        return pattern[index % len(pattern)] == "L"
    return (index + 1) % config.count("sliding_window_pattern") > 0


def read(config: Config) -> Architecture:
    size, norm, blocks = common.window(config), common.norm(config), []
    by_pattern = size and config.get("layer_types") is None
    sliding = [bool(by_pattern) and _slides(config, index) for index in config.layers]
    for window in common.windows(config, size, sliding):
        rope = common.rope(config)
        attention = common.attention(
            config, window=window, rope=rope if window == size else None, qk_norm=norm
        )
        blocks.append(
            Block(sequential_stages(attention, common.mlp(config), before=None, after=norm))
        )
    return common.decoder(config, blocks)


FAMILY = Family("Exaone4", "exaone4", "Exaone4ForCausalLM", DEFAULTS, read, TensorNames({}))
