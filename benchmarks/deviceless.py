"""Compiles for a GPU that is not there. It needs JAX's CUDA plugin, and no driver.

`python -m benchmarks.deviceless` shows what XLA makes of one block of Qwen3-8B.
"""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Callable
from typing import Any

import jax
import keras

from benchmarks.pretend import pretending
from benchmarks.report import Table
from keras_llm.backends.devices import Device
from keras_llm.backends.kernel_calls import in_step
from keras_llm.generation.cache.layout import BLOCK
from keras_llm.layers.context import ForwardContext
from keras_llm.models.generation.generators import generator_for

# Name, compute capability, multiprocessors, bytes a second, and bytes of shared memory.
GPUS = {
    "t4": ("Tesla T4", (7, 5), 40, 320 * 10**9, 65_536),
    "h100": ("NVIDIA H100 80GB HBM3", (9, 0), 132, 3350 * 10**9, 232_448),
}
_DTYPES = {"h100": "bfloat16", "t4": "float16"}
_TARGET = """
gpu_device_info {{
  cuda_compute_capability {{ major: {1[0]} minor: {1[1]} }}
  core_count: {2} memory_bandwidth: {3} device_memory_size: 80000000000 l2_cache_size: 50000000
  shared_memory_per_block: 49152 shared_memory_per_block_optin: {4} shared_memory_per_core: {4}
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  registers_per_core_limit: 65536 registers_per_block_limit: 65536 fpus_per_core: 128
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  clock_rate_ghz: 1.9
}}
platform_name: "CUDA" dnn_version_info {{ major: 9 minor: 19 }} device_description_str: "{0}"
"""


def absent_gpus(gpu: str, count: int = 1) -> list[Any]:
    from jax.experimental import topologies

    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"  # or the plugin looks for a driver
    described = {"target_config": _TARGET.format(*GPUS[gpu]), "topology": f"1x1x{count}"}
    return topologies.get_topology_desc(gpu, "cuda", **described).devices


def compile_for(gpu: str, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    name, (generation, _), *_ = GPUS[gpu]
    mesh = jax.sharding.Mesh(absent_gpus(gpu), "all")
    place = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=place), arguments
    )
    with (
        pretending(Device("gpu", name, generation, generation >= 8)),
        jax.sharding.use_abstract_mesh(mesh.abstract_mesh),
    ):
        return jax.jit(function, **options).lower(*shapes).compile()


def compile_step(gpu: str, model: Any, rows: int, length: int, slots: int = 1024) -> Any:
    engine = generator_for(model).engine

    def step(values: list[Any], state: Any, *inputs: Any) -> Any:
        token = in_step.set(True)
        try:
            with keras.StatelessScope(list(zip(engine.variables, values, strict=True))):
                state, hidden = engine._chunk(state, *inputs, None)
                return state, engine.decoder.logits(hidden[:, -1:], ForwardContext())
        finally:
            in_step.reset(token)

    shaped = jax.ShapeDtypeStruct
    state, kinds = [{} for _ in engine.layout.layers], engine.layout.kinds
    for kind in kinds:
        for (layer, name), (shape, dtype) in kind.arrays.items():
            state[layer][name] = shaped((rows * slots // BLOCK, *shape), dtype)
    sizes = (rows, length), (rows,), (rows,), (len(kinds), rows, slots // BLOCK)
    inputs = [shaped(size, "int32") for size in sizes]
    del model._generators  # a block that was traced for one device must not serve another
    return compile_for(gpu, step, engine.variables, state, *inputs, donate_argnums=1)


def kernels_in(compiled: Any) -> int:
    entry = compiled.as_text().partition("\nENTRY")[2]
    return len(re.findall(r" (fusion|custom-call|copy|sort)\(", entry))


def main() -> None:
    from keras_llm.architecture.quantization import choose_quantization
    from keras_llm.families import presets, read_config
    from keras_llm.models import Qwen3
    from keras_llm.models.building import zero_weights

    fields = presets.preset("qwen3-8b") | {"num_hidden_layers": 1}
    caption = "One block and the head of Qwen3-8B: scratch memory in MB, and kernels launched."
    table = Table("deviceless", caption, ["", "One token", "256 tokens"])
    for format, (gpu, dtype) in itertools.product((None, "q4_0"), _DTYPES.items()):
        with zero_weights(format and choose_quantization(read_config(fields).architecture, format)):
            model = Qwen3(**fields, dtype=dtype)
        steps = [compile_step(gpu, model, 1, length) for length in (1, 256)]
        sizes = [step.memory_analysis().temp_size_in_bytes / 1e6 for step in steps]
        cells = [f"{size:.1f}, {kernels_in(s)}" for size, s in zip(sizes, steps, strict=True)]
        table.rows.append([f"{GPUS[gpu][0]}, {format or dtype}", *cells])
    print(table.markdown())


if __name__ == "__main__":
    main()
