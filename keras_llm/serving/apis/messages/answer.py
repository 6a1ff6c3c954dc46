"""`/v1/messages`, whole or as events, and `/v1/messages/count_tokens`."""

import json
import uuid
from collections.abc import AsyncIterator, Iterator

from starlette.requests import Request
from starlette.responses import Response

from keras_llm.serving.apis.messages.request import CountBody, MessagesBody
from keras_llm.serving.conversation.blocks import Block, Change, Reply, encode_reasoning
from keras_llm.serving.protocol import sse
from keras_llm.serving.protocol.refusals import Json, Refusal, as_json
from keras_llm.serving.runner import Job
from keras_llm.serving.service import Service

_DELTAS = {
    "content": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


async def count(service: Service, request: Request) -> Response:
    body = await CountBody.read(request, service.chat_bytes)
    target = service.target(body.model, "generate")
    tokens = await target.in_thread(body, lambda: target.preparer.count(body.chat()))
    return as_json({"input_tokens": tokens})


async def create(service: Service, request: Request) -> Response:
    body = await MessagesBody.read(request, service.chat_bytes)
    target = service.target(body.model, "generate")
    job = await target.start(request, body, lambda preparer: preparer.chat(body.chat()))
    answer = _Answer(job, body, target.name)
    if body.stream:
        return sse.response(answer.events(), ping=lambda: sse.named({"type": "ping"}))
    return as_json(await answer.whole())


class _Answer:
    def __init__(self, job: Job, body: MessagesBody, model: str) -> None:
        thinking, self._job, self._most = body.thinking, job, body.max_tokens
        self._reply = Reply(job, shows_reasoning=not (thinking and thinking.type == "disabled"))
        self._omits = bool(thinking and thinking.display == "omitted")
        self._head = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant"}
        self._head["model"] = model

    async def whole(self) -> Json:
        await self._reply.finish()
        content = [self._block(block, block.text) for block in self._reply.blocks]
        return {**self._head, "content": content, **self._ending(), "usage": self._usage()}

    async def events(self) -> AsyncIterator[str]:
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        message = self._head | empty | {"usage": self._usage()}
        yield sse.named({"type": "message_start", "message": message})
        try:
            async for changes in self._reply.changes():
                yield "".join(sse.named(e) for change in changes for e in self._events(change))
        except Refusal as refusal:
            yield sse.named(refusal.for_anthropic())
            return
        last = {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        yield sse.named(last) + sse.named({"type": "message_stop"})

    def _events(self, change: Change) -> Iterator[Json]:
        def event(name: str, **fields: Json) -> Json:
            return {"type": f"content_block_{name}", "index": change.place, **fields}

        block, (kind, key) = change.block, _DELTAS[change.block.kind]
        if change.what == "open":
            yield event("start", content_block=self._block(block, ""))
        elif change.what == "close":
            if block.kind == "reasoning":
                delta = {"type": "signature_delta", "signature": encode_reasoning(block.text)}
                yield event("delta", delta=delta)
            yield event("stop")
        elif not (self._omits and block.kind == "reasoning"):
            yield event("delta", delta={"type": kind, key: change.text})

    def _block(self, block: Block, text: str) -> Json:
        if block.kind == "call":
            arguments = json.loads(text or "{}")
            return {"type": "tool_use", "id": block.id, "name": block.name, "input": arguments}
        if block.kind == "content":
            return {"type": "text", "text": text}
        shown = "" if self._omits else text
        return {"type": "thinking", "thinking": shown, "signature": text and encode_reasoning(text)}

    def _ending(self) -> Json:
        (transcript,) = self._job.transcripts
        has_used_all = len(transcript.events) == self._most
        reasons = {"stop": "stop_sequence" if transcript.stop_string else "end_turn"}
        reasons["length"] = "max_tokens" if has_used_all else "model_context_window_exceeded"
        reason = reasons.get(transcript.completion().finish_reason, "tool_use")
        met = transcript.stop_string if reason == "stop_sequence" else None
        return {"stop_reason": reason, "stop_sequence": met}

    def _usage(self) -> Json:
        """Here the cached tokens are not among the input's."""
        prompt, cached, new = self._job.usage()
        own = {"input_tokens": prompt - cached, "output_tokens": new}
        return own | {"cache_read_input_tokens": cached, "cache_creation_input_tokens": 0}
