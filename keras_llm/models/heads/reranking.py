"""How well a document answers a query, as sentence-transformers' `CrossEncoder` judges it."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from keras_llm.text.chat.conversation import Chat
from keras_llm.text.codec import Codec

# Qwen3-Reranker was trained on these words, and any chat model can follow them.
_JUDGE = (
    "Judge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".'
)
_TASK = "Given a web search query, retrieve relevant passages that answer the query"


@dataclass(frozen=True)
class Reranker:
    """A classifier gives its one logit. A language model gives that of "yes", less that of "no".

    Attributes:
        prompt: The instruction that goes before the query.
        variables: For the chat template.
        answers: The ids of "yes" and of any "no", if the checkpoint names them.
    """

    codec: Codec
    classifies: bool
    prompt: str | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)
    answers: Sequence[int] = ()

    @functools.cached_property
    def _takes_pairs(self) -> bool:
        """Whether its chat template writes the roles `query` and `document`."""
        with contextlib.suppress(ValueError):
            chat = self._as_pair("KerasLlmQuery", "KerasLlmDocument")
            is_meant = self.classifies or self.answers or "document" in chat.template
            return bool(is_meant) and chat.text().count("KerasLlm") > 1
        return False

    def _as_pair(self, query: str, document: str) -> Chat:
        turns = {"system": self.prompt} if self.prompt else {}
        turns |= {"query": query, "document": document}
        messages = [{"role": role, "content": content} for role, content in turns.items()]
        return Chat(self.codec, messages, {"add_generation_prompt": False, **self.variables})

    def row(self, query: str, document: str) -> list[int]:
        if self._takes_pairs:
            return self._as_pair(query, document).ids()
        if self.classifies or self.answers:
            return self.codec.for_plain_text.encode((self.prompt or "") + query, document).ids
        asked = f"<Instruct>: {self.prompt or _TASK}\n<Query>: {query}\n<Document>: {document}"
        messages = [{"role": "system", "content": _JUDGE}, {"role": "user", "content": asked}]
        return Chat(self.codec, messages, {"enable_thinking": False}).ids()

    def log_odds(self, logits: Any) -> float:
        """From a language model's logits after such a row."""
        ids = self.answers or [*map(self.codec.pipeline.token_to_id, ("yes", "no"))]
        if None in ids:
            raise ValueError('model has no tokens for "yes" and "no", so it cannot rerank.')
        return float(logits[ids[0]] - sum(logits[token] for token in ids[1:]))
