"""OpenAI's `/v1/embeddings`, and `/v1/rerank` as Cohere and Jina have it."""

import base64
import functools
import uuid
from typing import Annotated, Literal

import numpy as np
from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from keras_llm.generation.options import PromptTooLongError
from keras_llm.serving import limits
from keras_llm.serving.protocol.bodies import Body, Fields, Many, Prompts, as_list
from keras_llm.serving.protocol.refusals import Json, as_json, at_field
from keras_llm.serving.service import Service, Target


class EmbeddingBody(Body):
    main = "input"
    input: Prompts
    dimensions: int | None = Field(None, ge=1)
    encoding_format: Literal["float", "base64"] = "float"

    def rows(self, target: Target) -> list[list[int]]:
        if len(items := as_list(self.input)) > limits.EMBEDDED_TEXTS:
            raise at_field("input", f"It has more than {limits.EMBEDDED_TEXTS} texts")
        for item in items:
            target.preparer.check_size(item)
        return [target.model.row_to_embed(item, target.runner.limits.context) for item in items]

    def encoded(self, vector: np.ndarray) -> list[float] | str:
        if self.encoding_format == "float":
            return vector.tolist()
        return base64.b64encode(vector.astype("<f4").tobytes()).decode()


async def embed(service: Service, request: Request) -> Response:
    body = await EmbeddingBody.read(request, limits.BODY_BYTES)
    target = service.target(body.model, "embed")
    compute = functools.partial(target.model.embed, dimensions=body.dimensions)
    vectors, tokens = await target.by_row(request, body, lambda: body.rows(target), compute)
    data = [
        {"object": "embedding", "index": index, "embedding": body.encoded(vector)}
        for index, vector in enumerate(vectors)
    ]
    return as_json({"object": "list", "data": data, **_usage(target, tokens)})


class Document(Fields):
    text: str


class RerankBody(Body):
    main = "documents"
    query: str = Field(min_length=1)
    documents: Annotated[Many[str | Document], Field(max_length=limits.EMBEDDED_TEXTS)]
    top_n: int | None = Field(None, ge=1)
    return_documents: bool = False
    max_tokens_per_doc: int | None = Field(None, ge=1, le=2**31)

    def texts(self) -> list[str]:
        return [each if isinstance(each, str) else each.text for each in self.documents]

    def rows(self, target: Target) -> list[list[int]]:
        codec, context = target.model.caller.codec, target.runner.limits.context
        rows = list[list[int]]()
        target.preparer.check_size(self.query)
        codec.encode(self.query, False)  # which checks it
        for text in self.texts():
            if not (most := self.max_tokens_per_doc):
                target.preparer.check_size(text)
            spans = codec.encode(text, False)[1]
            text = text[: spans[most - 1][1]] if most and len(spans) > most else text
            if len(row := target.model.reranker.row(self.query, text)) > context:
                raise PromptTooLongError(f"{len(row)} tokens with document {len(rows)}", context)
            rows.append(row)
        return rows


async def rerank(service: Service, request: Request) -> Response:
    body = await RerankBody.read(request, limits.BODY_BYTES)
    target, texts = service.target(body.model, "rerank"), body.texts()
    compute = target.model.relevance
    scores, tokens = await target.by_row(request, body, lambda: body.rows(target), compute)
    results = [
        {"index": index, "relevance_score": scores[index]}
        | ({"document": {"text": texts[index]}} if body.return_documents else {})
        for index in sorted(range(len(scores)), key=lambda index: -scores[index])[: body.top_n]
    ]
    own = {"id": uuid.uuid4().hex, "results": results, "meta": {"tokens": {"input_tokens": tokens}}}
    return as_json(own | _usage(target, tokens))


def _usage(target: Target, tokens: int) -> Json:
    return {"model": target.name, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}
