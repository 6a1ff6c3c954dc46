"""A model as a server needs it. One that generates can also embed and rerank."""

import sys
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from keras import ops

from keras_llm.backends import Tensor, backend
from keras_llm.generation.cache.manager import CacheManager, KVCache
from keras_llm.generation.engine import Engine
from keras_llm.generation.generator import Generator
from keras_llm.generation.scheduler import Scheduler
from keras_llm.layers.context import ForwardContext
from keras_llm.models.causal_lm import CausalLM
from keras_llm.models.decoder import decoder_of
from keras_llm.models.generation.calling import Caller
from keras_llm.models.generation.methods import caller_of
from keras_llm.models.heads import feeding
from keras_llm.models.heads.classifier import Classifier
from keras_llm.models.heads.embedder import Embedder, row_to_embed, usual_recipe, vector_of
from keras_llm.models.heads.reranking import Reranker

Purpose = Literal["generate", "embed", "rerank"]


class Served:
    """A loaded model, with its name and purpose. `reranking` has a `Reranker`'s arguments."""

    def __init__(
        self, model: CausalLM | Embedder | Classifier, name: str, reranking: Any = None
    ) -> None:
        decoder, self.name, self._model = decoder_of(model), name, model
        decoder.required_tokenizer()
        if isinstance(model, CausalLM):
            self.caller = replace(caller_of(model), as_openai=True)
        else:
            engine = Engine(decoder, model.backbone.weights, decoder.cache_settings.kv_cache_dtype)
            memory = decoder.cache_settings.kv_cache_memory
            generator = Generator(engine, Scheduler(engine, memory=memory))
            self.caller = Caller(decoder, lambda: generator)
        if isinstance(model, Classifier) and model.num_labels != 1:
            raise ValueError(f"{name} has {model.num_labels} labels. A reranker has one.")
        self.purpose: Purpose = (
            "rerank" if reranking or isinstance(model, Classifier) else "generate"
        )
        if isinstance(model, Embedder):
            self.purpose, self._embedder = "embed", model
        else:
            self._embedder = Embedder(model.backbone, **usual_recipe(decoder))
        self.reranker = Reranker(
            self.caller.codec, isinstance(model, Classifier), **reranking or {}
        )

    def tokens_that_fit(self) -> int:
        """Of one text, in the KV cache."""
        budget = self.caller.generator().scheduler.budget
        return budget.tokens if budget else sys.maxsize

    def row_to_embed(self, item: str | list[int], context: int) -> list[int]:
        if not item:
            raise ValueError("input has an empty text.")
        return row_to_embed(self._embedder, item, context)

    def embed(self, row: list[int], dimensions: int | None) -> np.ndarray:
        """The row's embedding, cut to `dimensions` and L2-normalised."""
        with self.caller.decoder.on_its_device():
            vector = vector_of(self._embedder, self.hidden_states(row), len(row))
        if dimensions and dimensions > (width := len(vector)):
            raise ValueError(f"dimensions is {dimensions}, but this model's vectors have {width}.")
        return vector[:dimensions] / max(np.linalg.norm(vector[:dimensions]), 1e-12)

    def relevance(self, row: list[int]) -> float:
        """From 0 to 1, for one of the `reranker`'s rows."""
        with self.caller.decoder.on_its_device():
            if isinstance(model := self._model, Classifier):
                last = max(np.flatnonzero(np.array(row) != model.pad_token_id), default=0)
                odds = backend.to_numpy(model.score(self.hidden_states(row)[:, last])).item()
            else:
                logits = self.caller.generator().engine.logits_after(self._new_cache(), row)
                odds = self.reranker.log_odds(backend.to_numpy(logits)[0].astype("float32"))
        return float(np.exp(-np.logaddexp(0, -odds)))

    def hidden_states(self, row: list[int]) -> Tensor:
        """[1, T, width], padded on the right. A prefill's steps are compiled already."""
        decoder, engine = self.caller.decoder, self.caller.generator().engine
        with decoder.on_its_device():
            if decoder.architecture.is_two_way:  # which has to see all of a text at once
                inputs = feeding.padded([row], decoder.architecture.context)
                return ops.convert_to_tensor(self._model.backbone.predict_on_batch(inputs))
            chunks = [
                decoder.final_norm(states, ForwardContext(positions, hooks=engine.hooks))
                for _, (states, positions) in engine.prefill(self._new_cache(), row)
            ]
            return ops.concatenate(chunks, axis=1)

    def _new_cache(self) -> KVCache:
        """In pools of its own, since the scheduler's belong to its thread."""
        generator = self.caller.generator()
        scheduler = generator.scheduler
        manager = scheduler.manager.anew() if isinstance(scheduler, Scheduler) else CacheManager()
        return manager.new_cache(generator.engine.layout)
