"""The flags that spread a model over several devices."""

import functools
from typing import Annotated, Any

import keras_llm
from keras_llm.cli.common import option_in

_KEYWORDS = {
    "data_parallel": "data",
    "fsdp": "fsdp",
    "tensor_parallel": "tensor_parallel",
    "expert_parallel": "experts",
}
_option = functools.partial(option_in, "Many devices (see docs/devices.md)")


def mesh_options(
    distribute: Annotated[
        bool, _option("Use every device. The flags below imply it.", "--distribute")
    ] = False,
    data_parallel: Annotated[
        int | None, _option("Copies of the model. Else as many as the others leave.")
    ] = None,
    fsdp: Annotated[int | None, _option("Devices that shard weights and optimizer state.")] = None,
    tensor_parallel: Annotated[int | None, _option("Devices that split each product.")] = None,
    expert_parallel: Annotated[int | None, _option("Devices that divide the experts.")] = None,
) -> None:
    """Those of each command that can use several."""


def take_mesh(options: dict[str, Any]) -> None:
    """Remove these flags from a command's options, and act on them."""
    given = {keyword: options.pop(flag) for flag, keyword in _KEYWORDS.items()}
    sizes = {keyword: size for keyword, size in given.items() if size is not None}
    if options.pop("distribute") or set(sizes.values()) - {1}:
        keras_llm.distribute(**sizes)
