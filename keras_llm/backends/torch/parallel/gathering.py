"""FSDP on Torch. Weights are DTensors, and each process computes on plain tensors of its rows.

An operation that meets both gathers the weight, and lets go of it at once. Autograd saves the
shard, so the backward pass gathers again. Torch's `fully_shard` does the same by swapping a
module's parameters, which a Keras variable would not see.
"""

import functools
import logging
import weakref
from typing import Any

import torch
from keras import tree
from torch.distributed.tensor import DTensor, Partial
from torch.utils._python_dispatch import TorchDispatchMode  # where Torch's manual has it

from keras_llm.backends.torch.parallel.mean import Mean

aten = torch.ops.aten
# It would advise us, in every process, to merge the mesh's axes by a private method.
logging.getLogger("torch.distributed.tensor._redistribute").setLevel(logging.ERROR)
_SHARD_VIEWS = (aten.t, aten.transpose, aten.permute, aten.detach, aten.alias)


class GatherOnUse(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._averaged = weakref.WeakValueDictionary[int, torch.Tensor]()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operands = [x for arg in args for x in (arg if isinstance(arg, list | tuple) else [arg])]
        tensors = [x for x in operands if isinstance(x, torch.Tensor)]
        for tensor in tensors:
            if isinstance(tensor, torch.nn.Parameter) and tensor.requires_grad:
                self._average_gradients(tensor)
        if DTensor in types and not _works_on_shards(op, tensors):
            args = tree.map_structure(whole, args)
        result = op(*args, **kwargs or {})
        # A norm or a test of all the shards then has one value, on which Python may branch.
        return whole(result) if isinstance(result, DTensor) and not result.ndim else result

    def _average_gradients(self, weight: torch.Tensor) -> None:
        """From its first use on, so that a user's own layers are covered too."""
        if id(weight) not in self._averaged and not weight.is_meta:
            self._averaged[id(weight)] = weight
            layout = (weight.device_mesh, weight.placements) if isinstance(weight, DTensor) else ()
            weight.register_hook(functools.partial(_averaged, *layout) if layout else _mean)


def _works_on_shards(op: Any, tensors: list[torch.Tensor]) -> bool:
    """As an optimizer's operations do, and casts and transposes."""
    if op.name().startswith("aten::_foreach"):  # Keras makes replicas of the plain ones
        return True
    if op.overloadpacket.__name__.endswith("_"):  # in place
        return isinstance(tensors[0], DTensor)
    if op.is_view:
        return op.overloadpacket in _SHARD_VIEWS
    return all(isinstance(x, DTensor) or not x.ndim for x in tensors)


@torch.no_grad()
def whole(x: Any) -> Any:
    return x.full_tensor() if isinstance(x, DTensor) else x


def _mean(gradient: torch.Tensor) -> torch.Tensor:
    return Mean.apply(whole(gradient).contiguous())


def _averaged(mesh: Any, placements: Any, gradient: torch.Tensor) -> DTensor:
    """A plain gradient is of this process's rows. It is reduced and scattered as it arrives."""
    if not isinstance(gradient, DTensor):
        own = gradient.contiguous() / mesh.size()
        gradient = DTensor.from_local(own, mesh, [Partial()] * mesh.ndim)
    return gradient.redistribute(mesh, placements)
