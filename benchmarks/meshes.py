"""The memory that `inspect --train` gives a mesh, against XLA's analysis of the compiled step.

XLA compiles for H100s that are not there, which needs JAX's CUDA plugin. Nothing is allocated.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras_llm
from benchmarks.report import Table

# The model, the memory of a device, the batch's rows and their length.
CASES = [
    ("qwen3-8b", "80GB", 8, 2048),
    ("qwen3-8b", "80GB", 8, 8192),
    ("qwen3-8b", "80GB", 4, 4096),
    ("qwen3-8b", "24GB", 8, 2048),
    ("qwen3-32b", "80GB", 8, 2048),
    ("qwen3-32b", "141GB", 16, 4096),
]


def memory(options: Namespace, scratch: Path) -> Iterator[Table]:
    caption = "Full training in mixed bfloat16 on 8 devices: the mesh proposed, and GiB on each."
    table = Table("meshes", caption, ["", "Proposal", "Estimate", "XLA", "Error"])
    for name, room, rows, length in CASES:
        sizes = {"devices": 8, "memory": room, "batch_size": rows, "context": length}
        plan = keras_llm.inspect(name, train=True, **sizes).training_plans["full"]
        case = json.dumps([name, plan.mesh, plan.remat, rows, length])
        command, chosen = [sys.executable, "-m", __name__, case], {"KERAS_BACKEND": "jax"}
        xla = int(subprocess.check_output(command, env=os.environ | chosen))
        figures = [f"{size / 2**30:.1f}" for size in (plan.memory.total, xla)]
        error = f"{plan.memory.total / xla - 1:+.0%}"
        table.rows.append([f"{name}, {room}, {rows} x {length}", plan.flags, *figures, error])
    yield table


def compiled_bytes(
    fields: dict[str, Any], mesh: dict[str, int], remat: bool, rows: int, length: int
) -> int:
    """Of one device, in the step that `finetune` would run."""
    import jax
    import keras

    from benchmarks.deviceless import absent_gpus
    from benchmarks.pretend import Device, backend, pretending
    from keras_llm.models.distribution import Sharded
    from keras_llm.training.run import compiled_step
    from keras_llm.training.settings import read_settings

    distribution = Sharded(mesh, absent_gpus("h100", 8))
    backend.begin_sharding(mesh)
    given = {"steps": 1, "batch_size": rows, "learning_rate": 1, "weight_decay": 0.1}
    settings, made = read_settings(given | {"remat": remat}, {}, length), []

    def build() -> None:
        made.append(compiled_step(keras_llm.Qwen3(**fields, dtype="mixed_bfloat16"), settings))

    def abstract(shape: tuple[int, ...], dtype: str, layout: Any) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=layout.backend_layout)

    with distribution.scope(), pretending(Device("gpu", "H100", 9)):
        jax.eval_shape(build)
        (step,) = made
        groups = step.trainable_variables, step.non_trainable_variables
        state = tuple(
            [abstract(v.shape, v.dtype, distribution.get_variable_layout(v)) for v in group]
            for group in (*groups, step.optimizer.variables, step.metrics_variables)
        )
        dtypes = {"tokens": "int32", "targets": "int32", "weights": "float32", "real": "float32"}
        shapes = {name: ((rows, length), dtype) for name, dtype in dtypes.items()}
        shapes["seed"] = (rows,), "int32"
        batch = {k: abstract(*v, distribution.get_data_layout(v[0])) for k, v in shapes.items()}
        kept = None, keras.tree.map_structure(lambda x: x.sharding, state)  # as Keras jits it
        lowered = jax.jit(step.train_step, donate_argnums=0, out_shardings=kept).lower(
            state, (batch,)
        )
    analysis = lowered.compile().memory_analysis()
    return analysis.argument_size_in_bytes + analysis.temp_size_in_bytes


if __name__ == "__main__":
    from keras_llm.families.presets import preset

    name, *case = json.loads(sys.argv[1])
    print(compiled_bytes(preset(name), *case))
