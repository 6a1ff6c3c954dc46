"""Have transformers write each stand-in that the notebooks lack, with random weights."""

import json
import sys
from pathlib import Path

import tokenizers

from keras_llm import verify

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parents[1] / "tests"))

from helpers import PROSE, draw_experts_in_mxfp4  # noqa: E402
from keras_llm.families.gpt_oss import ROPE  # noqa: E402
from keras_llm.families.tiny import CONFIGS  # noqa: E402
from keras_llm.training.tokenizer import CHATML, END, START  # noqa: E402
from tiny import write_checkpoint  # noqa: E402

VOCAB = 384
KOREAN = (
    "대한민국의 수도는 서울입니다. 서울은 대한민국의 큰 도시입니다. 프랑스의 수도는 파리입니다."
)
PLAIN = {"vocab_size": VOCAB, "rope_scaling": None, "attention_bias": False}
CHANGES = {
    "llama": {"mlp_bias": False, "tie_word_embeddings": True, "head_dim": 4},
    "mixtral": {"num_local_experts": 8},
    "granitemoehybrid": {"num_local_experts": 0, "mamba_proj_bias": False},
    "gemma3": {"attn_logit_softcapping": None},
    "gemma4": {"vocab_size_per_layer_input": VOCAB},
    **{name: {} for name in ("qwen3", "mistral", "gemma", "gemma2", "deepseek_v3", "qwen3_5")},
}
configs = {name: CONFIGS[name] | PLAIN | changes for name, changes in CHANGES.items()}
configs["gpt2"] = CONFIGS["gpt2"] | {"vocab_size": VOCAB, "scale_attn_by_inverse_layer_idx": False}
configs["lfm2"] = CONFIGS["lfm2"] | {"vocab_size": VOCAB, "conv_bias": False}
configs["gpt_oss"] = CONFIGS["gpt_oss"] | {"vocab_size": VOCAB, "rope_parameters": ROPE}
configs["gpt_oss"] |= {"hidden_size": 32, "intermediate_size": 32}
for name, config in configs.items():
    if (HERE / name).exists():
        continue
    unused = (
        ("rope_scaling", "attention_bias") if name in ("mistral", "mixtral") else ("rope_scaling",)
    )
    config = {field: value for field, value in config.items() if field not in unused}
    folder = write_checkpoint(HERE / name, config, "bfloat16")
    if name == "gpt_oss":
        draw_experts_in_mxfp4(folder)
        config["quantization_config"] = {"quant_method": "mxfp4"}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    (folder / "generation_config.json").unlink()
    verify.record(folder, length=12).save(folder / "reference.safetensors")

bpe, folder = tokenizers.ByteLevelBPETokenizer(), HERE / "tokenizer"
special = ["<|endoftext|>", START, END]
bpe.train_from_iterator([PROSE, KOREAN], VOCAB, min_frequency=1, special_tokens=special)
folder.mkdir(exist_ok=True)
bpe.save_model(str(folder))
settings = {"tokenizer_class": "Qwen2Tokenizer", "eos_token": END, "chat_template": CHATML}
settings["additional_special_tokens"] = special
(folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2) + "\n")
