"""Several devices and several processes give what one gives."""

import json
import shutil
import time

import keras
import numpy as np
import pytest

import keras_llm
import sharded
from helpers import PROSE, assert_close, checkpoint, fresh_model, run, tensors_of, thorough
from keras_llm.training.output import state
from tiny import CONFIGS, FIXTURES, write_checkpoint

pytestmark = [pytest.mark.slow, pytest.mark.only_on("jax", "torch")]
on_jax = pytest.mark.only_on("jax")
STATE = "checkpoint/state.safetensors"


def same_as_alone(folder, mesh, jobs, devices=4):
    """Gives the first process's results."""
    each = sharded.on_mesh(folder / "mesh", mesh, jobs, devices)
    for name, expected in sharded.work(folder / "alone", jobs).items():
        for found in (results[name] for results in each):
            assert_close(found.get("losses", 0.0), expected.get("losses", 0.0), 1e-4)
            assert found.get("ids") == expected.get("ids")
            if mesh or keras.config.backend() == "jax":  # else each process generates by itself
                assert found.get("drawn") == each[0][name].get("drawn")  # they agree on a seed
    return each[0]


def assert_same_weights(folder, expected):
    for name, tensor in tensors_of(expected).items():
        assert_close(tensors_of(folder)[name], tensor, 1e-3)


@pytest.mark.parametrize(
    "mesh",
    [
        {"tensor_parallel": 2, "fsdp": 2},
        thorough({"tensor_parallel": 2}),
        thorough({"tensor_parallel": 2, "experts": 2}),
        thorough({}),
    ],
    ids=str,
)
def test_four_devices_generate_train_and_save(mesh, tmp_path):
    jobs = {"text": ("generate", {}), "run": ("finetune", {}), "copy": ("save", {})}
    found = same_as_alone(tmp_path, mesh, jobs)
    assert found["run"]["shares"][0] < 0.05 + 1 / mesh.get("fsdp", 1) / mesh.get(
        "tensor_parallel", 1
    )
    assert_same_weights(tmp_path / "mesh/run", tmp_path / "alone/run")
    original = keras_llm.from_pretrained(checkpoint("qwen3_moe")).weights
    for name in ("copy", "copy.keras"):
        saved = keras_llm.from_pretrained(tmp_path / "mesh" / name).weights
        assert all(np.array_equal(a, b) for a, b in zip(saved, original, strict=True))


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("mesh", "devices", "most"),
    [
        ({"fsdp": 4}, 4, 0.3),
        ({"fsdp": 2, "experts": 2}, 4, 0.55),
        ({"fsdp": 2}, 2, 0.55),
        ({"tensor_parallel": 2}, 2, 0.6),
        ({}, 2, 1),
    ],
    ids=str,
)
def test_twenty_steps_give_one_devices_losses(mesh, devices, most, tmp_path):
    more = {
        "qwen3": {"accumulation": 2},
        "qwen3_moe": {"balancing": 0.1},
        "qwen3_5": {"remat": True},
    }
    jobs = {name: ("finetune", {"family": name, "steps": 20, **own}) for name, own in more.items()}
    for found in same_as_alone(tmp_path, mesh, jobs, devices).values():
        assert max(found["shares"]) <= most


@pytest.mark.thorough
@pytest.mark.parametrize("mesh", [{"fsdp": 2}, {"tensor_parallel": 2}, {"experts": 2}], ids=str)
def test_every_method_on_two_processes(mesh, tmp_path):
    jobs = {name: (name, {}) for name in ("pretrain", "dpo", "evaluate", "generate", "fit")}
    jobs |= {
        "lora": ("finetune", {"lora_rank": 2}),
        "qlora": ("finetune", {"lora_rank": 2, "quantize": "q8"}),
        "muon": ("finetune", {"optimizer": "muon"}),
    }
    same_as_alone(tmp_path, mesh, jobs, devices=2)


@on_jax
@pytest.mark.thorough
def test_an_accelerators_backward_pass_gives_the_same_losses(tmp_path):
    jobs = {"plain": ("as_on_a_tpu", {}), "remat": ("as_on_a_tpu", {"remat": True, "lora_rank": 2})}
    same_as_alone(tmp_path, {"fsdp": 4}, jobs)


@pytest.mark.thorough
@pytest.mark.parametrize("command", ["evaluate", "generate"])
def test_the_commands_take_a_mesh(command, tmp_path):
    (model := fresh_model("qwen3")).save_pretrained(tmp_path)
    (text := tmp_path / "text.txt").write_text(PROSE)
    own = {"evaluate": [f"--data={text}", "--json"], "generate": ["ab", "--temperature=0"]}
    given = ["-m", "keras_llm", command, tmp_path, *own[command], "--tensor-parallel=2"]
    if keras.config.backend() == "torch":
        given = [
            "-m",
            "torch.distributed.run",
            "--master-addr=127.0.0.1",
            "--nproc-per-node=2",
            *given,
        ]
    result = run(*given, JAX_NUM_CPU_DEVICES="2", GLOO_SOCKET_IFNAME="lo")
    assert result.returncode == 0, result.stderr
    if command == "generate":
        assert result.stdout == model.generate("ab", temperature=0) + "\n"
    else:
        expected = keras_llm.evaluate(model, text, verbose=False).bits_per_byte
        assert_close(json.loads(result.stdout)["bits_per_byte"], expected)


@pytest.mark.thorough
def test_a_process_reads_only_its_own_experts(tmp_path):
    each = sharded.on_mesh(tmp_path, {"experts": 2}, {"load": ("load", {})}, devices=2)
    assert [found["load"]["read"] for found in each] == [0.5, 0.5]


def resumed_as_if_unbroken(folder, found):
    expected = sharded.finetune(folder.with_name("unbroken"), steps=6)
    assert_close(found["losses"], expected["losses"], 1e-4)
    assert_same_weights(folder, folder.with_name("unbroken"))


@pytest.mark.thorough
@pytest.mark.parametrize("job", ["finetune", "without_shared_disk"])
def test_a_run_goes_on_from_one_device_over_two_meshes_and_back(job, tmp_path):
    options = {"steps": 6, "checkpoint_every": 1, "resume": True}
    sharded.finetune(tmp_path / "run", stop_at=0, **options)
    for mesh, devices in (({"fsdp": 2}, 2), ({"experts": 2, "tensor_parallel": 2}, 4)):
        sharded.on_mesh(tmp_path, mesh, {"run": (job, options | {"stop_at": 1})}, devices)
        # One process that has all four devices writes a small state as one file.
        is_one_file = job == "finetune" and devices == 4 and keras.config.backend() == "jax"
        assert len(state.shard_folders(tmp_path / "run" / STATE)) == (not is_one_file)
    assert state.read_progress(tmp_path / "run" / STATE).step == 5
    resumed_as_if_unbroken(tmp_path / "run", sharded.finetune(tmp_path / "run", **options))
    assert not state.shard_folders(tmp_path / "run" / STATE)


@pytest.mark.thorough
def test_a_killed_process_stops_the_other_and_loses_no_checkpoint(tmp_path):
    options, started = {"steps": 6, "checkpoint_every": 2}, time.monotonic()
    jobs = {"run": ("finetune", options | {"kill_at": 3})}
    first, _ = sharded.launch(tmp_path, {"fsdp": 2}, jobs, processes=2)
    assert first.returncode and time.monotonic() - started < 90  # JAX itself would wait 100 s
    assert "Another process was lost at step 4" in first.stderr
    assert "The checkpoint of step 2 is kept" in first.stderr
    found = sharded.finetune(tmp_path / "run", resume=True, **options)
    resumed_as_if_unbroken(tmp_path / "run", found)


class TestPinnedShards:
    """Two Torch processes wrote them, after three steps of six. Never write them again."""

    @pytest.fixture
    def folder(self, tmp_path):
        return shutil.copytree(FIXTURES / "saved/sharded-checkpoint", tmp_path / "run")

    def test_they_resume(self, folder):
        resumed_as_if_unbroken(folder, sharded.finetune(folder, steps=6, resume=True))

    @pytest.mark.once
    @pytest.mark.parametrize("damage", ["missing", "checksum differs"])
    def test_damage_is_named(self, folder, damage):
        shard = next(folder.glob("checkpoint/shards-*/1-0.safetensors"))
        content = shard.read_bytes()
        shard.unlink() if damage == "missing" else shard.write_bytes(content[:-1] + b"?")
        with pytest.raises((OSError, ValueError), match=f"1-0.safetensors .*{damage}"):
            sharded.finetune(folder, steps=6, resume=True)

    @pytest.mark.once
    def test_overwriting_removes_them(self, folder):
        sharded.finetune(folder, steps=1, overwrite=True)
        assert not list(folder.rglob("shards-*"))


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
