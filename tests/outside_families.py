"""Families as a user adds them: two that transformers has, and one with a new kind of layer."""

from dataclasses import dataclass

from keras import ops

import keras_llm
from keras_llm.architecture import Block, Body, Branch, Kept, Rope, Weight, dense
from keras_llm.families import Family, TensorNames, common

DEFAULTS = common.DEFAULTS | {"max_position_embeddings": 2048, "eos_token_id": 2}


def read_granite(config):
    """Its branches are scaled."""
    norm, scale = common.norm(config), config.number("residual_multiplier")
    attention = common.attention(config, scale=config.number("attention_multiplier"))
    stages = [
        [Branch("self_attn", attention, norm, scale=scale)],
        [Branch("mlp", common.mlp(config), norm, scale=scale)],
    ]
    config.choice("logits_scaling", [1, None])
    blocks = [Block(stages) for _ in config.layers]
    return common.decoder(config, blocks, embedding_scale=config.number("embedding_multiplier"))


def read_stablelm(config):
    """Its branches are parallel, and share a norm."""
    config.choice("use_parallel_residual", [True])
    norm = keras_llm.layers.Norm(config.number("layer_norm_eps"), kind="layer")
    attention = common.attention(config, rope=Rope(fraction=0.25))
    stage = [Branch("self_attn", attention, norm), Branch("mlp", common.mlp(config), "self_attn")]
    return common.decoder(config, [Block([stage]) for _ in config.layers], norm=norm)


@dataclass(frozen=True)
class TokenShift(Body):
    """Mixes each token with the one before it."""

    width: int

    mixes_tokens = True

    def weights(self, width):
        yield Weight("mix", (width,))
        yield from dense("out_proj", width, width)

    def cache(self):
        return {"recent": Kept((1, self.width), "shifted")}


class ShiftLayer(keras_llm.layers.DialledLayer):
    dials_class = TokenShift

    def build(self, input_shape):
        self.mix = self.add_weight(input_shape[-1:], "ones", name="mix")
        self.out_proj = self.dense("out_proj", input_shape[-1], input_shape[-1])

    def call(self, x, positions=None, cache=None):
        both = ops.pad(x, [(0, 0), (1, 0), (0, 0)]) if cache is None else cache.slide("recent", x)
        return self.out_proj(x + self.mix * both[:, :-1])


def read_shifty(config):
    """Two branches of a block keep caches, and the norms follow them."""
    norm, shift = common.norm(config), TokenShift(config.count("hidden_size"))
    mixers = [
        Branch("self_attn", common.attention(config), after=norm),
        Branch("shift", shift, after=norm),
    ]
    stages = [mixers, [Branch("mlp", common.mlp(config), after=norm)]]
    return common.decoder(config, [Block(stages) for _ in config.layers])


Granite = keras_llm.register_family(
    Family("MyGranite", "granite", "GraniteForCausalLM", DEFAULTS, read_granite)
)
StableLM = keras_llm.register_family(
    Family("MyStableLM", "stablelm", "StableLmForCausalLM", DEFAULTS, read_stablelm)
)
Shifty = keras_llm.register_family(
    Family("Shifty", "shifty", "ShiftyForCausalLM", DEFAULTS, read_shifty, TensorNames({})),
    [ShiftLayer],
)
