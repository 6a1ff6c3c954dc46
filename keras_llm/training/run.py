"""One training run, from data to an output folder."""

import contextlib
import functools
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import keras

from keras_llm.backends import backend
from keras_llm.data.corpus import Corpus, OtherData
from keras_llm.data.datafiles import Data
from keras_llm.models import CausalLM
from keras_llm.models.changes import lora, quantizing
from keras_llm.models.decoder import decoder_of
from keras_llm.models.io.tower import tower_of
from keras_llm.training.callbacks import UserCallbacks
from keras_llm.training.loop import Loop
from keras_llm.training.objectives import Objective
from keras_llm.training.optimizer import make_optimizer
from keras_llm.training.output import state
from keras_llm.training.output.folder import RunFolder
from keras_llm.training.output.identity import HELD, START, WHOLE, Identity, difference, identity_of
from keras_llm.training.output.log import Log
from keras_llm.training.output.state_writer import StateWriter
from keras_llm.training.output.utilisation import Utilisation
from keras_llm.training.plan import Run
from keras_llm.training.settings import Settings
from keras_llm.training.step import Step


def train(
    run: Run,
    data: Data,
    validation: Data | None,
    folder: RunFolder,
    callbacks: Sequence[keras.callbacks.Callback] = (),
    verbose: bool = True,
) -> CausalLM:
    model, first, decoder = run.model, backend.is_first_process(), decoder_of(run.model)
    folder.check_writable(decoder, bool(run.lora))
    with contextlib.ExitStack() as stack:
        stack.enter_context(decoder.on_its_device())
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        assert model.tokenizer
        place = folder.checkpoint.parent if first else scratch / "own"
        progress = folder.saved or state.Progress({})
        if progress.identity and not progress.identity.get(WHOLE):  # it goes on as it began
            run = replace(run, layout=replace(run.layout, longest=None))
        corpus, settings = _checked_corpus(run, data, folder, place, progress)
        held = None
        if validation is not None:
            same: dict[str, Any] = {"date": corpus.date, "processor": corpus.images.processor}
            held = Corpus(validation, model.tokenizer, run.layout, scratch / "held", **same)
        if progress.identity.setdefault(HELD, digest := held and held.digest) != digest:
            raise folder.other_run(f"{HELD} differs")
        batches = run.method.batches(corpus, held, settings, decoder, verbose and first)
        guests = UserCallbacks(callbacks, settings.eval_every, settings.patience, batches.watched)
        guests.check(batches.validates, resuming=bool(progress.step))
        decoder.stop_also_at(corpus.ends)
        decoder.provenance.tuned_from = progress.identity.get(START)

        if run.trains_vision:
            if not corpus.images.count:
                raise ValueError("train_vision needs rows with images, and the data has none.")
            stack.callback(setattr, tower := tower_of(decoder), "trainable", tower.trainable)
            tower.trainable = True
        adapters = stack.enter_context(contextlib.ExitStack())
        if own := run.lora:
            lora.enable(decoder, own.rank, own.alpha, own.targets, settings.seed, own.token_ids)
            adapters.callback(lora.remove, decoder)
        stack.enter_context(backend.training(lean=settings.remat))
        step = compiled_step(model, settings, run.method.objective)
        batches.prepare(step, progress.kept)
        if progress.step:
            state.restore_state(folder.checkpoint, step)
        else:
            folder.begin(progress.identity)
        log = Log(folder.work, progress.step, folder.writes, batches.columns)
        if settings.tensorboard and first:
            stack.enter_context(log.sent_to_tensorboard(settings.tensorboard))
        if not guests.begin(step, log.rows) and progress.step < settings.steps:
            save_best = functools.partial(folder.write_best, decoder)
            writer = StateWriter(folder.checkpoint if folder.writes else None, step, progress.step)
            utilisation = Utilisation(decoder.architecture, model.compute_dtype, bool(run.lora))
            Loop(step, batches, progress, log, utilisation, guests, writer, save_best).run()
        guests.end()
        folder.finish(decoder)
        if quantizing.mode_of(decoder):  # merging would round the weights again
            adapters.pop_all()
        elif run.lora:
            model.merge_lora()
    if not decoder.lora_layers():
        decoder.provenance.source = decoder.provenance.sample = None
    model.history = keras.callbacks.History()
    names = ("loss", "val_loss", *(name for name in batches.columns if "perplexity" not in name))
    model.history.history = {name: log.column(name) for name in names}
    return model


def _checked_corpus(
    run: Run, data: Data, folder: RunFolder, place: Path, progress: state.Progress
) -> tuple[Corpus, Settings]:
    """If the folder holds another run, nothing in it changes."""
    settings, identity = run.settings_for(0), identity_of(run)

    def check(now: Identity) -> None:
        if differs := difference(run, progress.identity, now):
            raise folder.other_run(differs)

    later = ("steps", "warmup_steps") if settings.epochs else ()  # they depend on the data
    check(identity | {name: progress.identity.get(name) for name in later})
    assert run.model.tokenizer
    vision, expected = decoder_of(run.model).vision, progress.identity.get("data")
    try:
        processor = vision.processor if vision else None
        corpus = Corpus(data, run.model.tokenizer, run.layout, place, expected, None, processor)
    except OtherData as error:
        raise folder.other_run(str(error)) from None
    settings = run.settings_for(len(corpus) - settings.held_out(len(corpus)))
    check(identity := identity | settings.deciding())
    progress.identity = identity | {"data": corpus.digest} | progress.identity
    return corpus, settings


def compiled_step(model: CausalLM, settings: Settings, objective: Objective = Objective()) -> Step:
    step = Step(model, settings.balancing, settings.remat, objective)
    optimizer = make_optimizer(settings, step.trainable_weights, model.compute_dtype)
    step.compile(optimizer, jit_compile=backend.compiles_shapes)
    return step
