"""Compiles what would otherwise keep a request waiting."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_llm.backends import backend
from keras_llm.generation.batch import bucket
from keras_llm.generation.cache.manager import CacheFullError, KVCache
from keras_llm.generation.engine import SHORTEST_CHUNK, Engine
from keras_llm.generation.requests import Request, RequestParams, Revision
from keras_llm.generation.sampling.sampler import SamplePoint
from keras_llm.generation.scheduler import Scheduler
from keras_llm.generation.structured import grammar
from keras_llm.models.generation.calling import Caller
from keras_llm.serving.limits import Limits
from keras_llm.serving.served import Served

_ENDLESS = {"stop_token_ids": [], "temperature": 1, "seed": 0}


@contextlib.contextmanager
def warmed_up(model: Served, limits: Limits, draft: Any) -> Iterator[None]:
    """Begins once no step is left that needs compiling.

    If the first step was kept from an earlier run, it begins after that. The others are then
    loaded while no request is running.
    """
    scheduler, is_over = model.caller.generator().scheduler, threading.Event()
    scheduler.prepare_to_serve(limits.slots, limits.context)
    steps, compiled = _usual_steps(model, limits, draft), backend.compilations
    next(steps, None)
    for _ in steps if backend.compilations > compiled else ():
        pass

    def go_on() -> None:
        while not is_over.wait(0.05):
            if not scheduler.requests() and next(steps, "done"):
                return

    (thread := threading.Thread(target=go_on, daemon=True)).start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()


def _usual_steps(model: Served, limits: Limits, draft: Any) -> Iterator[None]:
    """Any other shape compiles one block, and never the whole model."""
    caller, scheduler = model.caller, model.caller.generator().scheduler
    if not (model.purpose == "generate" and isinstance(scheduler, Scheduler)):
        model.hidden_states([0])
        return
    engine, options = scheduler.engine, caller.options(_ENDLESS, 2**20)

    def step(rows: int, width: int, chosen: int, logprobs: int | None = None) -> None:
        request = Request(RequestParams([0], options, logprobs=logprobs), None, Revision(), 2**20)
        with _a_cache(scheduler, engine) as cache:
            hidden = engine.extend([cache, *[None] * (rows - 1)], [[0], *[[]] * (rows - 1)], width)
            logits = engine.logits_at(hidden, [0] * chosen)
            scheduler.sampler.sample(logits, [SamplePoint(request), *[None] * (chosen - 1)])

    engine.is_served = True
    step(1, SHORTEST_CHUNK, 1)
    yield
    for each in (engine, draft.generator().engine) if isinstance(draft, Caller) else (engine,):
        # Only one row gets a whole step, since it feels most what a call for each block costs.
        with _a_cache(scheduler, each) as cache:
            each.decode([cache], np.zeros(1, "int32"))
    yield
    sizes = sorted({min(bucket(rows), limits.slots) for rows in range(1, limits.slots + 1)})
    shapes = [(1, width, 1) for width in (16, 64, 128, 256)] + [
        (rows, 1, rows) for rows in sizes[1:]
    ]
    shapes += [(1, width, width) for width in (2, 4, 8) if draft]
    for shape in shapes:
        step(*shape)
        yield
    step(1, SHORTEST_CHUNK, 1, logprobs=1)
    model.hidden_states([0])
    grammar.vocabulary_of(caller.codec, caller.vocab_size)
    if caller.codec.templates:
        caller.codec.without_breaks  # noqa: B018  it is made once


@contextlib.contextmanager
def _a_cache(scheduler: Scheduler, engine: Engine) -> Iterator[KVCache]:
    """In pools of its own, which have the shapes of the scheduler's."""
    with backend.on_device_of(engine.variables[0]), contextlib.suppress(CacheFullError):
        yield scheduler.manager.anew().new_cache(engine.layout)
