"""One training run, from data to an output folder."""

from __future__ import annotations

import contextlib
import functools
import tempfile
from collections.abc import Sequence
from pathlib import Path

import keras

from keras_llm.backends import backend
from keras_llm.models import CausalLM, lora
from keras_llm.models.decoder import decoder_of
from keras_llm.training import state
from keras_llm.training.batches import Batches
from keras_llm.training.callbacks import Guests
from keras_llm.training.corpus import Corpus, OtherData
from keras_llm.training.datafiles import Data
from keras_llm.training.folder import RunFolder
from keras_llm.training.identity import START, Run
from keras_llm.training.log import Log
from keras_llm.training.monitor import Monitor
from keras_llm.training.objective import Objective
from keras_llm.training.optimizer import make_optimizer
from keras_llm.training.settings import Settings


def train(
    run: Run,
    data: Data,
    folder: RunFolder,
    callbacks: Sequence[keras.callbacks.Callback] = (),
    verbose: bool = True,
) -> CausalLM:
    model, settings, first = run.model, run.settings, backend.is_first_process()
    guests = Guests(callbacks, settings.eval_every)
    decoder = decoder_of(model)
    folder.rehearse(decoder, bool(run.lora))
    with contextlib.ExitStack() as stack:
        stack.enter_context(decoder.beside())
        scratch = folder.checkpoint.parent
        if not first:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        corpus, progress = _corpus_and_progress(run, data, folder, scratch)
        batches = Batches(corpus, settings, progress.step)
        guests.check(bool(batches.split.validation), resuming=bool(progress.step))
        decoder.stop_also_at(corpus.ends)
        decoder.provenance.tuned_from = progress.identity.get(START)

        if run.lora:
            model.enable_lora(*run.lora, seed=settings.seed)
            stack.callback(lora.remove, decoder)
        objective = compiled_objective(model, settings)
        if progress.step:
            state.restore_state(folder.checkpoint, objective)
        else:
            folder.begin(progress.identity)
        log = Log(folder.work, progress.step, writes=first)
        if not guests.begin(objective, log.rows) and progress.step < settings.steps:
            save_best = functools.partial(folder.write_model, decoder, "best")
            monitor = Monitor(batches, progress, log, folder.checkpoint, save_best, guests, verbose)
            stack.callback(monitor.bar.close)
            _fit(objective, monitor)
        guests.end()
        folder.finish(decoder)
        if run.lora:
            model.merge_lora()
    decoder.provenance.source = decoder.provenance.sample = None
    model.history = keras.callbacks.History()
    model.history.history = {name: log.column(name) for name in ("loss", "val_loss")}
    return model


def _corpus_and_progress(
    run: Run, data: Data, folder: RunFolder, scratch: Path
) -> tuple[Corpus, state.Progress]:
    """If the folder holds another run, nothing in it changes."""
    assert run.model.tokenizer
    identity, progress = run.identity(), folder.saved() or state.Progress({})
    if difference := run.difference(progress.identity, identity):
        raise folder.other_run(difference)
    try:
        expected = progress.identity.get("data")
        corpus = Corpus(data, run.model.tokenizer, run.layout, scratch, expected)
    except OtherData as error:
        raise folder.other_run(str(error)) from None
    progress.identity = identity | {"data": corpus.digest} | progress.identity
    return corpus, progress


def compiled_objective(model: CausalLM, settings: Settings) -> Objective:
    objective = Objective(model, settings.balancing, settings.remat)
    optimizer = make_optimizer(settings, objective.trainable_weights, model.compute_dtype)
    objective.compile(optimizer, jit_compile=backend.compiles_training)
    return objective


def _fit(objective: Objective, monitor: Monitor) -> None:
    callbacks = [monitor, *monitor.guests.others]
    try:
        objective.fit(monitor.batches, shuffle=False, verbose=0, callbacks=callbacks)
    except FloatingPointError as error:
        monitor.log.plot()
        kept = f"The checkpoint of step {monitor.saved_step} is kept" if monitor.saved_step else ""
        raise FloatingPointError(
            f"{error} at step {monitor.progress.step + 1}, so training has stopped. "
            f"{kept or 'There was no checkpoint yet'}. Try a lower learning rate."
        ) from error
