"""Where checkpoints keep their layer for multi-token prediction (MTP).

It is a further block. Before it, `eh_proj` joins a token's vector and the hidden state that chose
that token, each after a norm. After it come another norm and the model's head.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar

from keras_llm.architecture import Attention, Latent
from keras_llm.families import ModelConfig

Tensor = TypeVar("Tensor")
JOINING = ("enorm.weight", "hnorm.weight", "eh_proj.weight")
# In order. {n} is the number of the model's blocks, and {norm} the name of its last norm.
_RENAMES = {
    r"^(layers|blk)\.{n}\.": r"mtp.\1.0.",  # DeepSeek's, GLM's and GGUF's
    r"^mtp\.fc\.": "mtp.eh_proj.",  # Qwen's
    r"^mtp\.pre_fc_norm_(e|h)(mbedding|idden)\.": r"mtp.\1norm.",
    r"^mtp\..*\.(enorm|hnorm|eh_proj)\.": r"mtp.\1.",
    r"^mtp\.(norm|.*\.(shared_head.norm|final_layernorm))\.": "mtp.{norm}.",
}


def mtp_tensors(tensors: Mapping[str, Tensor], blocks: int, norm: str) -> dict[str, Tensor]:
    """Its tensors, named as if it were the only block. Empty if there is none."""
    if not any(".eh_proj." in name or name == "mtp.fc.weight" for name in tensors):
        return {}
    found = {}
    for name, tensor in tensors.items():
        for pattern, replacement in _RENAMES.items():
            name = re.sub(pattern.format(n=blocks), replacement.format(norm=norm), name)
        if name.startswith("mtp."):
            found[name.removeprefix("mtp.")] = tensor
    return found if found.keys() >= {*JOINING} else {}


def mtp_config(config: ModelConfig) -> ModelConfig:
    """Its block is like the last that attends. Nemotron-H has a block of its own for the MLP."""
    blocks = config.architecture.blocks
    own = [b for b in blocks if isinstance(b.bodies[0], Attention | Latent)][-1:]
    if not any(block.bodies[1:] for block in own):
        own += [block for block in blocks if not block.bodies[0].mixes_tokens][-1:]
    # It shares the model's embedding and head.
    architecture = replace(config.architecture, blocks=tuple(own), vocab_size=1, tied=True)
    return replace(config, architecture=architecture)
