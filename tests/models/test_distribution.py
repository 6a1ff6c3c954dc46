"""Several devices and several processes give what one gives."""

import json
import math
import socket
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest

import keras_llm
from helpers import assert_close, checkpoint, fresh_model, run, shared_model, tensors_of, thorough
from tiny import CONFIGS, FIXTURES, write_checkpoint

pytestmark = pytest.mark.slow
on_jax = pytest.mark.only_on("jax")

# The replies differ in length, so the devices have unequal numbers of targets.
DATA = [{"prompt": "say", "completion": "ab " * (1 + 5 * (i % 3))} for i in range(12)]
RUN = {"steps": 3, "batch_size": 4, "learning_rate": 0.01, "validation_fraction": 0.25}
RUN |= {"balancing": 0, "verbose": False}
PROMPTS = [[7], [9, 8, 7]]
SCRIPT = """
import json, sys, keras_llm, keras
folder, tokenizer, output, mesh, data, settings, prompts = json.loads(sys.argv[1])
keras_llm.distribute(**mesh)
model = keras_llm.from_pretrained(folder)
model.tokenizer = keras_llm.Tokenizer.from_folder(tokenizer)
found = {"ids": model.generate_ids(prompts, max_new_tokens=5)}
if mesh:
    held = sum(w.value.addressable_shards[0].data.size for w in model.weights)
    found["share"] = held / model.count_params()
found |= keras_llm.finetune(model, data, output, **settings).history.history
model.save(output + "/model.keras")
print(json.dumps(found))
"""


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    return keras_llm.finetune(fresh_model("qwen3_moe"), DATA, folder, **RUN), folder


def arguments(output, mesh, **options):
    places = map(str, (checkpoint("qwen3_moe"), FIXTURES / "tokenizer", output))
    return json.dumps([*places, mesh, DATA, RUN | options, PROMPTS])


def assert_same_as_alone(result, output, alone, mesh):
    assert result.returncode == 0, result.stderr
    model, folder = alone
    found = json.JSONDecoder().raw_decode(result.stdout, result.stdout.index('{"ids"'))[0]
    assert found["ids"] == shared_model("qwen3_moe").generate_ids(PROMPTS, max_new_tokens=5)
    assert found.get("share", 1) < 1 / math.prod(mesh.values()) + 0.05
    for name in ("loss", "val_loss"):
        assert_close(found[name], model.history.history[name], 1e-5)
    for name, tensor in tensors_of(folder).items():
        assert_close(tensors_of(output)[name], tensor, 1e-3)
    saved = keras_llm.from_pretrained(output / "model.keras")
    for a, b in zip(saved.weights, keras_llm.from_pretrained(output).weights, strict=True):
        assert np.array_equal(a, b)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@on_jax
@pytest.mark.parametrize(
    "mesh", [thorough({"tensor_parallel": 2}), {"tensor_parallel": 2, "fsdp": 2}], ids=str
)
def test_four_devices(alone, mesh, tmp_path):
    result = run("-c", SCRIPT, arguments(tmp_path, mesh), JAX_NUM_CPU_DEVICES="4")
    assert_same_as_alone(result, tmp_path, alone, mesh)


@on_jax
@pytest.mark.parametrize("mesh", [{}, {"tensor_parallel": 2}, {"fsdp": 2}], ids=str)
@pytest.mark.thorough
def test_two_jax_processes(alone, mesh, tmp_path):
    address = f"127.0.0.1:{free_port()}"

    def launch(rank):
        return run(
            *("-c", SCRIPT, arguments(tmp_path, mesh)),
            KERAS_DISTRIBUTION_JOB_ADDRESSES=address,
            KERAS_DISTRIBUTION_NUM_PROCESSES="2",
            KERAS_DISTRIBUTION_PROCESS_ID=str(rank),
            JAX_COORDINATOR_BIND_ADDRESS=address,
        )

    with ThreadPoolExecutor() as pool:
        for result in list(pool.map(launch, range(2))):
            assert_same_as_alone(result, tmp_path, alone, mesh)


@pytest.mark.only_on("torch")
def test_two_processes_under_torchrun(alone, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    launcher = ("-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1")
    script = (tmp_path / "script.py", arguments(tmp_path / "out", {}))
    result = run(*launcher, f"--master-port={free_port()}", *script, GLOO_SOCKET_IFNAME="lo")
    assert_same_as_alone(result, tmp_path / "out", alone, {})


TWENTY = RUN | {"steps": 20, "learning_rate": 0.001}
MEASURED = """
import json, sys, keras_llm, keras
folder, tokenizer, output, mesh, data, settings = json.loads(sys.argv[1])
keras_llm.distribute(**mesh)
model = keras_llm.from_pretrained(folder)
model.tokenizer = keras_llm.Tokenizer.from_folder(tokenizer)
def share(variables):
    held = sum(v.value.addressable_shards[0].data.size for v in variables)
    return held / sum(v.value.size for v in variables)
class Measure(keras.callbacks.Callback):
    def on_train_end(self, logs):
        base = [w for w in self.model.weights if "lora" not in w.path]
        found.update(weights=share(base), state=share(self.model.optimizer.variables))
found = {}
found |= keras_llm.finetune(model, data, output, callbacks=[Measure()], **settings).history.history
print(json.dumps(found))
"""


@on_jax
@pytest.mark.thorough
@pytest.mark.parametrize(
    ("family", "mesh", "more", "most"),
    [
        ("qwen3", {"fsdp": 4}, {"accumulation": 2}, 0.3),
        ("qwen3", {"fsdp": 2, "data": 2}, {"lora_rank": 2}, 0.55),
        ("qwen3_moe", {"fsdp": 2, "experts": 2}, {"balancing": 0.01}, 0.5),
        ("qwen3_5", {"fsdp": 4}, {"remat": True}, 0.3),
    ],
    ids=str,
)
def test_twenty_sharded_steps_give_one_devices_losses(family, mesh, more, most, tmp_path):
    places = map(str, (checkpoint(family), FIXTURES / "tokenizer", tmp_path / "sharded"))
    given = json.dumps([*places, mesh, DATA, TWENTY | more])
    result = run("-c", MEASURED, given, JAX_NUM_CPU_DEVICES="4")
    assert result.returncode == 0, result.stderr
    found = json.loads(result.stdout)
    one = keras_llm.finetune(fresh_model(family), DATA, tmp_path / "alone", **TWENTY | more)
    assert_close(found["loss"], one.history.history["loss"], 1e-4)
    assert found["weights"] <= most
    assert found["state"] == 1 if "lora_rank" in more else found["state"] <= most


@on_jax
@pytest.mark.parametrize(
    ("mesh", "message"),
    [
        ({"fsdp": 2, "experts": 3}, "fsdp times experts is 6, but must divide the 1 devices"),
        ({"data": 2}, "data is 2, but must equal the 1 devices"),
        ({"fsdp": 0}, "fsdp"),
    ],
)
def test_a_mesh_that_the_devices_do_not_fill_is_refused(mesh, message):
    with pytest.raises(ValueError, match=message):
        keras_llm.distribute(**mesh)


@on_jax
@pytest.mark.thorough
def test_a_run_of_one_device_resumes_on_four(alone, tmp_path):
    def interrupt(batch, logs):
        if batch == 2:
            raise KeyboardInterrupt

    options = RUN | {"checkpoint_every": 2}
    stop = keras.callbacks.LambdaCallback(on_train_batch_begin=interrupt)
    with pytest.raises(KeyboardInterrupt):
        keras_llm.finetune(fresh_model("qwen3_moe"), DATA, tmp_path, callbacks=[stop], **options)
    mesh = {"fsdp": 2, "tensor_parallel": 2}
    result = run("-c", SCRIPT, arguments(tmp_path, mesh, resume=True), JAX_NUM_CPU_DEVICES="4")
    assert_same_as_alone(result, tmp_path, alone, mesh)


LARGE = """
import sys, keras_llm
keras_llm.distribute()
print(keras_llm.from_pretrained(sys.argv[1], quantize="q8").generate_ids([[7]], max_new_tokens=2))
"""


@on_jax
@pytest.mark.thorough
def test_a_large_quantized_matrix_loads_on_several_devices(tmp_path):
    """From 16 million values on four devices, Keras makes a variable by another route."""
    write_checkpoint(tmp_path, CONFIGS["llama"] | {"vocab_size": 2**18, "hidden_size": 64})
    result = run("-c", LARGE, tmp_path, JAX_NUM_CPU_DEVICES="4")
    assert result.returncode == 0, result.stderr
    with keras_llm.reference():
        model = keras_llm.from_pretrained(tmp_path, quantize="q8")
        assert json.loads(result.stdout) == model.generate_ids([[7]], max_new_tokens=2)
