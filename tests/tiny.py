"""Checkpoints of tiny configs, with random weights from transformers."""

import json
import os
import sys
from pathlib import Path

from keras_llm.families.tiny import CONFIGS

FIXTURES = Path(__file__).parent / "fixtures"

_VISION = {"hidden_size": 16, "intermediate_size": 8}
_TOWER = _VISION | {"num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_TOWER = _VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": 16}
_LLAMA4_TOWER = {"image_size": 28, "vision_output_dim": 8, "projector_input_dim": 8}
_LLAMA4_TOWER |= {"projector_output_dim": 8}
MULTIMODAL = {
    name: {
        "model_type": wrapper,
        "text_config": CONFIGS[name] | {"pad_token_id": 0},
        "vision_config": vision,
    }
    | ({"mm_tokens_per_image": 4} if wrapper == "gemma3" else {})
    for wrapper, name, vision in [
        ("gemma3", "gemma3", _TOWER | {"image_size": 28, "patch_size": 14}),
        ("mistral3", "ministral3", _TOWER | {"model_type": "pixtral"}),
        ("mistral3", "mistral", _TOWER | {"model_type": "pixtral"}),
        ("mistral3", "mistral4", _TOWER | {"model_type": "pixtral"}),
        ("qwen4", "qwen4", _QWEN_TOWER),
        ("qwen4_moe", "qwen4_moe", _QWEN_TOWER),
        ("qwen3_5", "qwen3_5", _QWEN_TOWER),
        ("qwen3_5_moe", "qwen3_5_moe", _QWEN_TOWER),
        ("llama4", "llama4", _TOWER | _LLAMA4_TOWER),
        ("gemma4_unified", "gemma4_unified", {"mm_embed_dim": 8, "output_proj_dims": 8}),
        ("gemma4", "gemma4", _TOWER | {"num_key_value_heads": 2, "position_embedding_size": 8}),
    ]
}


def auto_for(config):
    """transformers lists Mistral 4 only among the models that take images."""
    import transformers

    is_mistral4 = config["model_type"] == "mistral4"
    return getattr(transformers, f"AutoModelFor{'ImageTextToText' if is_mistral4 else 'CausalLM'}")


def write_checkpoint(folder, config, dtype="float32", seed=0, std=0.25, **save_options):
    """Norms and biases are random too: their usual ones and zeros would hide mistakes."""
    import torch
    import transformers

    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    parsed = transformers.AutoConfig.from_pretrained(folder)
    if parsed.model_type == "gemma" and parsed.hidden_act == "gelu":  # as recent versions read it
        parsed.hidden_act = "gelu_pytorch_tanh"
    auto = transformers.AutoModelForImageTextToText if "text_config" in config else auto_for(config)
    torch.manual_seed(seed)
    model = auto.from_config(parsed)
    with torch.no_grad():
        for tensor in model.state_dict().values():
            if not tensor.is_floating_point():
                continue
            if tensor.ndim == 1:
                tensor.add_(0.25 * torch.randn_like(tensor))
            else:
                tensor.normal_(std=std)
    model.to(getattr(torch, dtype)).save_pretrained(folder, **save_options)
    return folder


def judge(folder, dtype="float32"):
    import transformers

    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    config, _ = transformers.PreTrainedConfig.get_config_dict(folder)
    if config["model_type"] == "gemma" and config.get("hidden_act") == "gelu":
        options["hidden_act"] = "gelu_pytorch_tanh"  # which older versions do not take "gelu" for
    return auto_for(config).from_pretrained(folder, dtype=dtype, **options).eval()


def judged_logits(folder, token_ids, dtype="float32"):
    import torch

    with torch.no_grad():
        return judge(folder, dtype)(torch.tensor(token_ids).long()).logits.float().numpy()


# Torch's kernels differ by processor, and its logits with them by up to 2e-5. These do not.
PORTABLE_KERNELS = {
    "ATEN_CPU_CAPABILITY": "default",
    "MKL_CBWR": "COMPATIBLE",
    "ONEDNN_MAX_CPU_ISA": "SSE41",
    "OMP_NUM_THREADS": "1",
}


def record_logits(folder):
    """Record each tiny checkpoint's reference logits, after writing any that is missing."""
    os.environ.update(PORTABLE_KERNELS)  # before Torch is imported
    from keras_llm.verify import record

    for name, config in CONFIGS.items():
        if not (source := FIXTURES / "checkpoints" / name).exists():
            write_checkpoint(source, config, "bfloat16")
        record(source, length=40).save(folder / f"{name}.safetensors")


if __name__ == "__main__":
    record_logits(Path(sys.argv[1]) if sys.argv[1:] else FIXTURES / "logits")
