"""The one table between a tower's weights and an mmproj file's tensors, to read and to write."""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from keras_llm.architecture import Weight
from keras_llm.architecture.vision import TOWER, Tower

View = Callable[[np.ndarray], np.ndarray]
_NAMES = {
    r"^layers\.": "v.blk.",
    r"\w+_proj\.(?=\w+_proj\.)|\.linear(?=\.)": "",  # the parts of a clipped projection
    "input_layernorm": "ln1",
    "pre_feedforward_layernorm": "ln2",
    "post_attention_layernorm": "attn_post_norm",
    "post_feedforward_layernorm": "ffn_post_norm",
    r"self_attn\.o_proj": "attn_out",
    r"self_attn\.(qkv|q|k|v)(_proj)?": r"attn_\1",
    r"mlp\.(\w+)_proj": r"ffn_\1",
    r"^embeddings\.projection": "v.patch_embd",
    r"^embeddings\.position_table": "v.position_embd.weight",
    r"^embeddings\.class_embedding": "v.class_embd",
    r"^embeddings\.norm": "v.pre_ln",
    r"^projector\.norm": "v.post_ln",
    r"^projector\.std": "v.std",
    r"kernel$": "weight",
}
_QWEN = {"projector.linear_1": "mm.0", "projector.linear_2": "mm.2"}
_GEMMA = {"projector.linear_1": "mm.input_projection", "projector.merged_norm": "mm.soft_emb_norm"}
# By the file's projector type: the paths that have other names there.
OWN_NAMES: dict[str, dict[str, str]] = {
    "idefics3": {"projector.linear_1": "mm.model.fc"},
    "gemma3": _GEMMA,
    "gemma4v": _GEMMA,
    "gemma4uv": _GEMMA
    | {
        f"embeddings.{name}": f"v.patch_norm.{number}"
        for number, name in enumerate(("pixel_norm", "projected_norm", "norm"), 1)
    },
    "pixtral": {
        "projector.norm": "mm.input_norm",
        "projector.linear_1": "mm.patch_merger",
        "projector.linear_2": "mm.1",
        "projector.linear_3": "mm.2",
    },
    "llama4": {
        "projector.linear_1": "mm.model.mlp.1",
        "projector.linear_2": "mm.model.mlp.2",
        "projector.linear_3": "mm.model.fc",
    },
    "qwen2.5vl_merger": _QWEN,
    "qwen3vl_merger": _QWEN,
}


class Piece(NamedTuple):
    """A tensor is `view(weight) + added`, in this shape. A view can also be written through."""

    name: str
    shape: tuple[int, ...]
    view: View
    added: float = 0.0

    def of(self, weight: np.ndarray) -> np.ndarray:
        return self.view(weight).astype("float32").reshape(self.shape) + np.float32(self.added)

    def restore(self, tensor: np.ndarray, weight: np.ndarray) -> None:
        view = self.view(weight)
        view[...] = (tensor - np.float32(self.added)).reshape(view.shape)


def mmproj_table(tower: Tower, kind: str) -> Iterator[tuple[Weight, list[Piece]]]:
    return ((weight, list(_pieces(weight, tower, kind))) for weight in tower.weights())


def _name(path: str, tower: Tower, kind: str) -> str:
    name = path.removeprefix(f"{TOWER}.")
    for ours, theirs in OWN_NAMES[kind].items():
        name = name.replace(f"{ours}.", f"{theirs}.")
    if found := re.match(r"deepstack\.(\d+)\.(?:merged_)?(.*)", name):  # numbered by its block
        name = f"v.deepstack.{tower.deepstack[int(found[1])]}.{found[2].replace('linear_', 'fc')}"
    for pattern, replacement in _NAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


def _pieces(weight: Weight, tower: Tower, kind: str) -> Iterator[Piece]:
    name = _name(weight.path, tower, kind)
    if name == "v.patch_embd.weight":
        yield from _of_patches(name, tower)
    elif name.startswith("v.patch_norm.1"):  # with the colours first
        yield Piece(name, weight.shape, lambda x: x.reshape(-1, 3).T)
    elif name == "v.position_embd.weight" and tower.patches.positions == "axes_last":
        yield Piece(name, (2, *weight.shape[::2]), lambda x: x.swapaxes(0, 1))
    elif kind == "gemma3" and name.startswith("mm."):  # its kernel is [in, out]
        yield Piece(name, weight.shape, lambda x: x, added=float(not weight.transposed))
    elif weight.parts and kind != "qwen3vl_merger":
        start, (parent, _, leaf) = 0, weight.path.rsplit(".", 2)
        for part, width in weight.parts.items():
            own = _name(f"{parent}.{part}.{leaf}", tower, kind)
            yield _of_outputs(own, weight, slice(start, start := start + width), tower, kind)
    elif weight.transposed or name.endswith("_norm.weight"):
        yield _of_outputs(name, weight, slice(0, weight.shape[-1]), tower, kind)
    else:
        yield Piece(name, weight.shape or (1,), lambda x: x)


def _of_outputs(name: str, weight: Weight, some: slice, tower: Tower, kind: str) -> Piece:
    """Outputs come first. llama.cpp's RoPE pairs other channels of a head than ours does."""
    shape = (some.stop - some.start, *weight.shape[:-1])
    if not (re.search(r"attn_[qk][._]", name) and kind in ("pixtral", "gemma4v")):
        return Piece(name, shape, lambda x: x[..., some].T)
    attention: Any = tower.blocks[0].bodies[0]
    halves = (2, attention.head_dim // 2) if kind == "pixtral" else (2, 2, attention.head_dim // 4)
    return Piece(
        name, shape, lambda x: x[..., some].T.reshape(-1, *halves, *shape[1:]).swapaxes(1, 2)
    )


def _of_patches(name: str, tower: Tower) -> Iterator[Piece]:
    """Its colours come first, and each frame of a kernel for video is a tensor."""
    d, width = tower.patches, tower.width
    square = width, 3, d.size, d.size
    if d.layout == "channels_last":
        shape = square if tower.blocks else (width, 3 * d.size**2)
        yield Piece(name, shape, lambda x: x.T.reshape(width, -1, 3).swapaxes(1, 2))
    elif d.layout == "channels_first":
        yield Piece(name, (width, 3 * d.size**2), lambda x: x.T)
    else:

        def frame(number: int) -> View:
            return lambda x: x.T.reshape(width, 3, -1, d.size**2)[:, :, number]

        for number in range(d.frames or 1):
            yield Piece(f"{name}.{number}" if number else name, square, frame(number))
