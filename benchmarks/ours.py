"""keras_llm as a contestant."""

from __future__ import annotations

import csv
import math
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import keras
import numpy as np

import keras_llm
from benchmarks import divergence
from benchmarks.worker import Contestant, perplexity
from keras_llm.architecture.quantization import choose_quantization
from keras_llm.backends import backend
from keras_llm.data.corpus import Corpus, RowFormat
from keras_llm.families import read_config
from keras_llm.generation.engine import SHORTEST_CHUNK
from keras_llm.generation.requests import RequestParams
from keras_llm.layers.context import ForwardContext
from keras_llm.models.building import zero_weights
from keras_llm.models.changes import lora
from keras_llm.models.generation.generators import generator_for
from keras_llm.models.generation.methods import caller_of
from keras_llm.training.batches import Batches
from keras_llm.training.methods.dpo import Pairs
from keras_llm.training.objectives import DpoLoss, Objective
from keras_llm.training.run import compiled_step
from keras_llm.training.settings import read_settings

_GREEDY = {"temperature": 0, "stop_token_ids": []}


def _size(shape: tuple[int, ...], dtype: str) -> int:
    return math.prod(shape) * np.dtype(dtype).itemsize


def _random_like(weight: keras.Variable) -> Any:
    """Timing does not depend on the values, so one row of them is repeated."""
    row = np.random.default_rng(0).normal(0, 0.02, weight.shape[-1])
    if len(weight.shape) == 1:
        row = np.ones_like(row)
    elif "int8" in weight.dtype:
        row = np.random.default_rng(0).integers(1, 100, row.shape)
    elif "_scales_" in weight.name:
        row = row / 10
    return keras.ops.copy(keras.ops.broadcast_to(keras.ops.cast(row, weight.dtype), weight.shape))


class _Rows(list):
    """Stands for a corpus of full rows."""

    layout = RowFormat(0, 0, packed=True, replies_only=False)
    images = SimpleNamespace(of=lambda index: ())

    def overhang(self) -> int:
        return 0


class Ours(Contestant):
    def load(
        self, folder: str, dtype: str, quantize: str | None = None, cache: str | None = None
    ) -> None:
        self.model = keras_llm.from_pretrained(
            folder, dtype, quantize=quantize, kv_cache_dtype=cache
        )

    def make(self, fields: dict[str, Any], dtype: str, format: str | None = None) -> None:
        """With random weights that are drawn on the device, so that no file has to be written."""
        config = read_config(fields)
        with zero_weights(format and choose_quantization(config.architecture, format)):
            self.model = keras_llm.CausalLM.class_for(config)(**fields, dtype=dtype)
        for weight in self.model.weights:
            weight.assign(_random_like(weight))

    def convert(self, quantize: str, folder: str, file: str) -> list[float]:
        keras_llm.from_pretrained(folder, quantize=quantize).save_gguf(file)
        return []

    def calibrate(
        self, data: str | None, gigabytes: float, folder: str, file: str
    ) -> tuple[float, int]:
        """The seconds, and the peak memory."""
        started = time.perf_counter()
        keras_llm.quantize(folder, file, calibration=data, gigabytes=gigabytes, overwrite=True)
        return time.perf_counter() - started, self.peak_bytes()

    def device(self) -> dict[str, Any]:
        return vars(backend.describe_device())

    def _forget_prompts(self) -> None:
        """Or a later round would find its text in the cache."""
        while generator_for(self.model).scheduler.manager.evict():
            pass

    def look(self, question: str, photo: str) -> tuple[float, int]:
        parts = [{"type": "image", "image": photo}, {"type": "text", "text": question}]
        messages, started = [{"role": "user", "content": parts}], time.perf_counter()
        self.model.chat(messages, max_new_tokens=1)
        return time.perf_counter() - started, self.model.prepare_inputs(messages)["token_ids"].size

    def generate(self, prompts: list[list[int]], new: int, sample: bool) -> tuple[float, float]:
        """Seconds to the first token, and for each later one. It is `generate_ids`' own loop."""
        given = _GREEDY | ({"temperature": 0.8, "top_k": 50, "top_p": 0.9} if sample else {})
        # A short prompt may be read a token in each step, while the other rows run.
        given["max_new_tokens"] = new + SHORTEST_CHUNK * (len(prompts) > 1)
        given["adapter"] = [*self.model._decoder.adapters][: len(prompts)] or None
        if new == 1:
            self._forget_prompts()
        started, times = time.perf_counter(), [[] for _ in prompts]
        for index, _, event in caller_of(self.model).ids(prompts, given).events():
            times[index] += [time.perf_counter()] if event else []
        # While all the rows are in the batch.
        first, last = max(row[0] for row in times), min(row[-1] for row in times)
        steady = [moment for moment in times[-1] if first <= moment <= last][:new]
        return first - started, (steady[-1] - steady[0]) / max(len(steady) - 1, 1)

    def adapt(self, count: int, rank: int, folder: str) -> None:
        """Row by row, `generate` then takes so many adapters, on every plain projection."""
        self.model.enable_lora(rank)
        for weight in self.model.trainable_weights:
            weight.assign(_random_like(weight) / 10)
        self.model.save_adapter(folder)
        lora.remove(self.model._decoder)
        for name in map(str, range(count)):
            self.model.load_adapter(folder, name=name)

    def patch_heads(self, *task: Any) -> list[list[float]]:
        return keras_llm.interpret.activation_patching(self.model, *task).values.tolist()

    def steer(self, prompt: list[int], new: int, layer: int, vector: Any) -> list[int]:
        added = keras.ops.convert_to_tensor(vector or 0.0)
        hooks = {f"layers.{layer}.output": lambda x, context: x + added} if vector else {}
        with self.model.hooks(hooks):
            return self.model.generate_ids([prompt], max_new_tokens=new, **_GREEDY)[0]

    def many(self, prompts: list[list[int]], replies: list[int], slots: int) -> float:
        """Seconds. Each row has a limit of its own, as it would from a thread of its own."""
        resolve, given = self.model._decoder.generation_options, _GREEDY | {"batch_size": slots}
        requests = [
            RequestParams(p, resolve(given, n)) for p, n in zip(prompts, replies, strict=True)
        ]
        started, events = time.perf_counter(), generator_for(self.model).run(requests, slots)
        assert sum(bool(event) for *_, event in events) == sum(replies)
        return time.perf_counter() - started

    def many_in_fixed_batches(
        self, prompts: list[list[int]], replies: list[int], slots: int
    ) -> float:
        """The same steps, with each batch run until its last row ends."""
        started = time.perf_counter()
        for at in range(0, len(prompts), slots):
            engine, lengths = generator_for(self.model).engine, replies[at : at + slots]
            caches, logits = engine.prefilled(prompts[at : at + slots])
            for made in range(1, max(lengths)):
                tokens = backend.to_numpy(logits).argmax(-1).astype("int32")
                running = [c if made < n else None for c, n in zip(caches, lengths, strict=True)]
                logits = engine.decode(running, tokens)
        return time.perf_counter() - started

    def load_draft(self, folder: str, quantize: str) -> None:
        self.draft = keras_llm.from_pretrained(folder, quantize=quantize)

    def reply(self, question: str, new: int, options: dict[str, Any]) -> tuple[int, float]:
        """The tokens after the first, and the seconds that they took."""
        options |= {"draft": self.draft} if options.get("draft") == "model" else {}
        messages, options["max_new_tokens"] = [{"role": "user", "content": question}], new
        pieces = self.model._text_call([messages], options, chat=True).pieces()
        times = [time.perf_counter() for *_, piece in pieces if piece.event]
        return len(times) - 1, times[-1] - times[0]

    def divergence(self, reference: str) -> float:
        """In a compiled step, as when generating: a plain call would not use the kernels."""
        decoder = self.model._decoder
        step = backend.compile(
            lambda state, ids: (state, decoder(ids, ForwardContext())), self.model.weights
        )
        return divergence.mean(
            Path(reference), lambda row: backend.to_numpy(step([], row[None])[1])[0]
        )

    def cached_divergence(self, reference: str) -> float:
        """With the keys and values as the KV cache stores them."""
        engine = generator_for(self.model).engine

        def logits_of(row: np.ndarray) -> np.ndarray:
            chunks = engine.prefill(engine.new_cache(), row.tolist())
            each = (engine.logits_at(hidden, range(len(chunk))) for chunk, hidden in chunks)
            return np.concatenate([*map(backend.to_numpy, each)])

        return divergence.mean(Path(reference), logits_of)

    def chat_delays(self, turns: int) -> list[float]:
        """Seconds to the first piece of each reply."""
        self._forget_prompts()
        messages, delays = [], []
        for turn in range(turns):
            messages.append({"role": "user", "content": f"Tell me a fact about the number {turn}."})
            started = time.perf_counter()
            pieces = self.model.stream(messages, max_new_tokens=16, temperature=0)
            first = next(pieces)
            delays.append(time.perf_counter() - started)
            messages.append({"role": "assistant", "content": first + "".join(pieces)})
        return delays

    def perplexity(self, file: str) -> float:
        ids = self.model.tokenizer.encode(Path(file).read_text(encoding="utf-8"))
        return perplexity(self.model.predict_on_batch, ids)

    def prepare_training(self, rank: int | None, shape: tuple[int, int]) -> None:
        rows = np.random.default_rng(0).integers(4000, size=(64, 1, shape[1] + 1), dtype="int32")
        self._prepare(Batches, Objective(), _Rows(rows), rank, 100, *shape)
        self.batches.prepare(self.step, {})

    def _prepare(
        self, kind: type[Batches], objective: Objective, corpus: Any, rank: int | None, *sizes: int
    ) -> None:
        if rank:
            self.model.enable_lora(rank, seed=0)
        given = dict(zip(("steps", "batch_size", "context"), sizes, strict=True))
        given |= {"learning_rate": 1e-5, "weight_decay": 0.1, "validation_fraction": 0}
        settings = read_settings(given, {}, sizes[-1])
        self.step = compiled_step(self.model, settings, objective)
        self.batches = kind(corpus, None, settings, self.model._decoder)

    def train(self, steps: int, untimed: int = 1) -> float:
        """Seconds for each step after the first `untimed`, as the training loop takes it."""
        with backend.training():
            for number in range(untimed + steps):
                if number == untimed:
                    started = time.perf_counter()
                (batch,) = self.batches.of_step(number).batches
                assert math.isfinite(self.step.train_on_batch(batch, return_dict=True)["loss"])
        return (time.perf_counter() - started) / steps

    def epoch(self, file: str, pairs: bool, rank: int | None, size: int) -> tuple[float, float]:
        """Seconds for an epoch, with DPO's reference pass; and for compiling before it."""
        layout = RowFormat(1024, 2**20, False, True, kind="pairs" if pairs else "texts")
        corpus = Corpus(file, self.model.tokenizer, layout, Path(f"{file}.tokens"))
        method = (Pairs, DpoLoss(count=size)) if pairs else (Batches, Objective())
        self._prepare(*method, corpus, rank, steps := len(corpus) // size, size, 1024)
        self.batches.prepare(self.step, {})
        every = (self.batches.of_step(number)[0][0] for number in range(steps))
        shapes, compiling = {batch["tokens"].shape: batch for batch in every}, 0.0
        for batch in shapes.values() if backend.compiles_shapes else ():
            compiling -= time.perf_counter()
            self.step.train_on_batch(batch)
            compiling += time.perf_counter()
        started = time.perf_counter()
        self.batches.prepare(self.step, {})
        return time.perf_counter() - started + steps * self.train(steps, 0), compiling

    def qlora(self, folder: str, file: str, output: str, context: int) -> float:
        """Tokens/s in the second step of `finetune`."""
        options = {"quantize": "q4", "lora_rank": 8, "steps": 2, "batch_size": 1, "verbose": False}
        keras_llm.finetune(folder, file, output, context=context, validation_fraction=0, **options)
        with Path(output, "log.csv").open(encoding="utf-8") as log:
            return float([*csv.DictReader(log)][-1]["tokens_per_second"])

    def weight_bytes(self) -> int:
        return sum(_size(weight.shape, weight.dtype) for weight in self.model.weights)

    def cache_bytes(self) -> int:
        return generator_for(self.model).scheduler.manager.footprint()

    def footprint(self) -> int:
        """The peak memory of the backend once it has compiled and run something."""
        step = backend.compile(lambda state, x: (state, keras.ops.matmul(x, x)), [])
        keras.ops.convert_to_numpy(step([], np.ones((64, 64), "float32"))[1])
        return self.peak_bytes()
