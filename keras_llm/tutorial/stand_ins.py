"""A tiny checkpoint of each architecture, made on the spot. Those with a task are trained on it."""

import functools
import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tokenizers
from safetensors.numpy import load_file, save_file

from keras_llm.data.tokenizer import CHATML, END, START
from keras_llm.families import read_config
from keras_llm.families.gpt_oss import ROPE
from keras_llm.families.tiny import CONFIGS
from keras_llm.models import CausalLM
from keras_llm.text import Tokenizer
from keras_llm.training.methods.sft import finetune
from keras_llm.tutorial import tasks

TINY = os.environ.get("KERAS_LLM_TINY", "0") != "0"
_VOCAB = 512
_SMALL = {"hidden_size": 32, "intermediate_size": 32}
_CHANGES: dict[str, dict[str, Any]] = {
    "gpt2": {"scale_attn_by_inverse_layer_idx": False},
    "llama": {"mlp_bias": False, "tie_word_embeddings": True, "head_dim": 4},
    "qwen3": _SMALL,
    "mistral": _SMALL | {"sliding_window": 8},
    "mixtral": _SMALL | {"num_local_experts": 8, "intermediate_size": 8},
    "gemma3": _SMALL | {"sliding_window": 8, "attn_logit_softcapping": None},
    "gemma4": {"vocab_size_per_layer_input": _VOCAB},
    "deepseek_v3": _SMALL,
    "qwen3_5": _SMALL,
    "gpt_oss": _SMALL | {"rope_parameters": ROPE, "attention_bias": True},
    "lfm2": {"conv_bias": False},
    "granitemoehybrid": {"num_local_experts": 0, "mamba_proj_bias": False},
}
_TASKS = {"qwen3": tasks.capitals, "mixtral": tasks.three_kinds}
_TASKS |= dict.fromkeys(("mistral", "gemma3", "deepseek_v3", "qwen3_5"), tasks.memory)
_TRAINING: dict[str, Any] = {
    "steps": 400,
    "batch_size": 16,
    "learning_rate": 5e-3,
    "validation_fraction": 0,
}
_WITH_IMAGES = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@functools.cache
def _home() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="stand-ins-")


def is_trained(name: str) -> bool:
    return name in _TASKS and not TINY


@functools.cache
def tokenizer_folder() -> Path:
    """In the two files of a byte-level BPE. Each word of the tasks is one token."""
    rows = [row for task in {*_TASKS.values()} for row in task()[:300]]
    bpe, special = tokenizers.ByteLevelBPETokenizer(), ["<|endoftext|>", START, END]
    texts = sorted("".join(row.values()) for row in rows)
    bpe.train_from_iterator(texts, _VOCAB, 1, show_progress=False, special_tokens=special)
    (folder := Path(_home().name, "tokenizer")).mkdir()
    bpe.save_model(str(folder))
    settings = {"tokenizer_class": "Qwen2Tokenizer", "eos_token": END, "chat_template": CHATML}
    with (folder / "tokenizer_config.json").open("w", encoding="utf-8") as file:
        json.dump(settings | {"additional_special_tokens": special}, file)
    return folder


def stand_in(name: str, **changes: Any) -> Path:
    """The folder of a family's stand-in, with `changes` to its config. It is made only once."""
    return _with_tower() if name == "idefics3" else _made(name, json.dumps(changes))


@functools.cache
def _made(name: str, changes: str) -> Path:
    fields = {k: v for k, v in CONFIGS[name].items() if k not in ("rope_scaling", "attention_bias")}
    fields |= {"vocab_size": _VOCAB, "initializer_range": 0.1 if is_trained(name) else 0.25}
    fields |= _CHANGES.get(name, {}) | json.loads(changes)
    keras.utils.set_random_seed(0)
    model = CausalLM.class_for(read_config(fields))(**fields, dtype="float32")
    model.tokenizer = Tokenizer.from_folder(tokenizer_folder())
    folder = Path(tempfile.mkdtemp(dir=_home().name))
    if is_trained(name):
        finetune(model, _TASKS[name](), folder, raw=True, verbose=False, **_TRAINING)
        return folder
    for weight in model.weights:  # gains of 1 and biases of 0 would hide a mistake from the checks
        if len(weight.shape) == 1:
            weight.assign_add(keras.random.normal(weight.shape, stddev=0.25))
    model.save_pretrained(folder)
    if name == "gpt_oss":
        _draw_experts_in_mxfp4(folder)
    return folder


@functools.cache
def _with_tower() -> Path:
    folder = Path(shutil.copytree(stand_in("llama"), Path(_home().name, "multimodal")))
    pipeline = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    pipeline.add_special_tokens(["<image>", "<fake_token_around_image>", "<global-img>"])
    pipeline.save(str(folder / "tokenizer.json"))
    text = json.loads((folder / "config.json").read_bytes()) | {"vocab_size": _VOCAB + 3}
    tower = _SMALL | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 128}
    config = dict[str, Any](model_type="idefics3", image_token_id=pipeline.token_to_id("<image>"))
    config |= {"text_config": text, "vision_config": tower | {"patch_size": 16}}
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    (folder / "chat_template.jinja").write_text(_WITH_IMAGES, encoding="utf-8")
    model = CausalLM.from_pretrained(folder, "float32", load_weights=False)
    model.save_pretrained(folder / "whole")
    return folder / "whole"


def _draw_experts_in_mxfp4(folder: Path) -> None:
    tensors, draw = load_file(folder / "model.safetensors"), np.random.default_rng(0)
    for name in sorted(name for name, tensor in tensors.items() if tensor.ndim == 3):
        experts, inputs, outputs = tensors.pop(name).shape
        shape = (experts, outputs, inputs // 32)
        tensors[f"{name}_blocks"] = draw.integers(256, size=(*shape, 16), dtype="uint8")
        tensors[f"{name}_scales"] = draw.integers(120, 124, size=shape, dtype="uint8")
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_bytes())
    config["quantization_config"] = {"quant_method": "mxfp4"}
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
