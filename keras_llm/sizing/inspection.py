"""`keras_llm.inspect`: what a model is, and how much memory it needs."""

import functools
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any, overload

from keras_llm.architecture.parameters import count_parameters
from keras_llm.architecture.quantization import SCALED
from keras_llm.sizing import counts, dials, explain
from keras_llm.sizing.meshes import TrainingPlan, plan_training
from keras_llm.sizing.reading import Reading, read_source
from keras_llm.sizing.tables import Displayed, Table
from keras_llm.sizing.training import LORA_RANK, training_memory
from keras_llm.utils.plots import figure
from keras_llm.utils.units import (
    parse_bytes,
    parse_count,
    parse_dtype,
    show_bytes,
    show_count,
    size_of,
)

SourceName = str | os.PathLike[str]
_TRAINING_CONTEXT, _MOST_DEVICES = 1024, 4096
_RECIPES = {
    "full": (False, None),
    "full, rematerialised": (True, None),
    "LoRA": (False, LORA_RANK),
    "LoRA, rematerialised": (True, LORA_RANK),
}


class Inspection(Displayed):
    """The sizes of one model. It prints as tables, in a terminal and in Jupyter.

    Attributes:
        name: The source's short name.
        parameters: All learned numbers, as transformers counts them, with any vision tower.
        active_parameters: Those without the experts that a token does not choose.
        parameters_by_component: `parameters`, divided up.
        weight_bytes: The parameters in `dtype`. For q8 and q4, what the quantized model holds.
        flops_per_token: The operations that decode one token at `context`.
        kv_cache_elements_per_token: What a token adds to the cache while no window is full.
        kv_cache_bytes: The cache of `batch_size` sequences of `context` tokens, in `kv_dtype`.
        mha_cache_bytes: The same, had every head of every layer kept its own keys and values.
        training_plans: With `train`, a `TrainingPlan` for `"full"` and one for `"LoRA"`.
        notes: Fields that are missing or ignored, and whatever else qualifies the figures.
    """

    def __init__(
        self,
        reading: Reading,
        context: int | None,
        batch_size: int,
        dtype: str,
        kv_dtype: str,
        explained: bool,
        devices: tuple[int, int] | None = None,
    ) -> None:
        """`devices` are how many to train on, and the bytes of each."""
        self._config, self._explained, self._devices = reading.config, explained, devices
        a = self._architecture = reading.config.architecture
        self.name, self.family = reading.name, reading.config.family.name
        self.context, self.batch_size = context or a.context, batch_size
        if devices and not context:
            self.context = min(a.context, _TRAINING_CONTEXT)
        self.dtype, self.kv_dtype = dtype, kv_dtype
        self.parameters_by_component = counts.parameters_by_component(a)
        if reading.tower:
            self.parameters_by_component["vision tower"] = reading.tower.count_parameters()
        self.parameters = sum(self.parameters_by_component.values())
        self.active_parameters = counts.active_parameters(a) + self.parameters - count_parameters(a)
        self.weight_bytes = counts.stored_bytes(a, dtype) + counts.tower_bytes(reading.tower, dtype)
        self.flops_per_token = counts.flops_per_token(a, self.context)
        self.kv_cache_elements_per_token = counts.cache_elements(a, 1)
        self.kv_cache_bytes = self._cache_bytes(self.context)
        plain = counts.plain_cache_elements(a) * self.context * batch_size
        self.mha_cache_bytes = size_of(plain, kv_dtype)
        self.training_plans: dict[str, TrainingPlan] = {}
        if devices:
            plan = functools.partial(
                plan_training, self._config, *devices, self.context, batch_size
            )
            self.training_plans = {"full": plan(dtype), "LoRA": plan(dtype, LORA_RANK)}
        self.notes = list(reading.notes)
        if self.context > a.context:
            self.notes.append(f"The context is past this config's limit of {a.context:,} tokens.")
        if any(plan.mesh["tensor"] > 1 for plan in self.training_plans.values()):
            self.notes.append("On Torch, tensor parallelism leaves the activations whole.")
        if kv_dtype.startswith("int"):
            self.notes.append(
                f"The cache is counted in {kv_dtype}. Quantized weights usually go with a 16-bit "
                "cache: set its dtype to bfloat16 to count that."
            )

    def to_dict(self) -> dict[str, Any]:
        """What `keras-llm inspect --json` prints."""
        figures = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        figures |= {"dials": dials.describe(self._architecture), "training_bytes": self._training()}
        figures["training_plans"] = {
            name: asdict(plan) | {"flags": plan.flags, "bytes": plan.memory.total}
            for name, plan in self.training_plans.items()
        }
        if self._explained:
            figures["fields"] = {k: explain.meaning(self._config, k) for k in self._config.fields}
            figures["traps"] = list(explain.traps(self._config))
        return figures

    def plot(self, file: SourceName | None = None) -> Any:
        """Draw memory against context. Gives the matplotlib figure, and saves it to `file`."""
        return Comparison([self]).plot(file)

    def _cache_bytes(self, tokens: int) -> int:
        return self.batch_size * counts.cache_bytes(self._architecture, tokens, self.kv_dtype)

    def _training(self) -> dict[str, dict[str, int]]:
        step = (self._config, self.context, self.batch_size, self.dtype)
        memories = {name: training_memory(*step, *recipe) for name, recipe in _RECIPES.items()}
        return {name: asdict(m) | {"total": m.total} for name, m in memories.items()}

    def _verdict(self) -> str:
        sparse = self.active_parameters < self.parameters
        kind = f"{show_count(self.active_parameters)} active" if sparse else "dense"
        return (
            f"{self.name}: {self.family}, {show_count(self.parameters)} parameters ({kind}). "
            f"{self.batch_size:,} x {self.context:,} tokens need "
            f"{show_bytes(self.weight_bytes + self.kv_cache_bytes)}: "
            f"{show_bytes(self.weight_bytes)} of {self.dtype} weights and "
            f"{show_bytes(self.kv_cache_bytes)} of cache."
        )

    def _sections(self) -> dict[str, dict[str, str]]:
        a, per_token = self._architecture, self.kv_cache_elements_per_token
        savers = ", ".join(dials.cache_savers(a, self.context))
        ratio = self.mha_cache_bytes / max(self.kv_cache_bytes, 1)
        saving = f"{ratio:.3g}x ({savers})" if savers else "none"
        cache = {
            "Context": f"{self.batch_size:,} x {self.context:,} tokens",
            "Per token": f"{per_token:,} elements, {show_bytes(size_of(per_token, self.kv_dtype))}",
            "At the context": f"{show_bytes(self.kv_cache_bytes)} ({self.kv_cache_bytes:,} bytes)",
            "With plain MHA": show_bytes(self.mha_cache_bytes),
            "Saving": saving,
        }
        if state := counts.state_bytes(a, self.kv_dtype):
            cache["Of it, recurrent state"] = show_bytes(state * self.batch_size)
        parts = self.parameters_by_component.items()
        return {
            "Dials": {
                "Shape": f"{len(a.blocks)} layers of {a.hidden_size:,}",
                "Vocabulary": f"{a.vocab_size:,}",
                **dials.describe(a),
            },
            "Parameters": {
                "Total": f"{self.parameters:,}",
                "Active per token": f"{self.active_parameters:,}",
                f"Weights in {self.dtype}": show_bytes(self.weight_bytes),
                "FLOPs per token": show_count(self.flops_per_token, (" K", " M", " G", " T")),
                **{f"In {name}": f"{n:,} ({n / self.parameters:.1%})" for name, n in parts},
            },
            f"KV cache in {self.kv_dtype}": cache,
        }

    def _details(self) -> Iterator[str | Table]:
        training = self._training()
        yield Table(
            [[f"Training {self.name}", *training["full"]]]
            + [[name, *map(show_bytes, sizes.values())] for name, sizes in training.items()]
        )
        if self._devices:
            count, room = self._devices
            rows = [[f"On {count} x {show_bytes(room)}", "flags", "each holds"]]
            for name, plan in self.training_plans.items():
                held = show_bytes(plan.memory.total) + ("" if plan.fits else ", which is too much")
                rows.append([name, plan.flags or "none", held])
            yield Table(rows)
        if self._explained:
            rows = [
                [
                    name,
                    json.dumps(value, ensure_ascii=False)[:40],
                    explain.meaning(self._config, name),
                ]
                for name, value in self._config.fields.items()
            ]
            yield Table([[f"Fields of {self.name}", "value", "meaning"], *rows])
            yield "\n".join(f"Trap: {trap}" for trap in explain.traps(self._config))

    def _parts(self) -> Sequence[str | Table]:
        return Comparison([self])._parts()


class Comparison(Displayed, tuple[Inspection, ...]):
    """Several inspections, which print side by side."""

    def plot(self, file: SourceName | None = None) -> Any:
        """Draw memory against context. Gives the matplotlib figure, and saves it to `file`."""
        with figure(file) as drawing:
            axes = drawing.subplots()
            for one in self:
                tokens = [one.context * step // 200 for step in range(201)]
                memory = [(one.weight_bytes + one._cache_bytes(n)) / 2**30 for n in tokens]
                axes.plot(tokens, memory, label=f" {one.name}".replace("$", r"\$"))
            axes.set(xlabel="Context (tokens)", ylabel="Weights and cache (GiB)", xlim=0, ylim=0)
            axes.set_title(f"{self[0].dtype} weights, batch of {self[0].batch_size}")
            axes.grid(alpha=0.3)
            axes.legend()
        return drawing

    def _parts(self) -> Sequence[str | Table]:
        parts: list[str | Table] = ["\n".join(one._verdict() for one in self)]
        sections = [one._sections() for one in self]
        for title in sections[0]:
            labels = dict.fromkeys(label for each in sections for label in each[title])
            rows = [[title, *(one.name for one in self)]]
            rows += [[k, *(each[title].get(k, "-") for each in sections)] for k in labels]
            if title == "Dials":
                baseline = {"Dials": "GPT-2 had", "Shape": "12 layers of 768"}
                baseline |= {"Vocabulary": "50,257"} | dials.GPT2
                rows = [[*row, baseline[row[0]]] for row in rows]
            parts.append(Table(rows))
        parts += [part for one in self for part in one._details()]
        parts.append(
            f"Training is one AdamW step at the same batch and context; LoRA has rank {LORA_RANK}. "
            "A fused attention kernel does without the attention column."
        )
        if notes := [f"Note on {one.name}: {note}" for one in self for note in one.notes]:
            parts.append("\n".join(notes))
        return parts


@overload
def inspect(source: SourceName, /, **options: Any) -> Inspection: ...
@overload
def inspect(source: SourceName, /, *others: SourceName, **options: Any) -> Comparison: ...
def inspect(  # type: ignore[misc]
    source: SourceName,
    /,
    *others: SourceName,
    context: int | str | None = None,
    batch_size: int | None = None,
    dtype: str = "bfloat16",
    kv_dtype: str | None = None,
    family: str | None = None,
    explain: bool = False,
    revision: str | None = None,
    train: bool = False,
    devices: int | None = None,
    memory: str | float | None = None,
) -> Inspection | Comparison:
    """Work out a model's sizes from its config alone.

    Args:
        source: A preset's name, a config file, a folder or a Hub id.
        context: Tokens in a sequence, as `32768` or `"32k"`. The default is the config's limit.
        batch_size: The number of sequences. The default is one for each device.
        dtype: Of the weights: float32, bfloat16, float16, float8, q8, q4, int8 or int4.
        kv_dtype: Of the cache. The default is `dtype`; for q8 and q4 it is float16.
        family: The `model_type` of a config that has none.
        explain: Also say what each field means, and where the file misleads.
        revision: A branch, tag or commit on the Hub.
        train: Propose a mesh to train on. The default context is then 1,024, as in training.
        devices: How many there are to train on.
        memory: Of one of them, as `"80GB"`.
        *others: Further sources, to compare with it.

    Returns:
        An `Inspection`; for several sources, a tuple of them.

    Example:
        >>> keras_llm.inspect("qwen3-8b").parameters
        8190735360
    """
    tokens = None if context is None else parse_count(context, "context")
    if train != (memory is not None) or (devices is not None and not train):
        raise ValueError("train goes with the memory of one device, and the number of devices.")
    count = parse_count(1 if devices is None else devices, "devices", _MOST_DEVICES)
    cluster = None if memory is None else (count, parse_bytes(memory, "memory"))
    batch = parse_count(count if batch_size is None else batch_size, "batch_size")
    dtype = parse_dtype(dtype, also=SCALED)
    kv_dtype = parse_dtype(kv_dtype or ("float16" if dtype in SCALED else dtype), "kv_dtype")
    sizes = tokens, batch, dtype, kv_dtype
    inspections = [
        Inspection(read_source(each, family, revision), *sizes, explain, cluster)
        for each in (source, *others)
    ]
    return Comparison(inspections) if others else inspections[0]
