"""The layers of a decoder. Each works alone in a functional model, and saves with it."""

from keras_llm.architecture import Branch, Norm, Rope
from keras_llm.layers import patches
from keras_llm.layers.attention import GroupedQueryAttention
from keras_llm.layers.base import ACTIVATIONS, DialledLayer
from keras_llm.layers.block import DecoderBlock
from keras_llm.layers.context import ForwardContext
from keras_llm.layers.experts import MixtureOfExperts
from keras_llm.layers.latent_attention import LatentAttention
from keras_llm.layers.mlp import MLP, GatedMLP
from keras_llm.layers.norm import LayerNorm, RMSNorm
from keras_llm.layers.recurrent.convolution import GatedConvolution
from keras_llm.layers.recurrent.delta_net import GatedDeltaNet
from keras_llm.layers.recurrent.mamba import Mamba2
from keras_llm.layers.rotary import RotaryEmbedding

__all__ = [
    "MLP",
    "Branch",
    "DecoderBlock",
    "DialledLayer",
    "ForwardContext",
    "GatedConvolution",
    "GatedDeltaNet",
    "GatedMLP",
    "GroupedQueryAttention",
    "LatentAttention",
    "LayerNorm",
    "Mamba2",
    "MixtureOfExperts",
    "Norm",
    "RMSNorm",
    "Rope",
    "RotaryEmbedding",
]

patches.remember_our_code(ACTIVATIONS)
