"""The dials of a decoder. A family sets them, and each kind declares what follows from them."""

from keras_llm.architecture.attention import Attention
from keras_llm.architecture.base import Activation, Body, Dials, Kept
from keras_llm.architecture.block import Block, Branch
from keras_llm.architecture.convolution import ShortConv
from keras_llm.architecture.decoder import Architecture
from keras_llm.architecture.delta_net import DeltaNet
from keras_llm.architecture.experts import DenseAndExperts, Experts
from keras_llm.architecture.hyper_connections import HyperConnections
from keras_llm.architecture.indexed_attention import IndexedAttention, Indexer
from keras_llm.architecture.latent import Latent
from keras_llm.architecture.mamba import StateSpace
from keras_llm.architecture.mlp import Bypass, FeedForward, GatedFeedForward
from keras_llm.architecture.ngrams import NGrams
from keras_llm.architecture.norm import Norm
from keras_llm.architecture.per_layer import PerLayerInputs
from keras_llm.architecture.rope import Rope
from keras_llm.architecture.streams import Streams
from keras_llm.architecture.weights import Weight, dense

__all__ = [
    "Activation",
    "Architecture",
    "Attention",
    "Block",
    "Body",
    "Branch",
    "Bypass",
    "DeltaNet",
    "DenseAndExperts",
    "Dials",
    "Experts",
    "FeedForward",
    "GatedFeedForward",
    "HyperConnections",
    "IndexedAttention",
    "Indexer",
    "Kept",
    "Latent",
    "NGrams",
    "Norm",
    "PerLayerInputs",
    "Rope",
    "ShortConv",
    "StateSpace",
    "Streams",
    "Weight",
    "dense",
]
