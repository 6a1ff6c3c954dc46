"""The models that a server has, by name, and how a request reaches one."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from starlette.requests import Request

from keras_llm.generation.cache.budget import OverBudgetError
from keras_llm.generation.calls import Call
from keras_llm.generation.options import PromptTooLongError
from keras_llm.generation.structured import grammar
from keras_llm.serving import limits as fixed
from keras_llm.serving.conversation.preparing import Preparer
from keras_llm.serving.limits import Limits
from keras_llm.serving.metrics import Metrics
from keras_llm.serving.protocol.bodies import Body
from keras_llm.serving.protocol.refusals import OVERFLOW, Refusal, TooLong, at_field
from keras_llm.serving.runner import Job, Runner
from keras_llm.serving.served import Purpose, Served
from keras_llm.serving.store import Store

Result = TypeVar("Result")
_ROUTES = {
    "embed": "an embedding model. Use /v1/embeddings",
    "rerank": "a reranker. Use /v1/rerank",
}


@dataclass
class Target:
    """What a request's `model` names: a model, or one of its adapters."""

    name: str
    model: Served
    preparer: Preparer
    runner: Runner
    _watchers: set[asyncio.Task[Any]] = field(default_factory=set)
    _one_row: asyncio.Lock = field(default_factory=asyncio.Lock)  # which bounds their memory
    _waiting: int = 0

    async def in_thread(
        self, body: Body, function: Callable[..., Result], *arguments: Any
    ) -> Result:
        """Run `function` in a thread, and turn the library's errors into HTTP 400s."""
        try:
            return await asyncio.to_thread(function, *arguments)
        except PromptTooLongError as error:
            context = min(error.context, self.runner.limits.context)
            raise TooLong(error.size, context, body.main) from None
        except OverBudgetError as error:
            raise Refusal(str(error), param=body.main, code=OVERFLOW) from None
        except (ValueError, TypeError, OverflowError, RecursionError) as error:
            raise body.refusal(error) from None

    async def start(
        self,
        request: Request,
        body: Body,
        prepare: Callable[[Preparer], Call],
        prompts: int = 1,
        samples: int = 1,
    ) -> Job:
        self.runner.check_room(prompts * samples)
        call, vocabulary = await self.in_thread(body, prepare, self.preparer), None
        if call.logprobs is not None:
            own = self.model.caller.codec, self.model.caller.vocab_size
            vocabulary = await self.in_thread(body, grammar.vocabulary_of, *own)
        job = self.runner.submit(call, samples, vocabulary)
        self._watchers.add(watcher := asyncio.create_task(_cancel_at_the_end(request, job)))
        watcher.add_done_callback(self._watchers.discard)
        return job

    async def by_row(
        self,
        request: Request,
        body: Body,
        encode: Callable[[], Sequence[list[int]]],
        compute: Callable[[list[int]], Result],
    ) -> tuple[list[Result], int]:
        """Each row's result, and the tokens of all. Requests take turns, a row at a time."""
        if self._waiting > (queue := self.runner.limits.queue):
            raise Refusal(f"The queue of {queue} is full.", 429, code="queue_full")
        self._waiting += 1
        try:
            rows, results = await self.in_thread(body, encode), []
            for row in rows:
                async with self._one_row:
                    if await request.is_disconnected():
                        raise Refusal("The client has gone.", 499)
                    results.append(await self.in_thread(body, compute, row))
        finally:
            self._waiting -= 1
        self.runner.metrics.prompt_tokens.inc(tokens := sum(map(len, rows)))
        return results, tokens


class Service:
    """The server's state: models, runners, metrics and store. `draft` is the first model's."""

    def __init__(self, models: Mapping[Served, Limits], draft: Any = None) -> None:
        self.metrics, self.store, self.started = Metrics(), Store(), int(time.time())
        self.targets, self._runners = dict[str, Target](), list[Runner]()
        for model, limits in models.items():
            preparer = Preparer(model.caller, limits, None if self._runners else draft)
            self._runners.append(runner := Runner(model.caller.generator(), limits, self.metrics))
            self.targets[model.name] = Target(model.name, model, preparer, runner)
            for name in model.caller.decoder.adapters:
                self.targets[name] = Target(name, model, replace(preparer, adapter=name), runner)
        self.metrics.watch(
            [t.runner.scheduler for t in self._bases() if t.model.purpose == "generate"]
        )
        sees = any(model.caller.decoder.vision for model in models)
        self.chat_bytes = fixed.BODY_BYTES_WITH_IMAGES if sees else fixed.BODY_BYTES

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with contextlib.AsyncExitStack() as stack:
            for runner in self._runners:
                await stack.enter_async_context(runner.running())
            yield

    def _bases(self) -> list[Target]:
        return [target for target in self.targets.values() if not target.preparer.adapter]

    def named(self, name: str) -> Target:
        if name not in self.targets:
            message = f"model: {name!r:.100} is not served. Only {', '.join(self.targets)}."
            raise Refusal(message, 404, "model", "model_not_found")
        return self.targets[name]

    def target(self, name: str, purpose: Purpose, or_any: bool = False) -> Target:
        """With no name, the first that suits. A server of one model answers to any name."""
        ranked = sorted(self._bases(), key=lambda target: target.model.purpose != purpose)
        found = self.named(name) if name and len(self.targets) > 1 else ranked[0]
        if found.model.purpose not in (purpose, "generate") and not or_any:
            raise at_field("model", f"{found.name} is {_ROUTES[found.model.purpose]}")
        if found.preparer.adapter and purpose != "generate":
            raise at_field("model", f"{found.name} is an adapter, which only generates")
        return found


async def _cancel_at_the_end(request: Request, job: Job) -> None:
    """Once the body is read, the next message is that the client has gone, or has its answer."""
    try:
        await request.receive()
    finally:
        job.cancel()
