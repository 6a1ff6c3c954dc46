"""The thread that runs the scheduler, and the jobs through which clients follow their requests."""

from __future__ import annotations

import asyncio
import logging
import threading
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager

from keras_llm.generation.calls import Call
from keras_llm.generation.generator import Generator
from keras_llm.generation.requests import Event, Request, Revision
from keras_llm.generation.scheduler import Scheduler
from keras_llm.generation.structured.grammar import DeadEndError
from keras_llm.generation.transcripts import Piece, Transcript
from keras_llm.serving.limits import Limits
from keras_llm.serving.metrics import Metrics
from keras_llm.serving.refusals import Refusal, in_a_clients_words


class Runner:
    """It never waits for a client: tokens gather in their requests until they are read."""

    def __init__(self, generator: Generator, limits: Limits, metrics: Metrics) -> None:
        self.generator, self.scheduler = generator, generator.scheduler
        self.limits, self.metrics = limits, metrics
        self.stepped, self._has_work = asyncio.Event(), threading.Event()
        self._is_closed, self._revision = False, Revision()  # the weights never change here
        metrics.running.set_function(self.scheduler.running)
        if isinstance(scheduler := self.scheduler, Scheduler):
            metrics.cache_budget.set_function(lambda: scheduler.budget.bytes)
            metrics.cache_used.set_function(lambda: scheduler.manager.used())
            metrics.preemptions.set_function(lambda: scheduler.preemptions)
        metrics.waiting.set_function(
            lambda: len(self.scheduler.requests()) - self.scheduler.running()
        )

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        thread = threading.Thread(target=self._work, args=[asyncio.get_running_loop()], daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._is_closed = True
            self._has_work.set()
            await asyncio.to_thread(thread.join)

    def check_room(self, requests: int) -> None:
        most = self.limits.slots + self.limits.queue
        if requests > most:
            raise Refusal(f"This asks for {requests} completions, and the server takes {most}.")
        if requests + sum(not request.finished for request in self.scheduler.requests()) > most:
            raise Refusal(f"The queue of {self.limits.queue} is full.", 429, code="queue_full")

    def submit(self, call: Call) -> Job:
        self.check_room(len(call.prompts))
        shared = object(), self._revision, self.limits.context
        job = Job(self, call, [Request(params, *shared) for params in call.params()])
        for request in job.requests:
            self.scheduler.insert(request)
        self._has_work.set()
        return job

    def _work(self, loop: asyncio.AbstractEventLoop) -> None:
        while not self._is_closed:
            if requests := self.scheduler.requests():
                self._step(requests)
            # Even after no step: a Python caller of the same model may have ended the requests.
            loop.call_soon_threadsafe(self.wake)
            if not requests:
                self._has_work.wait()
                self._has_work.clear()

    def _step(self, requests: list[Request]) -> None:
        try:
            self.generator.step()
        except Exception as error:  # the requests fail, and the server goes on
            logging.getLogger("uvicorn.error").exception("A step failed.")
            begun = [request for request in requests if request.prefilled or request.events]
            for request in begun or requests:
                request.error = request.error if request.finished else error

    def wake(self) -> None:
        self.stepped.set()
        self.stepped = asyncio.Event()


class Job:
    def __init__(self, runner: Runner, call: Call, requests: list[Request]) -> None:
        self._runner, self.requests, self._started = runner, requests, time.perf_counter()
        self.transcripts: list[Transcript] = [
            call.transcript(*each) for each in enumerate(requests)
        ]
        self._is_cancelled = False

    def cancel(self) -> None:
        self._is_cancelled = True
        for request in self.requests:
            self._runner.scheduler.remove(request)

    async def steps(self) -> AsyncIterator[list[tuple[int, Piece]]]:
        """What each step has added, and to which request."""
        unfinished, metrics = dict(enumerate(self.transcripts)), self._runner.metrics
        while not self._is_cancelled:
            stepped, pieces = self._runner.stepped, []
            for index, transcript in list(unfinished.items()):
                for event in _news_of(transcript):
                    if event is None:
                        del unfinished[index]
                    else:
                        metrics.generated_tokens.inc()
                    if event and not transcript.events:
                        metrics.first_token.observe(time.perf_counter() - self._started)
                    pieces.append((index, transcript.push(event)))
            yield pieces
            if not unfinished:
                return
            await stepped.wait()
        raise Refusal("The client has gone.", 499)


def _news_of(transcript: Transcript) -> Iterator[Event | None]:
    try:
        yield from transcript.request.since(len(transcript.events))
    except Exception as error:
        raise _refusal_of(error) from error


def _refusal_of(error: Exception) -> Refusal:
    status = 400 if isinstance(error, DeadEndError) else 500
    return Refusal(in_a_clients_words(error), status)
