"""Compares a model with transformers, block by block, live or against a recorded file."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import safetensors

from keras_llm.checkpoints.gguf.source import GgufSource
from keras_llm.checkpoints.opening import open_source
from keras_llm.checkpoints.writer import write_file
from keras_llm.utils.outputs import staged_file

if TYPE_CHECKING:
    from keras_llm.models import CausalLM

TOLERANCE = 1e-3
LENGTH = 24
_KEPT_COLUMNS = 128  # of each recorded array, so that a file is small enough to commit


@dataclass(frozen=True)
class Reference:
    """What transformers computed in float32 for `token_ids` [1, T].

    `outputs` has the embeddings, each block's output and the logits, in order, as [T, N]. They
    are the columns `columns[name]` of the whole arrays.
    """

    token_ids: np.ndarray
    outputs: dict[str, np.ndarray]
    columns: dict[str, np.ndarray]
    transformers_version: str

    def save(self, path: Path) -> None:
        arrays = {"token_ids": self.token_ids}
        for name, output in self.outputs.items():
            kept = np.unique(np.linspace(0, output.shape[1] - 1, _KEPT_COLUMNS).astype(int))
            if name == "logits":  # with every position's likeliest token
                kept = np.union1d(kept, output.argmax(axis=1))
            arrays[name] = np.ascontiguousarray(output[:, kept])
            arrays[f"{name} columns"] = self.columns[name][kept].astype("int32")
        with staged_file(path) as new:
            write_file(new, arrays, {"transformers": self.transformers_version})

    @classmethod
    def load(cls, path: Path) -> Reference:
        try:
            with safetensors.safe_open(path, "numpy") as file:
                names = _stage_names((len(file.keys()) - 1) // 2 - 2)
                return cls(
                    file.get_tensor("token_ids"),
                    {name: file.get_tensor(name) for name in names},
                    {name: file.get_tensor(f"{name} columns") for name in names},
                    file.metadata()["transformers"],
                )
        except (safetensors.SafetensorError, KeyError, TypeError) as error:
            raise ValueError(f"{path} is not a file of reference logits: {error}") from error


@dataclass(frozen=True)
class Stage:
    """The largest difference at one point of the model, and the most that counts as none."""

    name: str
    error: float
    allowed: float

    @property
    def agrees(self) -> bool:
        return self.error <= self.allowed


def _stage_names(blocks: int) -> list[str]:
    return ["embeddings", *(f"block {index}" for index in range(blocks)), "logits"]


def record(
    source: str | os.PathLike[str], revision: str | None = None, length: int = LENGTH
) -> Reference:
    """Run transformers on seeded random tokens."""
    files = open_source(source, revision)
    config, given = files.config(), dict[str, Any](revision=revision, trust_remote_code=False)
    if isinstance(files, GgufSource):  # transformers dequantizes it
        source = files.hub.name if files.hub else files.folder
        given["gguf_file"] = files.files[0]
    try:
        import torch
        import transformers
    except ImportError as error:
        raise ImportError(
            "Comparing with transformers needs it and Torch. Install keras_llm's `verify` extra, "
            "or give a recorded file with --reference."
        ) from error
    judge = _load_judge(transformers, source, given)
    blocks = next(
        module
        for name, module in judge.named_modules()
        if isinstance(module, torch.nn.ModuleList)
        and name.endswith(("model.layers", "transformer.h", "gpt_neox.layers"))
        and "vision" not in name
    )
    outputs: list[Any] = []

    def keep(x: Any) -> None:  # Gemma 3n has an axis of streams in front
        outputs.append(torch.cat(list(x), dim=-1) if x.ndim == 4 else x.clone())

    blocks[0].register_forward_pre_hook(lambda _, inputs: keep(inputs[0]))
    for block in blocks:
        block.register_forward_hook(lambda _, inputs, output: keep(output))
    a = config.architecture
    # The top of a vocabulary holds the tokens that stand for images.
    token_ids = np.random.default_rng(0).integers(
        0, int(a.vocab_size * 0.9), (1, min(length, a.context))
    )
    with torch.no_grad():
        logits = judge(input_ids=torch.from_numpy(token_ids), use_cache=False).logits
    named = dict(zip(_stage_names(len(blocks)), [*outputs, logits], strict=True))
    return Reference(
        token_ids.astype("int32"),
        {name: output[0].numpy() for name, output in named.items()},
        {name: np.arange(output.shape[-1]) for name, output in named.items()},
        transformers.__version__,
    )


def _load_judge(transformers: Any, source: str | os.PathLike[str], given: dict[str, Any]) -> Any:
    config = transformers.AutoConfig.from_pretrained(source, **given)
    multimodal = hasattr(config, "text_config") or config.model_type == "mistral4"  # listed so
    auto = (
        transformers.AutoModelForImageTextToText
        if multimodal
        else transformers.AutoModelForCausalLM
    )
    options = {
        "dtype": "float32",
        "attn_implementation": "eager",
        "experts_implementation": "eager",
    }
    if getattr(config, "quantization_config", {}).get("quant_method") == "mxfp4":
        options["quantization_config"] = transformers.Mxfp4Config(dequantize=True)
    return auto.from_pretrained(source, **given, use_safetensors=True, **options).eval()


def compare(model: CausalLM, reference: Reference, tolerance: float = TOLERANCE) -> list[Stage]:
    """Logits may differ by `tolerance`; a residual stream by a tenth of it times its size."""
    from keras_llm.backends import backend
    from keras_llm.backends.kernel_calls import in_plain_call, setting
    from keras_llm.generation.tokens import check_ids
    from keras_llm.models.decoder import decoder_of

    decoder = decoder_of(model)
    names = _stage_names(len(decoder.layers))
    if names != list(reference.outputs):
        raise ValueError(
            f"The reference has {len(reference.outputs) - 2} blocks and the model "
            f"{len(decoder.layers)}: it was recorded from another model."
        )
    check_ids(reference.token_ids[0], decoder.architecture.vocab_size, "The reference")
    with backend.exact_products(), setting(in_plain_call, False):
        trace = model.trace(reference.token_ids, ["layers.0.input", "layers.*.output", "logits"])
    stages = []
    for name, output in zip(names, trace.values(), strict=True):
        expected, columns = reference.outputs[name], reference.columns[name]
        if columns.max() >= output.shape[-1]:
            raise ValueError(
                f"The reference's {name} is wider than the model's: it is another model's."
            )
        errors = np.abs(output[0][:, columns] - expected).max(axis=1)
        allowed = np.full(len(errors), tolerance)
        if name != "logits":  # token by token: a first token's stream can be 1,000 times the rest
            allowed = tolerance / 10 * np.abs(expected).max(axis=1).clip(min=1e-3)
        worst = np.argmax(errors / allowed)
        stages.append(Stage(name, float(errors[worst]), float(allowed[worst])))
    return stages
