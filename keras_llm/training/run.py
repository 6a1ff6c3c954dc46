"""One training run, from data to an output folder."""

from __future__ import annotations

import contextlib
import hashlib
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras

from keras_llm.backends import backend
from keras_llm.checkpoints import adapters as adapter_files
from keras_llm.models import CausalLM, saving
from keras_llm.training import state
from keras_llm.training.batches import Batches
from keras_llm.training.corpus import Corpus, Layout
from keras_llm.training.log import Log
from keras_llm.training.lora import Adapters
from keras_llm.training.monitor import Monitor
from keras_llm.training.objective import Objective
from keras_llm.training.optimizer import make_optimizer
from keras_llm.training.records import Data
from keras_llm.training.settings import Settings


@dataclass(frozen=True)
class Output:
    """The folder of a run. The model lies in it, and the rest in subfolders."""

    folder: Path
    resume: bool
    overwrite: bool

    @property
    def checkpoint(self) -> Path:
        return self.folder / "checkpoint" / "state.safetensors"

    def check(self) -> None:
        if self.resume and self.overwrite:
            raise ValueError("Choose one of --resume and --overwrite.")
        if self.folder.is_file():
            raise FileExistsError(f"{self.folder} is a file. The output is a folder.")
        if self.overwrite or not backend.is_first_process():
            return
        if self.resume:
            # A run that was killed before its first checkpoint starts again.
            if (self.folder / "config.json").exists() and not self.checkpoint.exists():
                raise FileExistsError(f"{self.folder} holds a model, and no run to resume.")
        elif any(path.is_file() for path in self.folder.rglob("*")):
            raise FileExistsError(
                f"{self.folder} is not empty. Choose another, or pass --resume or --overwrite."
            )

    def forget_earlier_run(self) -> None:
        self.checkpoint.unlink(missing_ok=True)
        for name, marker in (("best", "config.json"), ("adapter", adapter_files.CONFIG)):
            if (self.folder / name / marker).is_file():
                shutil.rmtree(self.folder / name)


def train(
    model: CausalLM,
    data: Data,
    layout: Layout,
    settings: Settings,
    output: Output,
    lora: tuple[int, float] | None = None,
    callbacks: Sequence[keras.callbacks.Callback] = (),
    verbose: bool = True,
) -> CausalLM:
    """`lora` is a rank and an alpha."""
    assert model.tokenizer
    first = backend.is_first_process()
    with contextlib.ExitStack() as stack:
        scratch = output.checkpoint.parent
        if not first:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        corpus = Corpus(data, model.tokenizer, layout, scratch)
        progress = state.Progress(_identity(model, corpus, settings, lora))
        if resuming := output.resume and output.checkpoint.exists():
            identity, progress = progress.identity, state.read_progress(output.checkpoint)
            state.check_same_run(output.checkpoint, progress.identity, identity)
        batches = Batches(corpus, settings, progress.step)

        adapters = Adapters(model, *lora, settings.seed) if lora else None
        if adapters:
            stack.enter_context(adapters.attached(model))
        objective = compiled_objective(model, adapters, settings)
        if resuming:
            state.restore_state(output.checkpoint, objective)
        elif first:
            output.forget_earlier_run()
        log = Log(output.folder if first else None, progress.step)

        def save_best() -> None:
            _export(model, adapters, output.folder / "best")

        if progress.step < settings.steps:
            monitor = Monitor(batches, progress, log, output.checkpoint, save_best, verbose)
            stack.callback(monitor.bar.close)
            _fit(objective, batches, monitor, callbacks)
        _export(model, adapters, output.folder)
    if adapters:
        model._merge_adapter(adapters.snapshot())
    model.history = keras.callbacks.History()
    model.history.history = {name: log.column(name) for name in ("loss", "val_loss")}
    return model


def compiled_objective(model: CausalLM, adapters: Adapters | None, settings: Settings) -> Objective:
    objective = Objective(model, adapters, settings.balancing, settings.remat)
    optimizer = make_optimizer(settings, objective.trainable_weights, model.compute_dtype)
    objective.compile(optimizer, jit_compile=backend.compiles_training)
    return objective


def _fit(objective: Objective, batches: Batches, monitor: Monitor, callbacks: Any) -> None:
    try:
        objective.fit(batches, shuffle=False, verbose=0, callbacks=[monitor, *callbacks])
    except FloatingPointError as error:
        monitor.log.plot()
        kept = f"The checkpoint of step {monitor.saved_step} is kept" if monitor.saved_step else ""
        raise FloatingPointError(
            f"{error} at step {monitor.progress.step + 1}, so training has stopped. "
            f"{kept or 'There was no checkpoint yet'}. Try a lower learning rate."
        ) from error


def _identity(
    model: CausalLM, corpus: Corpus, settings: Settings, lora: tuple[int, float] | None
) -> dict[str, Any]:
    identity = settings.deciding() | {"data": corpus.digest, "dtype": model.dtype_policy.name}
    identity |= dict(zip(("lora_rank", "lora_alpha"), lora or (None, None), strict=True))
    if lora:  # the checkpoint will not hold the model's own weights
        block = map(backend.to_numpy, model._decoder.layers[-1].weights)
        identity["base model"] = hashlib.sha256(b"".join(w.tobytes() for w in block)).hexdigest()
    return identity


def _export(model: CausalLM, adapters: Adapters | None, folder: Path) -> None:
    adapter = adapters.snapshot() if adapters else {}
    if adapter and backend.is_first_process():
        adapter_files.write_adapter(folder / "adapter", adapter, model._config, model._source)
    saving.save_pretrained(model, folder, adapter=adapter)
