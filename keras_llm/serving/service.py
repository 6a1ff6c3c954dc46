"""What each route of the API does."""

import asyncio
import base64
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from keras_llm.generation.cache.budget import OverBudgetError
from keras_llm.generation.calls import Call
from keras_llm.generation.options import PromptTooLongError
from keras_llm.generation.structured import grammar
from keras_llm.serving import limits as fixed
from keras_llm.serving.answers import Answer, ChatAnswer, TextAnswer
from keras_llm.serving.bodies import ChatBody, CompletionBody, EmbeddingBody, Generation, as_list
from keras_llm.serving.limits import BODY_BYTES_WITH_IMAGES, Limits
from keras_llm.serving.metrics import Metrics
from keras_llm.serving.preparing import Preparer
from keras_llm.serving.refusals import Refusal, as_json, in_a_clients_words, too_long
from keras_llm.serving.runner import Job, Runner
from keras_llm.serving.served import Served


class Service:
    def __init__(self, model: Served, limits: Limits, draft: Any = None) -> None:
        self.model, self.limits, self.metrics = model, limits, Metrics()
        self.preparer = Preparer(model.caller, limits, draft)
        self.runner = Runner(model.caller.generator(), limits, self.metrics)
        self._card = {"id": model.name, "object": "model", "created": int(time.time())}
        self._card |= {"owned_by": "keras_llm", "max_model_len": limits.context}
        self._embedding = asyncio.Lock()  # one text at a time, which bounds their memory
        self._embedding_requests = 0
        self._watchers: set[asyncio.Task[Any]] = set()

    async def models(self) -> Response:
        return as_json({"object": "list", "data": [self._card]})

    async def one_model(self, name: str) -> Response:
        if name != self.model.name:
            raise Refusal(f"Only {self.model.name} is served.", 404, "model", "model_not_found")
        return as_json(self._card)

    async def chat(self, request: Request) -> Response:
        sees = self.model.caller.decoder.vision
        body = await ChatBody.read(request, BODY_BYTES_WITH_IMAGES if sees else None)
        self._check_room(body.n)
        call = await self._beside(self.preparer.chat, body)
        return await self._answer(request, call, body, ChatAnswer)

    async def complete(self, request: Request) -> Response:
        body = await CompletionBody.read(request)
        self._check_room(body.n * len(prompts := as_list(body.prompt)))
        call = await self._beside(self.preparer.completion, body)
        decode = self.model.caller.decoder.required_tokenizer().decode
        echoes = [p if isinstance(p, str) else decode(p) for p in prompts] if body.echo else []
        hidden = self.model.caller.codec.special_tokens
        return await self._answer(request, call, body, TextAnswer, echoes=echoes, hidden=hidden)

    async def embed(self, request: Request) -> Response:
        body = await EmbeddingBody.read(request)
        if len(as_list(body.input)) > fixed.EMBEDDED_TEXTS:
            raise Refusal(f"input has more than {fixed.EMBEDDED_TEXTS} texts.", param="input")
        if self._embedding_requests > self.limits.queue:
            raise Refusal(f"The queue of {self.limits.queue} is full.", 429, code="queue_full")
        self._embedding_requests += 1
        try:
            rows, data = await self._beside(self._rows_to_embed, body), []
            for index, row in enumerate(rows):
                async with self._embedding:
                    if await request.is_disconnected():
                        raise Refusal("The client has gone.", 499)
                    vector = await self._beside(self.model.embed, row, body.dimensions)
                data.append({"object": "embedding", "index": index, **_encoded(vector, body)})
        finally:
            self._embedding_requests -= 1
        self.metrics.prompt_tokens.inc(tokens := sum(map(len, rows)))
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return as_json({"object": "list", "data": data, "model": self.model.name, "usage": usage})

    def _rows_to_embed(self, body: EmbeddingBody) -> list[list[int]]:
        for item in (items := as_list(body.input)):
            self.preparer.check_size(item)
        return [self.model.row_to_embed(item, self.limits.context) for item in items]

    def _check_room(self, rows: int) -> None:
        if not self.model.generates:
            raise Refusal(f"{self.model.name} is an embedding model. Use /v1/embeddings.")
        self.runner.check_room(rows)

    async def _beside(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """What the library refuses is the client's fault."""
        try:
            return await asyncio.to_thread(function, *arguments)
        except PromptTooLongError as error:
            raise too_long(error.size, min(error.context, self.limits.context)) from None
        except OverBudgetError as error:
            raise Refusal(str(error), code="context_length_exceeded") from None
        except (ValueError, TypeError, OverflowError, RecursionError) as error:
            message = in_a_clients_words(error)
            name = message.removeprefix("This ").partition(" ")[0].strip("'")
            raise Refusal(message, param=name if name in ChatBody.model_fields else None) from None

    async def _answer(
        self, request: Request, call: Call, body: Generation, kind: type[Answer], **more: Any
    ) -> Response:
        caller, vocabulary = self.model.caller, None
        if call.logprobs is not None:
            vocabulary = await self._beside(grammar.vocabulary_of, caller.codec, caller.vocab_size)
        job = self.runner.submit(call)
        self._watchers.add(watcher := asyncio.create_task(_cancel_at_the_end(request, job)))
        watcher.add_done_callback(self._watchers.discard)
        self.metrics.prompt_tokens.inc(sum(len(prompt.ids) for prompt in call.prompts[:: body.n]))
        answer = kind(job, body, self.model.name, vocabulary, **more)
        if not body.stream:
            return as_json(await answer.whole())
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        return StreamingResponse(answer.events(), headers=headers, media_type="text/event-stream")


async def _cancel_at_the_end(request: Request, job: Job) -> None:
    """Once the body is read, the next message is that the client has gone, or has its answer."""
    try:
        await request.receive()
    finally:
        job.cancel()


def _encoded(vector: np.ndarray, body: EmbeddingBody) -> dict[str, Any]:
    if body.encoding_format == "float":
        return {"embedding": vector.tolist()}
    return {"embedding": base64.b64encode(vector.astype("<f4").tobytes()).decode()}
