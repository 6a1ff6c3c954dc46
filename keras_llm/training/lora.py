"""LoRA: each projection of the frozen model gains a trained `x A B`."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager

import keras
import numpy as np
from keras import ops

from keras_llm.backends import Tensor, backend
from keras_llm.checkpoints.adapters import Adapter, Pair
from keras_llm.checkpoints.table import weight_table
from keras_llm.models import CausalLM
from keras_llm.parameters import lora_targets


class Adapters(keras.layers.Layer):
    """One pair for each of the checkpoint's projections, as in PEFT: three for a fused q, k, v."""

    def __init__(self, model: CausalLM, rank: int, alpha: float, seed: int) -> None:
        super().__init__(dtype="float32", name="lora")
        config, random = model._config, np.random.default_rng(seed)
        self.alpha, self.scale, self._decoder = alpha, alpha / rank, model._decoder
        targets = {weight.path for weight in lora_targets(config.architecture)}
        self.links: dict[str, list[str]] = {}  # a projection's path -> its tensors' names
        pairs = {}
        for weight, links in weight_table(config.architecture, config.family.tensors):
            if weight.path not in targets:
                continue
            self.links[weight.path.removesuffix(".kernel")] = [link.name for link in links]
            inputs = weight.shape[0]
            for link in links:
                outputs = link.shape[0 if link.transposed else 1]
                name = link.name.removesuffix("weight").replace(".", "_")
                a = self.add_weight((inputs, rank), "zeros", autocast=False, name=f"{name}a")
                b = self.add_weight((rank, outputs), "zeros", autocast=False, name=f"{name}b")
                backend.assign(a, random.uniform(-1, 1, a.shape) * inputs**-0.5)  # as PEFT starts
                pairs[link.name] = (a, b)
        self._pair = pairs.__getitem__  # Keras would track the dict's variables a second time
        self.built = True

    def weights_in(self, block: keras.Layer) -> list[keras.Variable]:
        prefix = f"layers.{self._decoder.layers.index(block)}."
        names = [n for path, each in self.links.items() if path.startswith(prefix) for n in each]
        return [variable for name in names for variable in self._pair(name)]

    def _delta(self, path: str, x: Tensor) -> Tensor:
        pairs = [[ops.cast(m, x.dtype) for m in self._pair(name)] for name in self.links[path]]
        parts = [(x @ a * self.scale) @ b for a, b in pairs]
        return ops.concatenate(parts, axis=-1) if parts[1:] else parts[0]

    @contextmanager
    def attached(self, model: CausalLM) -> Iterator[None]:
        """In here the model's own weights are frozen, and its projections add the adapters."""
        frozen = model.trainable_weights
        try:
            self._decoder.attached = self
            for variable in frozen:
                variable.trainable = False
            for path in self.links:
                self._decoder.weight(path).adapter = functools.partial(self._delta, path)
            model._forget_compiled()
            yield
        finally:
            self._decoder.attached = None
            model._forget_compiled()
            for variable in frozen:
                variable.trainable = True
            for path in self.links:
                self._decoder.weight(path).adapter = None

    def snapshot(self) -> Adapter:
        names = [name for each in self.links.values() for name in each]
        pairs = {name: [backend.to_numpy(m).T for m in self._pair(name)] for name in names}
        return {name: Pair(a, b, self.scale) for name, (a, b) in pairs.items()}
