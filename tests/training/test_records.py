"""What a run writes beside its model: checkpoints in the background, and its log."""

import threading

import keras
import pytest

import keras_llm
import sharded
from helpers import assert_close, fresh_model
from keras_llm.families import presets, read_config
from keras_llm.training.output import state, state_writer, utilisation

pytestmark = pytest.mark.only_on("torch")
STATE = "checkpoint/state.safetensors"


def finetune(folder, on_pass=lambda batch, logs: None, **options):
    callbacks = [keras.callbacks.LambdaCallback(on_train_batch_begin=on_pass)]
    options = sharded.RUN | {"callbacks": callbacks} | options
    return keras_llm.finetune(fresh_model("qwen3"), sharded.DATA, folder, **options)


def stop_at(step):
    def on_pass(batch, logs):
        if batch == step:
            raise KeyboardInterrupt

    return on_pass


def test_training_goes_on_while_a_checkpoint_of_the_earlier_weights_is_written(
    tmp_path, monkeypatch
):
    later, commit = threading.Event(), state.commit
    monkeypatch.setattr(state, "commit", lambda *given: later.wait(60) and commit(*given))

    def on_pass(batch, logs):
        if batch == 3:
            assert not (tmp_path / "run" / STATE).exists()
            later.set()
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        finetune(tmp_path / "run", on_pass, steps=5, checkpoint_every=2)
    assert state.read_progress(tmp_path / "run" / STATE).step == 2
    resumed, unbroken = finetune(tmp_path / "run", steps=5), finetune(None, steps=5)
    assert resumed.history.history["loss"] == pytest.approx(unbroken.history.history["loss"])


@pytest.mark.parametrize("free", [0, 2**40], ids=["no room for a copy", "room"])
def test_a_large_state_is_several_files(tmp_path, monkeypatch, free):
    monkeypatch.setattr(state_writer, "FILE_BYTES", 2**14)
    monkeypatch.setattr(state_writer, "free_memory", lambda: free)
    with pytest.raises(KeyboardInterrupt):
        finetune(tmp_path, stop_at(2), checkpoint_every=1)
    (folder,) = state.shard_folders(tmp_path / STATE)  # the first step's is gone
    assert len(list(folder.iterdir())) > 2
    resumed, unbroken = finetune(tmp_path), finetune(None)
    assert resumed.history.history["loss"] == pytest.approx(unbroken.history.history["loss"])


def test_a_full_disk_stops_the_run_and_keeps_the_last_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(state_writer, "FILE_BYTES", 2**14)
    with pytest.raises(KeyboardInterrupt):
        finetune(tmp_path, stop_at(1), checkpoint_every=1)

    def full(*given):
        raise OSError("No space left on device")

    monkeypatch.setattr(state, "flush", full)
    with pytest.raises(OSError, match="No space"):
        finetune(tmp_path, checkpoint_every=1)
    state.check_whole(tmp_path / STATE)
    assert state.read_progress(tmp_path / STATE).step == 1


def test_the_log_goes_to_tensorboard_and_a_resumed_run_replaces_lost_steps(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    options = {"steps": 5, "checkpoint_every": 2, "tensorboard": tmp_path / "보드"}
    with pytest.raises(KeyboardInterrupt):
        finetune(tmp_path / "run", stop_at(3), **options)
    (first,) = (tmp_path / "보드").iterdir()
    first.rename(first.with_name("events.out.tfevents.0"))  # both runs may start in one second
    history = finetune(tmp_path / "run", **options).history.history
    events = EventAccumulator(str(tmp_path / "보드")).Reload()
    assert [event.step for event in events.Scalars("loss")] == [1, 2, 3, 4, 5]
    assert_close([event.value for event in events.Scalars("loss")], history["loss"], 1e-6)
    assert {"mfu", "tokens_per_second", "val_loss"} < set(events.Tags()["scalars"])


def test_the_flops_of_a_step_are_those_that_torch_counts_for_transformers():
    import torch
    import transformers
    from torch.utils.flop_counter import FlopCounterMode

    fields = presets.preset("qwen3-0.6b") | {"num_hidden_layers": 2}
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(**fields)
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
        with FlopCounterMode(display=False) as counter:
            model(torch.zeros((3, 512), dtype=torch.long)).logits.sum().backward()
    ours = utilisation.Utilisation(read_config(fields).architecture, "float32", is_frozen=False)
    assert ours.flops([512] * 3) == pytest.approx(counter.get_total_flops(), rel=1e-4)


@pytest.mark.parametrize(
    ("name", "teraflops"),
    [("NVIDIA H100 80GB HBM3", 989), ("NVIDIA H100 PCIe", 756), ("NVIDIA L40S", 362)],
)
def test_a_known_devices_peak_is_its_makers(name, teraflops):
    assert utilisation.peak_flops(name, "bfloat16") == teraflops * 1e12
