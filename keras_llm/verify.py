"""Compares a model with transformers, block by block, live or against a recorded file."""

from __future__ import annotations

import inspect
import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import safetensors

from keras_llm.architecture.vision import Tower
from keras_llm.checkpoints.gguf.source import GgufSource
from keras_llm.checkpoints.opening import open_source
from keras_llm.checkpoints.writer import write_file
from keras_llm.utils.outputs import staged_file

if TYPE_CHECKING:
    from keras_llm.models import CausalLM

TOLERANCE = 1e-3
LENGTH = 24
TOWER = "vision tower"
_KEPT_COLUMNS = 128  # of each recorded array, so that a file is small enough to commit


@dataclass(frozen=True)
class Reference:
    """What transformers computed in float32 for `token_ids` [1, T].

    `outputs` has the embeddings, each block's output and the logits, in order, as [T, N]. The
    features of a picture may follow, as `TOWER`. Each is the columns `columns[name]` of the whole.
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
                keys = list(file.keys())
                names = _stage_names(sum(key.startswith("block ") for key in keys) // 2)
                names += [TOWER] if TOWER in keys else []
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
    hf_model = _load_hf_model(transformers, source, given)
    blocks = next(
        module
        for name, module in hf_model.named_modules()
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
    # The top of a vocabulary usually holds the tokens that stand for images.
    token_ids = np.random.default_rng(0).integers(
        0, int(a.vocab_size * 0.9), (1, min(length, a.context))
    )
    placeholders = [config.outer.get(f"{kind}_token_id") for kind in ("image", "video", "audio")]
    token_ids[np.isin(token_ids, [token for token in placeholders if token])] = 0
    with torch.no_grad():
        logits = hf_model(input_ids=torch.from_numpy(token_ids), use_cache=False).logits
    named = dict(zip(_stage_names(len(blocks)), [*outputs, logits], strict=True))
    if (vision := config.vision()) and not isinstance(files, GgufSource):
        named |= _of_tower(transformers, hf_model, source, given, vision.tower)
    return Reference(
        token_ids.astype("int32"),
        {name: output[0].numpy() for name, output in named.items()},
        {name: np.arange(output.shape[-1]) for name, output in named.items()},
        transformers.__version__,
    )


def _picture(tower: Tower) -> Any:
    """Seeded noise, of 8 by 12 tokens."""
    from PIL import Image

    shape = 8 * tower.token_size, 12 * tower.token_size, 3
    return Image.fromarray(np.random.default_rng(0).integers(256, size=shape, dtype="uint8"))


def _of_tower(
    transformers: Any, hf_model: Any, source: Any, given: dict[str, Any], tower: Tower
) -> dict[str, Any]:
    """What its own processor and tower make of a picture, [1, tokens, width]."""
    import torch

    try:
        processor = transformers.AutoImageProcessor.from_pretrained(source, backend="pil", **given)
    except (ImportError, OSError, ValueError) as error:
        reason = " ".join(str(error).split())
        warnings.warn(f"The vision tower is not checked: {reason:.200}", stacklevel=3)
        return {}
    # Pixtral's processor gives its image processor this.
    options = {"patch_size": tower.token_size} if hf_model.config.model_type == "mistral3" else {}
    inputs = processor([_picture(tower)], return_tensors="pt", **options)
    taken = inspect.signature(hf_model.get_image_features).parameters
    inputs = {name: x for name, x in inputs.items() if name in taken}
    with torch.no_grad():
        found = hf_model.get_image_features(
            **inputs | {"pixel_values": inputs["pixel_values"].float()}
        )
    features = torch.cat([each.reshape(-1, each.shape[-1]) for each in found.pooler_output])
    return {TOWER: features[None]}


def _load_hf_model(transformers: Any, source: str | os.PathLike[str], given: dict[str, Any]) -> Any:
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
    from keras_llm.backends.kernel_calls import in_plain_call
    from keras_llm.generation.tokens import check_ids
    from keras_llm.models.decoder import decoder_of
    from keras_llm.models.io.tower import required_vision
    from keras_llm.models.vision.inputs import encoder_of, preparer
    from keras_llm.utils.context_variables import setting

    decoder = decoder_of(model)
    names = _stage_names(len(decoder.layers))
    if names != [name for name in reference.outputs if name != TOWER]:
        raise ValueError(
            f"The reference has {len(reference.outputs.keys() - {TOWER}) - 2} blocks and the model "
            f"{len(decoder.layers)}: it was recorded from another model."
        )
    check_ids(reference.token_ids[0], decoder.architecture.vocab_size, "The reference")
    with backend.exact_products(), setting(in_plain_call, False):
        trace = model.trace(reference.token_ids, ["layers.0.input", "layers.*.output", "logits"])
        outputs, stages = dict(zip(names, trace.values(), strict=True)), []
        if TOWER in reference.outputs:
            image = preparer(decoder)(_picture(required_vision(decoder).tower))
            outputs[TOWER] = encoder_of(decoder).encode(image)[None]
    for name, output in outputs.items():
        expected, columns = reference.outputs[name], reference.columns[name]
        if columns.max() >= output.shape[-1] or len(expected) != output.shape[1]:
            raise ValueError(
                f"The reference's {name} is not of the model's size: it is another model's."
            )
        errors = np.abs(output[0][:, columns] - expected).max(axis=1)
        allowed = np.full(len(errors), tolerance)
        if name != "logits":  # token by token: a first token's stream can be 1,000 times the rest
            allowed = tolerance / 10 * np.abs(expected).max(axis=1).clip(min=1e-3)
        worst = np.argmax(errors / allowed)
        stages.append(Stage(name, float(errors[worst]), float(allowed[worst])))
    return stages
