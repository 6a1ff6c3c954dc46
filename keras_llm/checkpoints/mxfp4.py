"""Experts in MXFP4, as gpt-oss stores them: two tensors in the place of `[experts, in, out]`."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from keras_llm.architecture.parameters import weights
from keras_llm.checkpoints.table import Link
from keras_llm.checkpoints.tensors import Stored, quantization_method
from keras_llm.families import ModelConfig
from keras_llm.packing import GROUP, MXFP4, Packed, Part

BLOCKS, SCALES = "_blocks", "_scales"
_NOT_A_NUMBER = 255


@dataclass(frozen=True)
class Mxfp4(Stored):
    """It has the shape of the floats that it stands for."""

    blocks: Stored
    scales: Stored

    def read_packed(self, link: Link, expert: int) -> Packed:
        outputs, groups = self.scales.shape[1:]
        first, last = expert * outputs, (expert + 1) * outputs
        scales = self.scales.read_rows(first, last)
        if (scales == _NOT_A_NUMBER).any():
            raise ValueError(f"{self.scales.name} in {self.file} has NaN. The weights are damaged.")
        # Their bytes pair neighbours, and ours pair j with j + 16.
        pairs = self.blocks.read_rows(first * groups, last * groups)
        nibbles = np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(-1, 2, GROUP // 2)
        codes = (nibbles[:, 0] | nibbles[:, 1] << 4).reshape(outputs, -1)
        return Packed(link.in_our_order(codes, 0), link.in_our_order(scales, 0))


def join_pairs(tensors: dict[str, Stored]) -> dict[str, Stored]:
    joined = dict(tensors)
    for name in [name.removesuffix(BLOCKS) for name in tensors if name.endswith(BLOCKS)]:
        blocks, scales = joined.pop(name + BLOCKS), joined.pop(name + SCALES, None)
        if not scales or {blocks.dtype, scales.dtype} != {"U8"} or len(scales.shape) != 3:
            raise ValueError(
                f"{blocks.name} in {blocks.file} needs {name}{SCALES} beside it, with three axes, "
                "and both in uint8."
            )
        if blocks.shape != (*scales.shape, GROUP // 2):
            raise ValueError(
                f"{blocks.name} in {blocks.file} has the shape {list(blocks.shape)}, but its "
                f"scales call for {[*scales.shape, GROUP // 2]}."
            )
        experts, outputs, groups = scales.shape
        shape = (experts, groups * GROUP, outputs)
        joined[name] = Mxfp4(
            blocks.name, blocks.file, blocks.offset, shape, "MXFP4", blocks, scales
        )
    return joined


def as_tensors(link: Link, packed: Packed) -> dict[str, np.ndarray]:
    assert packed.scales is not None
    blocks = np.empty((*packed.scales.shape, GROUP // 2), "uint8")
    for expert, codes in enumerate(packed.codes.reshape(blocks.shape)):
        nibbles = np.concatenate([codes & 15, codes >> 4], axis=-1)
        blocks[expert] = link.in_their_order(nibbles[..., ::2] | nibbles[..., 1::2] << 4, 0)
    return {link.name + BLOCKS: blocks, link.name + SCALES: link.in_their_order(packed.scales, 1)}


def declared_packing(config: ModelConfig) -> dict[str, tuple[Part, ...]]:
    """What the config alone says is in MXFP4."""
    if quantization_method(config) != MXFP4.name:
        return {}
    stacks = (weight for weight in weights(config.architecture) if weight.role == "experts")
    return {weight.path: (Part(MXFP4, weight.shape[1]),) for weight in stacks}
