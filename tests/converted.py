"""Tiny GGUF files from llama.cpp's own converter, with transformers' logits for their weights.

`python tests/converted.py LLAMA_CPP_SOURCE` writes those that are missing.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

import tiny_vision
from keras_llm.families.tiny import CONFIGS, LLAMA3, YARN
from tiny import FIXTURES, judged_logits, write_checkpoint

FOLDER = FIXTURES / "gguf"
IDS = np.random.default_rng(0).integers(3, 80, (1, 20))
# A file cannot say all that a config can. These changes leave what it does say.
_NO_WINDOW = {"use_sliding_window": False, "sliding_window": None}
_NO_HEAD_DIM = {"head_dim": 4}
_HYBRID = _NO_HEAD_DIM | {"mamba_proj_bias": False, "mamba_d_head": 8}
_CHANGES = {
    **dict.fromkeys(("smollm3", "mistral", "qwen2", "qwen2_moe"), _NO_WINDOW),
    "ministral3": {
        "rope_parameters": CONFIGS["ministral3"]["rope_parameters"]
        | {"mscale": 1.0, "mscale_all_dim": 1.0, "beta_fast": 2.0, "beta_slow": 0.5}
    },
    "mistral4": {  # the converter leaves the queries' growth out
        "rope_parameters": YARN
        | {"rope_theta": 1e4, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.0}
    },
    "qwen3_moe": {"norm_topk_prob": True, "mlp_only_layers": []},
    "qwen3_next": {"mlp_only_layers": []},
    "gemma2": {"query_pre_attn_scalar": 8},
    "gemma3": {"query_pre_attn_scalar": 8, "attn_logit_softcapping": None}
    | {"sliding_window_pattern": 6, "num_hidden_layers": 6},
    "gemma3n": {"intermediate_size": 24},
    "deepseek_v3": {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    "glm4_moe_lite": {"first_k_dense_replace": 1},
    "phi3": {"original_max_position_embeddings": 16},
    "olmo2": {"attention_bias": False, "rope_scaling": None},
    "olmo3": {"rope_scaling": YARN | {"attention_factor": 1.3}},
    "granite": _NO_HEAD_DIM,
    "granitemoehybrid": _HYBRID,
    "exaone4": {"rope_scaling": LLAMA3},
    "gpt_oss": {"swiglu_limit": 7.0},
    "lfm2": {"conv_bias": False},
    "nemotron_h": {"hybrid_override_pattern": "ME*E", "mlp_bias": False, "mamba_head_dim": 16},
    "llama4": {"num_hidden_layers": 4, "no_rope_layer_interval": 4}
    | {"attention_chunk_size": 8192, "floor_scale": 8192, "attn_scale": 0.1},
    "gpt2": {"scale_attn_by_inverse_layer_idx": False, "n_ctx": 384},
    "gpt_neox": {"rotary_emb_base": 10_000},
}
_NO_GGUF = ("hyperclovax", "qwen4", "qwen4_moe")
MODELS = {n: config | _CHANGES.get(n, {}) for n, config in CONFIGS.items() if n not in _NO_GGUF}
MODELS["granite_without_experts"] = MODELS["granitemoehybrid"] | {"num_local_experts": 0}
MODELS["granite_without_mamba"] = MODELS["granitemoehybrid"] | {
    "layer_types": ["attention"] * 2,
    "position_embedding_type": "rope",
}
MODELS["nemotron_h_dense"] = MODELS["nemotron_h"] | {"hybrid_override_pattern": "M-*-"}
WITH_MMPROJ = (
    "idefics3 gemma3 gemma4 gemma4_moe gemma4_unified mistral3 llama4 qwen2_5_vl qwen3_vl qwen3_5"
).split()


def convert(folder, file):
    """With no vocabulary."""
    import conversion
    import gguf

    config = json.loads((folder / "config.json").read_text())
    name = config["architectures"][0].replace(
        "UnifiedForCausalLM", "UnifiedForConditionalGeneration"
    )
    name = name.replace("Mistral4ForCausalLM", "Mistral3ForConditionalGeneration")
    kind = conversion.get_model_class(name)
    kind.no_mtp = True
    vocabulary = {"model": {"vocab": {str(i): i for i in range(config["vocab_size"])}}}
    (folder / "tokenizer.json").write_text(json.dumps(vocabulary | {"added_tokens": []}))
    # Read through transformers, these would lose or gain a field that the converter goes by.
    given = {"hparams": config} if folder.name in ("gpt_neox", "nemotron_h_dense") else {}
    model = kind(folder, gguf.LlamaFileType.MOSTLY_BF16, file, **given)
    for each in (model, getattr(model, "impl", model)):
        each.set_vocab = each._set_vocab_none
    model.write()


def write(name):
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_checkpoint(Path(scratch, name), MODELS[name], "bfloat16")
        logits = judged_logits(folder, IDS)
        # The converter reads configs as they are published, which transformers would respell.
        saved = json.loads((folder / "config.json").read_text())
        saved |= MODELS[name]
        if name == "nemotron_h_dense":
            del saved["num_experts_per_tok"], saved["n_routed_experts"]
        (folder / "config.json").write_text(json.dumps(saved))
        convert(folder, FOLDER / f"{name}.gguf")
        np.save(FOLDER / f"{name}.npy", logits[0, -4:])


def write_mmproj(name):
    """Of a tiny multimodal checkpoint."""
    import conversion
    import gguf
    from safetensors.torch import load_file, save_file

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(shutil.copytree(tiny_vision.FOLDER / name, Path(scratch, name)))
        config = json.loads((folder / "config.json").read_text())
        if name == "gemma4_unified":  # the converter takes one for granted
            config["audio_config"] = {"audio_embed_dim": 8}
        (folder / "config.json").write_text(json.dumps(config))
        kind = conversion.get_model_class(config["architectures"][0], mmproj=True)
        if name == "gemma3":  # as it was published
            found = load_file(file := folder / "model.safetensors")
            save_file(
                {k.replace("tower.", "tower.vision_model."): v for k, v in found.items()}, file
            )
        model = kind(folder, gguf.LlamaFileType.ALL_F32, FOLDER / f"mmproj/{name}.gguf")
        # It numbers a projector's layers no higher than the tower's.
        model.tensor_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 4)
        model.write()


if __name__ == "__main__":
    sys.path[:0] = [sys.argv[1], f"{sys.argv[1]}/gguf-py"]
    for name in MODELS:
        if not (FOLDER / f"{name}.npy").exists():
            write(name)
    for name in WITH_MMPROJ:
        if not (FOLDER / f"mmproj/{name}.gguf").exists():
            write_mmproj(name)
