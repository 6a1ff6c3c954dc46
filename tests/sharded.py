"""Jobs that must give the same on any mesh, and how to launch them on one."""

import json
import math
import os
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import keras
import numpy as np

import keras_llm
from helpers import PROSE, TPU, checkpoint, fresh_model, pretending, run
from keras_llm.backends import backend
from keras_llm.checkpoints.tensors import Stored
from keras_llm.models.distribution import parts_of_batch
from keras_llm.training.output import state_writer

# The replies differ in length, so the devices have unequal numbers of targets.
DATA = [{"prompt": "say", "completion": "ab " * (1 + 5 * (i % 3))} for i in range(12)]
PAIRS = [{"prompt": "say", "chosen": row["completion"], "rejected": "no"} for row in DATA]
RUN = {"steps": 3, "batch_size": 4, "learning_rate": 0.001, "validation_fraction": 0.25}
RUN |= {"verbose": False}


def share(variables):
    """Of their numbers, what one device holds."""

    def held(value):
        if hasattr(value, "addressable_shards"):
            return value.addressable_shards[0].data
        return value.to_local() if hasattr(value, "to_local") else value

    own = sum(math.prod(held(variable.value).shape) for variable in variables)
    return own / sum(math.prod(variable.shape) for variable in variables)


def losses_of(model):
    return {"losses": model.history.history["loss"] + model.history.history["val_loss"]}


def finetune(folder, family="qwen3_moe", stop_at=None, kill_at=None, **options):
    found = {}

    class Watch(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs):
            if batch == stop_at:
                self.model.stop_training = True
            if batch == kill_at and not backend.is_first_process():
                os.kill(os.getpid(), signal.SIGKILL)

        def on_train_end(self, logs):
            base = [w for w in self.model.weights if "lora" not in w.path]
            found["shares"] = [share(base), share(self.model.optimizer.variables)]
            gradients = [getattr(w.value, "grad", None) for w in self.model.trainable_weights]
            held = (getattr(g, "to_local", g.detach)().numel() for g in gradients if g is not None)
            found["shares"].append(sum(held) / self.model.count_params())

    model = fresh_model(family, dtype="float32")
    keras_llm.finetune(model, DATA, folder, callbacks=[Watch()], **RUN | options)
    return found | losses_of(model)


def pretrain(folder, **options):
    config = json.loads((checkpoint("qwen3") / "config.json").read_text())
    options |= RUN | {"context": 16, "tokenizer": fresh_model("qwen3").tokenizer}
    return losses_of(keras_llm.pretrain(config, [PROSE] * 8, **options))


def dpo(folder):
    return losses_of(keras_llm.dpo(fresh_model("qwen3"), PAIRS, **RUN))


def evaluate(folder):
    found = keras_llm.evaluate(fresh_model("qwen3_moe"), [PROSE], context=32, verbose=False)
    return {"losses": [found.bits_per_byte]}


def generate(folder, family="qwen3_moe"):
    model, prompts = fresh_model(family), [[7], [9, 8, 7, 9, 8]]
    ids = model.generate_ids(prompts, max_new_tokens=12, draft="ngram")
    return {"ids": ids, "drawn": model.generate_ids(prompts, max_new_tokens=4, temperature=2.0)}


def save(folder):
    model = fresh_model("qwen3_moe")
    model.save_pretrained(folder)
    model.save(folder.with_suffix(".keras"))
    return {}


class Batches(keras.utils.PyDataset):
    """Keras deals whole batches to the processes."""

    def __len__(self):
        return 2

    def __getitem__(self, index):
        tokens = np.random.default_rng(index).integers(96, size=(4, 5), dtype="int32")
        return tokens, np.stack([tokens % 2, tokens % 3], -1).astype("float32")


def fit(folder):
    """Plain Keras, with a layer of the user's own. One update has both batches."""
    head = keras.layers.Dense(2, kernel_initializer=keras.initializers.Constant(0.1))
    model = keras.Sequential([fresh_model("qwen3"), head])
    passes = 2 if parts_of_batch() == 1 else None
    model.compile(keras.optimizers.SGD(1e-3, gradient_accumulation_steps=passes), "mse")
    model.fit(Batches(), epochs=2, shuffle=False, verbose=0)
    return {"losses": [*map(float, backend.to_numpy(head.bias) * 100)]}


def load(folder):
    """The bytes that are read of the stacked experts."""
    sizes, read_rows = [], Stored.read_rows

    def counted(tensor, start, stop):
        sizes.append((stop - start) * tensor.shape[-1] * (".experts." in tensor.name))
        return read_rows(tensor, start, stop)

    Stored.read_rows = counted
    stacks = [w for w in fresh_model("qwen3_moe").weights if "/experts/" in w.path]
    Stored.read_rows = read_rows
    return {"read": sum(sizes) / sum(math.prod(stack.shape) for stack in stacks)}


def as_on_a_tpu(folder, **options):
    with pretending(TPU):
        return finetune(folder, **options)


def without_shared_disk(folder, **options):
    state_writer._is_shared, state_writer.FILE_BYTES = lambda folder: False, 2**16
    return finetune(folder, **options)


def work(folder, jobs):
    """`jobs` has a function's name and its options, for each name of a result."""
    return {name: globals()[job](folder / name, **options) for name, (job, options) in jobs.items()}


def launch(folder, mesh, jobs, processes):
    """The processes, once they have ended. One JAX process has four devices."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        host, port = probe.getsockname()

    def start(rank):
        own = {"JAX_NUM_CPU_DEVICES": 4}
        if keras.config.backend() == "torch":
            own = {"MASTER_ADDR": host, "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
            own |= {"WORLD_SIZE": processes, "RANK": rank, "OMP_NUM_THREADS": 1}
        elif processes > 1:
            own = {"JAX_COORDINATOR_BIND_ADDRESS": f"{host}:{port}"}
            own["KERAS_DISTRIBUTION_JOB_ADDRESSES"] = f"{host}:{port}"
            own["KERAS_DISTRIBUTION_NUM_PROCESSES"] = processes
            own["KERAS_DISTRIBUTION_PROCESS_ID"] = rank
        given = json.dumps([str(folder), mesh, jobs])
        own["PYTHONPATH"] = Path(__file__).parents[1]
        return run(__file__, given, **{name: str(value) for name, value in own.items()})

    with ThreadPoolExecutor(processes) as pool:
        return list(pool.map(start, range(processes)))


def on_mesh(folder, mesh, jobs, devices=4):
    """What every process finds. Four devices are one process on JAX, and two are two."""
    processes = 1 if devices == 4 and keras.config.backend() == "jax" else devices
    ended = launch(folder, mesh, jobs, processes)
    assert not any(one.returncode for one in ended), "\n".join(one.stderr[-3000:] for one in ended)
    return [json.loads(one.stdout.splitlines()[-1]) for one in ended]


if __name__ == "__main__":
    folder, mesh, jobs = json.loads(sys.argv[1])
    keras_llm.distribute(**mesh)
    print(json.dumps(work(Path(folder), jobs)))
