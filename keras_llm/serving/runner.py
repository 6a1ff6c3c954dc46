"""The thread that runs the scheduler, and the jobs through which clients follow their requests."""

from __future__ import annotations

import asyncio
import logging
import threading
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress
from typing import Any

from keras_llm.generation.calls import Call
from keras_llm.generation.generator import Generator
from keras_llm.generation.requests import Event, Request, Revision
from keras_llm.generation.structured.grammar import DeadEndError
from keras_llm.generation.transcripts import Piece, Transcript
from keras_llm.serving.limits import PING_SECONDS, Limits
from keras_llm.serving.metrics import Metrics
from keras_llm.serving.protocol.refusals import Json, Refusal


class Runner:
    """Steps one model's scheduler in a thread. Tokens are buffered, so no client blocks it."""

    def __init__(self, generator: Generator, limits: Limits, metrics: Metrics) -> None:
        self.generator, self.scheduler = generator, generator.scheduler
        self.limits, self.metrics = limits, metrics
        self.stepped, self._has_work = asyncio.Event(), threading.Event()
        self._is_closed, self._revision = False, Revision()  # the weights never change here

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

    def submit(self, call: Call, samples: int, vocabulary: Any) -> Job:
        self.check_room(len(call.prompts))
        shared = object(), self._revision, self.limits.context
        requests = [Request(params, *shared) for params in call.params()]
        job = Job(self, call, requests, samples, vocabulary)
        self.metrics.prompt_tokens.inc(job.usage()[0])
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
    """One HTTP request's replies, `samples` per prompt. `vocabulary` is set for logprobs."""

    def __init__(
        self, runner: Runner, call: Call, requests: list[Request], samples: int, vocabulary: Any
    ) -> None:
        self._samples, self.vocabulary = samples, vocabulary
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
        """Yield new (request index, piece) pairs. A long step yields empty lists, for pings."""
        unfinished, metrics = dict(enumerate(self.transcripts)), self._runner.metrics
        while not self._is_cancelled:
            stepped, pieces = self._runner.stepped, []
            for index, transcript in list(unfinished.items()):
                for event in _new_events(transcript):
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
            with suppress(TimeoutError):
                await asyncio.wait_for(stepped.wait(), PING_SECONDS / 4)
        raise Refusal("The client has gone.", 499)

    def usage(self) -> tuple[int, int, int]:
        """The prompts' tokens, those of them that were cached, and the new ones."""
        firsts = self.requests[:: self._samples]
        new = sum(len(transcript.events) for transcript in self.transcripts)
        return sum(len(r.params.prompt) for r in firsts), sum(r.reused for r in firsts), new

    def token_text(self, token: int) -> tuple[str, list[int]]:
        """A part of a character is written in escapes, so that no two tokens look alike."""
        raw = self.vocabulary.decode_bytes([token])
        try:
            return raw.decode(), list(raw)
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw), list(raw)

    def logprobs(self, event: Event) -> Json:
        """In OpenAI's shape."""

        def entry(token: int, logprob: float | None) -> Json:
            text, raw = self.token_text(token)
            return {"token": text, "logprob": logprob, "bytes": raw}

        top = [entry(*each) for each in (event.top or {}).items()]
        return entry(event.token, event.logprob) | {"top_logprobs": top}


def _new_events(transcript: Transcript) -> Iterator[Event | None]:
    try:
        yield from transcript.request.since(len(transcript.events))
    except Exception as error:
        raise _refusal_of(error) from error


def _refusal_of(error: Exception) -> Refusal:
    status = 400 if isinstance(error, DeadEndError) else 500
    message = str(error).replace("min_new_tokens", "min_tokens")
    return Refusal(message or type(error).__name__, status)
