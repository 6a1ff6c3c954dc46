"""Server-sent events, kept alive while there is nothing to send."""

import json
import time
from collections.abc import AsyncIterator, Callable

from starlette.responses import StreamingResponse

from keras_llm.serving import limits
from keras_llm.serving.protocol.refusals import Json

_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


def named(event: Json) -> str:
    return f"event: {event['type']}\ndata: {json.dumps(event)}\n\n"


def response(events: AsyncIterator[str], ping: Callable[[], str]) -> StreamingResponse:
    """`events` gives an empty text now and then, as in a long prefill."""

    async def with_pings() -> AsyncIterator[str]:
        last = time.monotonic()
        async for text in events:
            if text or time.monotonic() - last >= limits.PING_SECONDS:
                yield text or ping()
                last = time.monotonic()

    return StreamingResponse(with_pings(), headers=_HEADERS, media_type="text/event-stream")
