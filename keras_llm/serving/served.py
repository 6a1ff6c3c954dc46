"""A model as a server needs it: to generate, if it has a head, and to embed."""

import sys
from dataclasses import replace

import numpy as np
from keras import ops

from keras_llm.generation.cache.manager import CacheManager
from keras_llm.generation.engine import Engine
from keras_llm.generation.generator import Generator
from keras_llm.generation.scheduler import Scheduler
from keras_llm.layers.context import ForwardContext
from keras_llm.models.calling import Caller
from keras_llm.models.causal_lm import CausalLM
from keras_llm.models.decoder import decoder_of
from keras_llm.models.generating import caller_of
from keras_llm.models.heads.embedder import Embedder, row_to_embed, usual_recipe, vector_of


class Served:
    def __init__(self, model: CausalLM | Embedder, name: str) -> None:
        decoder, self.name = decoder_of(model), name
        decoder.required_tokenizer()
        self.generates = isinstance(model, CausalLM)
        if isinstance(model, CausalLM):
            self.caller = replace(caller_of(model), as_openai=True)
            self._embedder = Embedder(model.backbone, **usual_recipe(decoder))
        else:
            engine = Engine(decoder, model.backbone.weights, decoder.cache_settings.kv_cache_dtype)
            memory = decoder.cache_settings.kv_cache_memory
            generator = Generator(engine, Scheduler(engine, memory=memory))
            self.caller, self._embedder = Caller(decoder, lambda: generator), model

    def tokens_that_fit(self) -> int:
        """Of one text, in the KV cache."""
        budget = self.caller.generator().scheduler.budget
        return budget.tokens if budget else sys.maxsize

    def row_to_embed(self, item: str | list[int], context: int) -> list[int]:
        if not item:
            raise ValueError("input has an empty text.")
        return row_to_embed(self._embedder, item, context)

    def embed(self, row: list[int], dimensions: int | None) -> np.ndarray:
        """Of length 1. It takes the steps of a prefill, which are compiled already."""
        decoder = self.caller.decoder
        with decoder.beside():
            engine, scheduler = (generator := self.caller.generator()).engine, generator.scheduler
            manager = (
                scheduler.manager.anew() if isinstance(scheduler, Scheduler) else CacheManager()
            )
            chunks = [
                decoder.final_norm(states, ForwardContext(positions, hooks=engine.hooks))
                for _, (states, positions) in engine.prefill(manager.new_cache(engine.layout), row)
            ]
            hidden = ops.concatenate(chunks, axis=1)
            vector = vector_of(self._embedder, hidden, len(row))
        if dimensions and dimensions > (width := len(vector)):
            raise ValueError(f"dimensions is {dimensions}, but this model's vectors have {width}.")
        return vector[:dimensions] / max(np.linalg.norm(vector[:dimensions]), 1e-12)
