"""The latest responses, in memory, for `previous_response_id`."""

import json
from collections import OrderedDict
from collections.abc import Sequence

from keras_llm.serving import limits
from keras_llm.serving.protocol.refusals import Json


class Store:
    """An LRU cache of responses. Each holds its whole conversation, and needs no other."""

    def __init__(self) -> None:
        self._kept, self._bytes = OrderedDict[str, tuple[str, list[str]]](), 0
        self._items: dict[str, Json] = {}  # of their outputs, by id

    def keep(self, response: Json, inputs: Sequence[Json]) -> None:
        text, items = json.dumps([response, inputs]), [item["id"] for item in response["output"]]
        self._kept[response["id"]], self._bytes = (text, items), self._bytes + len(text)
        self._items |= dict(zip(items, response["output"], strict=True))
        while len(self._kept) > limits.STORED_RESPONSES or self._bytes > limits.STORED_BYTES:
            self.delete(next(iter(self._kept)))

    def get(self, id: str) -> tuple[Json, list[Json]] | None:
        """The response, and the items that led to it."""
        if id not in self._kept:
            return None
        self._kept.move_to_end(id)
        response, inputs = json.loads(self._kept[id][0])
        return response, inputs

    def item(self, id: str) -> Json | None:
        return self._items.get(id)

    def delete(self, id: str) -> None:
        text, items = self._kept.pop(id)
        self._bytes -= len(text)
        for item in items:
            del self._items[item]
