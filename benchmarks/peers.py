"""The peers. Each is used as its documentation suggests, and imports its library when loaded."""

from __future__ import annotations

import json
import math
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import divergence
from benchmarks.llama_cpp import LlamaCpp
from benchmarks.worker import Contestant, perplexity


class Transformers(Contestant):
    def load(self, folder: str, dtype: str) -> None:
        import torch
        import transformers

        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        self.model = model.to(self.device)

    def whole(self, source: str, dtype: str) -> None:
        """An Idefics3, with the image processor that needs no torchvision."""
        import transformers

        kind = transformers.Idefics3Processor
        self.processor = kind(
            transformers.Idefics3ImageProcessorPil.from_pretrained(source),
            transformers.AutoTokenizer.from_pretrained(source),
            image_seq_len=64,
            chat_template=kind.get_processor_dict(source)[0]["chat_template"],
        )
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(source, dtype=dtype)

    def look(self, question: str, photo: str) -> tuple[float, int]:
        parts = [{"type": "image", "path": photo}, {"type": "text", "text": question}]
        options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
        started = time.perf_counter()
        inputs = self.processor.apply_chat_template(
            [{"role": "user", "content": parts}], add_generation_prompt=True, **options
        )
        self.model.generate(**inputs, max_new_tokens=1)
        return time.perf_counter() - started, inputs.input_ids.shape[1]

    def make(self, fields: dict[str, Any], dtype: str) -> None:
        import torch
        import transformers

        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        config = transformers.AutoConfig.for_model(**fields)
        with torch.device(self.device):
            self.model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()

    def use_static_cache(self, is_static: bool) -> None:
        """With one, transformers compiles its step on a GPU."""
        self.model.generation_config.cache_implementation = "static" if is_static else None

    def generate(self, prompts: list[list[int]], new: int, sample: bool) -> tuple[float, float]:
        import torch

        times: list[float] = []

        class Clock:
            def put(self, _: Any) -> None:
                times.append(time.perf_counter())

            def end(self) -> None:
                pass

        width = max(map(len, prompts))
        ids = torch.tensor([[0] * (width - len(p)) + p for p in prompts], device=self.device)
        options = {"temperature": 0.8, "top_k": 50, "top_p": 0.9} if sample else {}
        self.model.generate(
            input_ids=ids,
            attention_mask=ids > 0,
            max_new_tokens=new,
            do_sample=sample,
            eos_token_id=None,
            pad_token_id=0,
            streamer=Clock(),
            **options,
        )
        started, *made = times  # the prompt is streamed first
        assert len(made) == new
        return made[0] - started, (made[-1] - made[0]) / max(new - 1, 1)

    def many(self, prompts: list[list[int]], replies: list[int], slots: int) -> float:
        started = time.perf_counter()
        for at in range(0, len(prompts), slots):
            self.generate(prompts[at : at + slots], max(replies[at : at + slots]), sample=False)
        return time.perf_counter() - started

    def write_reference(self, folder: str, texts: list[str], file: str, rows: int) -> None:
        import transformers

        encode = transformers.AutoTokenizer.from_pretrained(folder).encode
        each = (encode(Path(text).read_text("utf-8"))[: rows * divergence.LENGTH] for text in texts)
        divergence.write_reference(Path(file), np.concatenate([*each]).tolist(), self._logits)

    def divergence(self, reference: str) -> float:
        return divergence.mean(Path(reference), self._logits)

    def _logits(self, row: np.ndarray) -> Any:
        import torch

        with torch.no_grad():
            return self.model(torch.tensor(row[None], device=self.device)).logits[0].float().cpu()

    def prepare_training(self, rank: int | None, shape: tuple[int, int]) -> None:
        import torch

        if rank:
            import peft

            config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
            self.model = peft.get_peft_model(self.model, config)
        self.trained = [p for p in self.model.train().parameters() if p.requires_grad]
        self.optimizer = torch.optim.AdamW(self.trained, 1e-4, fused=True)
        self.ids = torch.randint(4000, tuple(shape), device=self.device)

    def train(self, steps: int) -> float:
        import torch

        started = time.perf_counter()
        for _ in range(steps):
            loss = self.model(input_ids=self.ids, labels=self.ids, use_cache=False).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(self.trained, 1.0)
            self.optimizer.step()
            self.optimizer.zero_grad()
            loss.item()
        return (time.perf_counter() - started) / steps

    def epoch(
        self, file: str, pairs: bool, rank: int | None, size: int, options: dict[str, Any]
    ) -> tuple[float, float]:
        """Seconds for an epoch of TRL's trainer. A CPU is at its best in float32."""
        import datasets
        import peft
        import trl

        name, rows = "DPO" if pairs else "SFT", Path(file).read_text(encoding="utf-8").splitlines()
        options |= {"per_device_train_batch_size": size, "num_train_epochs": 1, "bf16": False}
        lora = rank and peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
        trainer = getattr(trl, f"{name}Trainer")(
            self.model,
            args=getattr(trl, f"{name}Config")(f"{file}.trl", save_strategy="no", **options),
            train_dataset=datasets.Dataset.from_list([*map(json.loads, rows)]),
            peft_config=lora,
        )
        return trainer.train().metrics["train_runtime"], 0.0


class Bandwidth:
    """Reads 1 GiB with Torch, by the best of three routes. Its "token" is a byte."""

    def generate(self, *_: Any) -> tuple[float, float]:
        import torch

        matrix = torch.from_numpy(np.ones((2**16, 2**12), "float32"))  # NumPy asks for huge pages
        if torch.cuda.is_available():  # 4 GiB, so that a launch takes little of the time
            matrix = matrix.cuda().repeat(4, 1)
        threads = torch.get_num_threads()
        bands, vector = matrix.view(math.gcd(threads, 64), -1, 2**12), matrix[0, :, None]
        fastest = float("inf")
        for read in [
            matrix.sum,
            lambda: (bands @ vector).sum(),
            lambda: (vector.T @ bands.view(len(bands), 2**12, -1)).sum(),
        ] * 3:
            started = time.perf_counter()
            read().item()
            fastest = min(fastest, time.perf_counter() - started)
        return 0, fastest / matrix.nbytes


class OnnxRuntime:
    """Our export, one greedy row at a time."""

    def load(self, folder: str, int8: bool, scratch: str) -> None:
        from keras_llm.export.runtime import Session

        self.folder = Path(scratch, "int8" if int8 else "float32")
        command = (sys.executable, "-m", "keras_llm", "export", folder, "--output", self.folder)
        subprocess.run([*command, "--overwrite", *["--int8"] * int8], check=True)
        self.session = Session(self.folder / "model.onnx")

    def generate(self, prompts: list[list[int]], new: int, sample: bool) -> Any:
        if sample or len(prompts) > 1 or len(prompts[0]) > 512:
            return None
        self.session.start(1)
        ids, times = np.array(prompts), [time.perf_counter()]
        for _ in range(new):
            ids = self.session.step(ids)[:, -1:].argmax(-1)
            times.append(time.perf_counter())
        return times[1] - times[0], (times[-1] - times[1]) / max(new - 1, 1)

    def weight_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.folder.glob("model.onnx*"))

    def perplexity(self, file: str) -> float:
        from keras_llm import Tokenizer

        def logits_of(ids: np.ndarray) -> np.ndarray:
            self.session.start(1)
            return self.session.step(ids)

        text = Path(file).read_text(encoding="utf-8")
        return perplexity(logits_of, Tokenizer.from_folder(self.folder).encode(text))


class OpenVino:
    """OpenVINO GenAI, with its defaults but for the prefix cache, which would skip the prefill."""

    def load(self, file: str) -> None:
        import openvino_genai

        scheduler = openvino_genai.SchedulerConfig()
        scheduler.enable_prefix_caching, scheduler.max_num_batched_tokens = False, 2048
        try:
            self.pipeline = openvino_genai.LLMPipeline(file, "CPU", scheduler_config=scheduler)
        except RuntimeError as refusal:
            print(refusal, file=sys.stderr)
            self.pipeline = None

    def generate(self, prompts: list[list[int]], new: int, sample: bool) -> Any:
        import openvino

        if not self.pipeline:
            return None
        ids = openvino.Tensor(np.array(prompts, "int64"))
        times = self.pipeline.generate(ids, max_new_tokens=new, ignore_eos=True).perf_metrics
        return times.get_ttft().mean / 1e3, times.get_tpot().mean / 1e3


class KerasHub(Contestant):
    """On JAX. It cannot stream, so decoding is the difference of two runs of one total length."""

    def load(self, folder: str, dtype: str, quantize: str | None = None) -> None:
        import keras_hub

        self.model = keras_hub.models.CausalLM.from_preset(folder, dtype=dtype, preprocessor=None)
        if quantize:
            self.model.quantize(quantize)
        self.model.compile(sampler="greedy")

    def generate(self, prompts: list[list[int]], new: int, sample: bool) -> Any:
        length = len(prompts[0])
        if sample or len(prompts) > 1 or length > 512:
            return None

        def seconds(given: int) -> float:
            ids = np.resize(prompts[0], (1, length + new)).astype("int32")
            inputs = {"token_ids": ids, "padding_mask": np.arange(length + new)[None] < given}
            started = time.perf_counter()
            self.model.generate(inputs, stop_token_ids=None)
            return time.perf_counter() - started

        one = seconds(length + new - 1)
        return one, (seconds(length) - one) / (new - 1) if new > 1 else one

    def divergence(self, reference: str) -> float:
        def logits_of(row: np.ndarray) -> np.ndarray:
            inputs = {"token_ids": row[None], "padding_mask": np.ones((1, len(row)), bool)}
            return self.model.predict_on_batch(inputs)[0]

        return divergence.mean(Path(reference), logits_of)


PEERS: dict[str, Any] = {
    "transformers": Transformers,
    "bandwidth": Bandwidth,
    "llama.cpp": LlamaCpp,
    "OpenVINO": OpenVino,
    "KerasHub": KerasHub,
    "onnxruntime": OnnxRuntime,
}
