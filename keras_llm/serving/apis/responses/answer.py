"""`/v1/responses`, whole or as events, and the routes for those that are stored."""

import itertools
import json
import time
import uuid
from collections.abc import AsyncIterator, Iterator
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from keras_llm.serving.apis.responses.request import Custom, ResponsesBody
from keras_llm.serving.conversation.blocks import Block, Change, Reply, encode_reasoning
from keras_llm.serving.protocol import sse
from keras_llm.serving.protocol.refusals import Json, Refusal, TooLong, as_json
from keras_llm.serving.service import Service

# What a response repeats of its request, with the values of those that were omitted.
_REPEATED: Json = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True, "store": True}
_REPEATED |= {"text": {"format": {"type": "text"}}, "truncation": "disabled", "metadata": {}}
_REPEATED |= dict.fromkeys(
    "instructions previous_response_id reasoning max_output_tokens temperature top_p".split()
)
# For each type of item: how its id begins, the name of its events, and the field of its text.
_KINDS = {
    "message": ("msg", "output_text", "text"),
    "reasoning": ("rs", "reasoning_text", "text"),
    "function_call": ("fc", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input", "input"),
}


async def create(service: Service, request: Request) -> Response:
    body = await ResponsesBody.read(request, service.chat_bytes)
    target, items = service.target(body.model, "generate"), body.items(service.store)
    answer = _Answer(service, body, items, target.name)
    try:
        job = await target.start(request, body, lambda preparer: preparer.chat(body.chat(items)))
    except TooLong as refusal:
        if body.truncation == "auto":
            refusal.message += ' truncation "auto" is not supported.'
        raise
    answer.reply = Reply(job)
    if body.stream:
        return sse.response(answer.events(), ping=answer.ping)
    await answer.reply.finish()
    return as_json(answer.finished())


async def count(service: Service, request: Request) -> Response:
    body = await ResponsesBody.read(request, service.chat_bytes)
    target, items = service.target(body.model, "generate"), body.items(service.store)
    tokens = await target.in_thread(body, lambda: target.preparer.count(body.chat(items)))
    return as_json({"object": "response.input_tokens", "input_tokens": tokens})


async def retrieve(service: Service, request: Request) -> Response:
    if not (found := service.store.get(id := request.path_params["id"])):
        raise Refusal(f"No response {id!r:.100} is stored.", 404, "response_id")
    return as_json(found[0])


async def delete(service: Service, request: Request) -> Response:
    await retrieve(service, request)
    service.store.delete(id := request.path_params["id"])
    return as_json({"id": id, "object": "response", "deleted": True})


class _Answer:
    reply: Reply

    def __init__(
        self, service: Service, body: ResponsesBody, items: list[Json], model: str
    ) -> None:
        self._store, self._body, self._items = service.store, body, items
        self._tools = {name: (namespace, tool) for name, namespace, tool in body.functions()}
        self._ids, self._numbers = dict[Block, str](), itertools.count()
        self._head: Json = {"id": f"resp_{uuid.uuid4().hex}", "object": "response", "model": model}
        self._head |= {name: body.sent.get(name, usual) for name, usual in _REPEATED.items()}
        self._head |= {"created_at": int(time.time()), "status": "in_progress", "output": []}
        self._head |= dict.fromkeys(("error", "incomplete_details", "usage"))

    def finished(self) -> Json:
        prompt, cached, new = self.reply.job.usage()
        usage: Json = {"input_tokens": prompt, "output_tokens": new, "total_tokens": prompt + new}
        usage["input_tokens_details"] = {"cached_tokens": cached, "cache_write_tokens": 0}
        usage["output_tokens_details"] = {"reasoning_tokens": self.reply.reasoning_tokens}
        output = [self._item(block, is_done=True) for block in self.reply.blocks]
        response = self._head | {"status": "completed", "output": output, "usage": usage}
        if self.reply.job.transcripts[0].completion().finish_reason == "length":
            response |= {
                "status": "incomplete",
                "incomplete_details": {"reason": "max_output_tokens"},
            }
        if self._body.store:
            self._store.keep(response, self._items)
        return response

    def ping(self) -> str:
        """An event, because Codex does not count a comment as a sign of life."""
        return self._event("in_progress", response=self._head)

    async def events(self) -> AsyncIterator[str]:
        yield self._event("created", response=self._head) + self.ping()
        try:
            async for changes in self.reply.changes():
                yield "".join(event for change in changes for event in self._events(change))
        except Refusal as refusal:
            yield self.failure(refusal)
            return
        yield self._event((response := self.finished())["status"], response=response)

    def failure(self, refusal: Refusal) -> str:
        error = {"code": refusal.code or "server_error", "message": refusal.message}
        return self._event("failed", response=self._head | {"status": "failed", "error": error})

    def _event(self, name: str, /, **fields: Any) -> str:
        number = next(self._numbers)
        return sse.named({"type": f"response.{name}", "sequence_number": number, **fields})

    def _events(self, change: Change) -> Iterator[str]:
        block, kind = change.block, self._kind(change.block)
        (_, name, key), has_parts = _KINDS[kind], block.kind != "call"
        at: Json = {"item_id": self._id(block), "output_index": change.place}
        at |= {"content_index": 0} if has_parts else {}
        if change.what == "open":
            item = self._item(block, is_done=False)
            yield self._event("output_item.added", output_index=change.place, item=item)
            if has_parts:
                yield self._event("content_part.added", **at, part=self._part(Block(block.kind)))
        elif change.what == "grow" and kind != "custom_tool_call":
            own = self._logprobs(block, change.spelling)
            yield self._event(f"{name}.delta", **at, delta=change.text, **own)
        elif change.what == "close":
            item = self._item(block, is_done=True)
            whole = item["content"][0] if has_parts else item
            if kind == "custom_tool_call":
                yield self._event(f"{name}.delta", **at, delta=item["input"])
            own = {k: whole[k] for k in (key, "name", "logprobs") if k in whole}
            yield self._event(f"{name}.done", **at, **own)
            if has_parts:
                yield self._event("content_part.done", **at, part=whole)
            yield self._event("output_item.done", output_index=change.place, item=item)

    def _kind(self, block: Block) -> str:
        if block.kind != "call":
            return "message" if block.kind == "content" else "reasoning"
        is_custom = isinstance(self._tools.get(block.name, ("", None))[1], Custom)
        return "custom_tool_call" if is_custom else "function_call"

    def _id(self, block: Block) -> str:
        return self._ids.setdefault(block, f"{_KINDS[self._kind(block)][0]}_{uuid.uuid4().hex}")

    def _item(self, block: Block, is_done: bool) -> Json:
        status = ("completed" if block.is_whole else "incomplete") if is_done else "in_progress"
        item: Json = {"id": self._id(block), "type": self._kind(block), "status": status}
        if block.kind == "call":
            namespace, tool = self._tools.get(block.name, ("", None))
            item |= {"call_id": block.id, "name": tool.name if tool else block.name}
            item |= {"namespace": namespace} if namespace else {}
            if not isinstance(tool, Custom):
                return item | {"arguments": block.text if is_done else ""}
            arguments = json.loads(block.text) if is_done and block.is_whole else {}
            return item | {"input": str(arguments.get("input", ""))}
        item["content"] = [self._part(block)] if is_done else []
        if block.kind == "content":
            return item | {"role": "assistant"}
        # Some clients send back only this.
        return item | {
            "summary": [],
            "encrypted_content": encode_reasoning(block.text) if is_done else None,
        }

    def _part(self, block: Block) -> Json:
        if block.kind == "reasoning":
            return {"type": "reasoning_text", "text": block.text}
        part = {"type": "output_text", "text": block.text, "annotations": []}
        return part | self._logprobs(block, block.spelling)

    def _logprobs(self, block: Block, spelling: Any) -> Json:
        job = self.reply.job
        own = [*map(job.logprobs, spelling)] if job.vocabulary else []
        return {"logprobs": own} if block.kind == "content" else {}
