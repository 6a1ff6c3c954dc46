"""llama.cpp as a judge, and the tiny models and tokenizers that are put before it."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.request import Request, urlopen

import gguf
import numpy as np
import pytest
import tokenizers
from tokenizers import decoders, pre_tokenizers

import keras_llm
from benchmarks.clients import serving
from helpers import PROSE
from keras_llm.families.tiny import LLAMA3, MULTIPLIERS
from tiny import write_checkpoint

SERVER = shutil.which("llama-server", path=Path(sys.prefix, "llama.cpp/bin"))
SERVER = SERVER or shutil.which("llama-server")
judged = pytest.mark.skipif(not (SERVER or "CI" in os.environ), reason="Needs llama.cpp.")
SIZES = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 32, "num_attention_heads": 2}
SIZES |= {"num_key_value_heads": 1, "num_hidden_layers": 2, "vocab_size": 320, "pad_token_id": 0}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
LINEAR = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "num_hidden_layers": 4}
LINEAR |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
GEMMA = {"query_pre_attn_scalar": 32, "sliding_window": 5}
GEMMA4 = {"global_head_dim": 64, "sliding_window": 5, "num_hidden_layers": 4}
GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"] * 2}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LONG = {"type": "longrope", "short_factor": [1.5] * 12, "long_factor": [3.0] * 12}
MINISTRAL = YARN | {"original_max_position_embeddings": 8, "llama_4_scaling_beta": 0.5}
MINISTRAL |= {"mscale": 1.0, "mscale_all_dim": 1.0, "rope_theta": 1e3}
LATENT = {"num_key_value_heads": 2, "q_lora_rank": 32, "kv_lora_rank": 64, "v_head_dim": 32}
LATENT |= {"qk_nope_head_dim": 32, "qk_rope_head_dim": 32}
GROUPED = {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "num_experts_per_tok": 2}
GROUPED |= {"moe_intermediate_size": 32, "first_k_dense_replace": 1}
MAMBA = {"layer_types": ["mamba", "attention"], "mamba_n_heads": 4, "mamba_d_state": 16}
NEMOTRON = {"mamba_num_heads": 4, "mamba_head_dim": 32, "ssm_state_size": 16, "n_groups": 2}
NEMOTRON |= {"num_hidden_layers": 4}
MODELS = {
    "llama": {"attention_bias": True, "mlp_bias": True, "rope_scaling": LLAMA3},
    "mistral": {"tie_word_embeddings": True},
    "mixtral": {"num_local_experts": 4},
    "qwen2": {"rope_scaling": YARN, "max_position_embeddings": 256},
    "qwen3": {},
    "qwen3_moe": EXPERTS | {"norm_topk_prob": True},
    "qwen3_5_text": LINEAR,
    "qwen3_5_moe_text": LINEAR | EXPERTS | {"shared_expert_intermediate_size": 32},
    "gemma": {},
    "gemma2": GEMMA | {"attn_logit_softcapping": 5.0},
    "gemma3_text": GEMMA
    | {"num_hidden_layers": 6, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "gemma4_text": GEMMA4
    | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 320}
    | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "final_logit_softcapping": 9.0},
    "gemma4_text with experts": GEMMA4
    | {"hidden_size_per_layer_input": 0, "enable_moe_block": True, "top_k_experts": 2}
    | {"num_experts": 4, "moe_intermediate_size": 32, "attention_k_eq_v": True}
    | {"num_key_value_heads": 2, "num_global_key_value_heads": 1},
    "phi3": {"rope_scaling": LONG, "max_position_embeddings": 16384, "partial_rotary_factor": 0.75},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 5},
    "gpt2": {"head_dim": None, "n_inner": 96, "activation_function": "gelu_pytorch_tanh"},
    "gpt_neox": {"head_dim": None, "num_key_value_heads": None, "rotary_pct": 0.5},
    "smollm3": {"num_hidden_layers": 4},
    "ministral3": {"rope_parameters": MINISTRAL},
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 32},
    "qwen3_next": LINEAR | EXPERTS | {"shared_expert_intermediate_size": 32},
    "deepseek_v3": LATENT
    | GROUPED
    | {
        "rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
        "max_position_embeddings": 256,
    },
    "mistral4": LATENT | GROUPED | {"rope_parameters": MINISTRAL, "head_dim": 64},
    "glm4": {},
    "glm4_moe": GROUPED | {"use_qk_norm": True, "attention_bias": True},
    "olmo2": {},
    "olmo3": {"num_hidden_layers": 4, "sliding_window": 5},
    "exaone4": {"sliding_window": None, "layer_types": ["full_attention"] * 2},
    "granite": MULTIPLIERS,
    "granitemoehybrid": MULTIPLIERS
    | MAMBA
    | {"num_local_experts": 4, "shared_intermediate_size": 32},
    "granitemoehybrid of attention alone": MULTIPLIERS
    | {"num_local_experts": 0, "shared_intermediate_size": 32, "mamba_n_heads": 4}
    | {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"},
    "lfm2": {"full_attn_idxs": [1], "block_auto_adjust_ff_dim": False},
    "lfm2_moe": EXPERTS | {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "nemotron_h": NEMOTRON | {"hybrid_override_pattern": "M-*-"},
    "nemotron_h with experts": NEMOTRON
    | GROUPED
    | {"hybrid_override_pattern": "ME*E", "moe_shared_expert_intermediate_size": 64},
}
TEXTS = ["12345 and 3.14", "a  1   b \n\n\tc  ", "안녕하세요, 강물", "🐹🐹 ok", "He's THE miller'S"]


def drawn(name, folder, changes=(), **options):
    fields = {"model_type": name.split()[0], **SIZES, **MODELS[name], **dict(changes)}
    given = {key: value for key, value in fields.items() if value is not None or "window" in key}
    write_checkpoint(folder, given, std=0.8 / given["hidden_size"] ** 0.5)
    model = keras_llm.from_pretrained(folder, **options)
    model.tokenizer = keras_llm.train_tokenizer([PROSE], vocab_size=300, verbose=False)
    return model


@contextlib.contextmanager
def llama_cpp(file, *more):
    options = ("-c", 256, "-t", 1, "-np", 1, "-fa", "off", "-ctk", "f32", "-ctv", "f32")
    with serving(SERVER, "-m", file, *options, *more, "--no-warmup") as address:

        def post(path, **body):
            headers = {"Content-Type": "application/json"}
            with urlopen(Request(f"{address}/{path}", json.dumps(body).encode(), headers)) as reply:
                return json.load(reply)

        yield post


def their_logprobs(post, ids, size=320):
    reply = post("completion", prompt=ids, n_predict=1, n_probs=size, grammar='root ::= "a"')
    found = {
        top["id"]: top["logprob"] for top in reply["completion_probabilities"][0]["top_logprobs"]
    }
    return [found[token] for token in range(size)]


def run(program, *arguments):
    command = [Path(SERVER).with_name(f"llama-{program}"), *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, result.stderr[-2000:]
    return result.stdout


def tensors_in(file):
    tensors = gguf.GGUFReader(file).tensors
    return {t.name: (t.tensor_type.name, gguf.dequantize(t.data, t.tensor_type)) for t in tensors}


def rewrite(source, target, settings=(), tensors=lambda found: found):
    """A copy with other settings, or None to remove one, and what `tensors` makes of its own."""
    reader, changes = gguf.GGUFReader(source), dict(settings)
    kind = changes.pop("general.architecture", reader.fields["general.architecture"].contents())
    writer = gguf.GGUFWriter(target, kind)
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")) and key not in changes:
            writer.add_key_value(key, field.contents(), field.types[0], field.types[-1])
    for key, value in changes.items():
        if value is not None:
            types = gguf.GGUFValueType
            counts = type(value) is int and value >= 0  # llama.cpp takes no signed number for one
            writer.add_key_value(key, value, types.UINT32 if counts else types.get_type(value))
    for name, (kind, data) in tensors(
        {t.name: (t.tensor_type, t.data) for t in reader.tensors}
    ).items():
        writer.add_tensor(name, np.array(data), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def in_floats(found):
    """For `rewrite`: every tensor as the `gguf` package dequantizes it."""
    floats = gguf.GGMLQuantizationType.F32
    return {name: (floats, gguf.dequantize(data, kind)) for name, (kind, data) in found.items()}


def trained(splits, alphabet=(), **options):
    pipeline = tokenizers.Tokenizer(tokenizers.models.BPE(**options))
    pipeline.pre_tokenizer, pipeline.decoder = splits, decoders.ByteLevel()
    given = {"special_tokens": ["<unk>", "<s>", "</s>"], "show_progress": False}
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=500, initial_alphabet=[*alphabet], **given)
    pipeline.train_from_iterator([PROSE, *TEXTS[:3] * 2], trainer)
    return pipeline


def in_bytes(*splits, **options):
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not options.pop("ruled", 0))
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    return trained(pre_tokenizers.Sequence([*splits, last]), alphabet, **options)


def by_pattern(digits, **options):
    pattern = (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{digits}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    split = pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")
    return in_bytes(split, ruled=True, **options)


def in_pieces(scheme):
    splits = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    described = json.loads(trained(splits, unk_token="<unk>").to_str())
    vocab, described["model"]["byte_fallback"] = described["model"]["vocab"], True
    vocab |= {f"<0x{byte:02X}>": len(vocab) + byte for byte in range(256)}
    pipeline = tokenizers.Tokenizer.from_str(json.dumps(described))
    pipeline.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    return pipeline
