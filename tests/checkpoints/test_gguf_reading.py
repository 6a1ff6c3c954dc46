"""GGUF files that llama.cpp's converter and quantizer wrote."""

import json
import re
import shutil

import gguf
import keras
import numpy as np
import pytest

import converted
import keras_llm
from helpers import PROSE, SMOLLM2, assert_close, kernels_called, logits_of, published, thorough
from keras_llm import verify
from keras_llm.checkpoints.gguf import blocks
from keras_llm.export.runtime import Session
from keras_llm.families.tiny import LLAMA3
from keras_llm.models.decoder import decoder_of
from llama_cpp import TEXTS, drawn, in_floats, judged, llama_cpp, rewrite, run, tensors_in
from tiny import FIXTURES, judged_logits

pytestmark = pytest.mark.only_on("torch")
IDS = np.random.default_rng(0).integers(3, 259, (1, 12))
BLOCKS = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 128}  # the K types need 256


@pytest.mark.parametrize("name", converted.MODELS)
def test_the_converters_file_gives_transformers_numbers(name, tmp_path):
    """So does transformers, from the folder that we make of it."""
    model = keras_llm.from_pretrained(converted.FOLDER / f"{name}.gguf")
    expected = np.load(converted.FOLDER / f"{name}.npy")
    assert_close(logits_of(model, converted.IDS)[0, -4:], expected)
    model.save_pretrained(tmp_path)
    assert_close(judged_logits(tmp_path, converted.IDS)[0, -4:], expected)


def joined(name, *parts, heads=1):
    """For `rewrite`: one tensor in the place of several, with each head's rows together."""

    def change(found):
        found = in_floats(found)
        for first in [key for key in found if key.endswith(f".{parts[0]}.weight")]:
            own = [found.pop(first.replace(parts[0], part))[1] for part in parts]
            if parts[0] == "attn_k_b":
                own = [np.concatenate([own[0].swapaxes(1, 2), own[1]], 1).reshape(-1, 10)]
            if name == "ssm_in":
                own = [*np.split(own[0], 3), own[1]]
            lead, width = own[0].shape[:-2], own[0].shape[-1]
            whole = np.concatenate([each.reshape(*lead, heads, -1, width) for each in own], -2)
            found[first.replace(parts[0], name)] = None, whole.reshape(*lead, -1, width)
        return found

    return change


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("qwen2", joined("attn_qkv", "attn_q", "attn_k", "attn_v")),
        ("qwen3_moe", joined("ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps")),
        ("qwen3_next", joined("ssm_in", "attn_qkv", "attn_gate", heads=2)),
        ("deepseek_v3", joined("attn_kv_b", "attn_k_b", "attn_v_b")),
    ],
)
def test_other_versions_of_the_converter_fuse_other_tensors(name, change, tmp_path):
    file = rewrite(converted.FOLDER / f"{name}.gguf", tmp_path / "m.gguf", tensors=change)
    actual = logits_of(keras_llm.from_pretrained(file), converted.IDS)[0, -4:]
    assert_close(actual, np.load(converted.FOLDER / f"{name}.npy"))


def test_llama_3s_divisors_become_its_settings_again(tmp_path):
    scaling = LLAMA3 | {"factor": 32.0, "original_max_position_embeddings": 8192}
    scaling |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    given = {"rope_scaling": scaling, "rope_theta": 5e5, "max_position_embeddings": 2**17}
    drawn("llama", tmp_path, given).save_gguf(tmp_path / "m.gguf")
    keras_llm.from_pretrained(tmp_path / "m.gguf").save_pretrained(tmp_path / "out")
    assert json.loads((tmp_path / "out/config.json").read_text())["rope_scaling"] == scaling


def quantized(folder, name, kind, *options, **changes):
    drawn(name, folder, BLOCKS | changes).save_gguf(folder / "whole.gguf")
    run("quantize", *options, folder / "whole.gguf", file := folder / f"{kind}.gguf", kind, 1)
    return file


def formats_of(model):
    return {part.format for parts in decoder_of(model).quantization().values() for part in parts}


def check_as_its_floats(file, tmp_path, **options):
    """The judge is transformers, on the weights that the `gguf` package dequantizes."""
    floats = rewrite(file, tmp_path / "floats.gguf", tensors=in_floats)
    keras_llm.from_pretrained(floats).save_pretrained(tmp_path / "floats")
    model = keras_llm.from_pretrained(file, **options)
    assert_close(logits_of(model, IDS), judged_logits(tmp_path / "floats", IDS))
    return model


@judged
@pytest.mark.filterwarnings("ignore:.*RoPE changes")
def test_a_quantized_file_is_exported_with_its_values(tmp_path, traced_here):
    check_as_its_floats(file := quantized(tmp_path, "llama", "Q4_K_M"), tmp_path)
    keras_llm.export_onnx(file, tmp_path / "onnx")
    session = Session(tmp_path / "onnx/model.onnx")
    session.start(1)
    assert_close(session.step(IDS), judged_logits(tmp_path / "floats", IDS))


@judged
@pytest.mark.filterwarnings("error:.*no kernel reads")
@pytest.mark.parametrize(
    ("name", "kind", "changes"),
    [
        *(
            ("llama", kind, {})
            for kind in "Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q4_K_M Q3_K_M Q2_K IQ4_XS".split()
        ),
        *(thorough("llama", kind, {}) for kind in ("Q5_K_M", "Q6_K", "IQ4_NL", "IQ3_S")),
        ("mixtral", "Q4_K_M", {}),
        ("qwen3_moe", "MXFP4_MOE", {}),
        ("qwen3_5_text", "Q4_K_M", {"linear_value_head_dim": 64, "linear_key_head_dim": 64}),
        ("gemma4_text", "Q4_K_M", {"global_head_dim": 128}),
        ("phi3", "Q4_K_M", {"rope_scaling": None}),
        ("gpt_oss", "MXFP4_MOE", {}),
        ("deepseek_v3", "Q5_K_M", {"head_dim": 32}),
    ],
)
def test_a_quantized_file_stays_quantized_and_exact(name, kind, changes, tmp_path):
    model = check_as_its_floats(file := quantized(tmp_path, name, kind, **changes), tmp_path)
    theirs = tensors_in(file)
    kept = {blocks.KEPT[kind] for kind, _ in theirs.values() if kind in blocks.KEPT}
    assert {format for format in formats_of(model) if format.scales} == kept

    with kernels_called() as called:
        reply = model.generate_ids(IDS, max_new_tokens=3, temperature=0, stop_token_ids=[])[0]
    down, _ = theirs.get("blk.1.ffn_down_exps.weight") or theirs["blk.1.ffn_down.weight"]
    assert f"products.multiply.{blocks.KEPT[down].name}" in called
    logits = logits_of(model, [[*IDS[0], *reply]])[0, -4:-1]
    assert (logits.max(-1) - logits[range(3), reply] < 0.1).all()  # the kernels round their inputs

    model.save_gguf(tmp_path / "again.gguf")
    for tensor, (kind, values) in tensors_in(tmp_path / "again.gguf").items():
        if theirs[tensor][0] in blocks.KEPT:
            assert np.array_equal(values, theirs[tensor][1])
            assert kind == theirs[tensor][0] or re.search("attn_[kv]_b", tensor)


@judged
def test_other_types_are_dequantized_with_a_word_on_memory(tmp_path):
    file = quantized(tmp_path, "llama", "Q3_K_M", "--tensor-type", "ffn_gate=tq2_0")
    with pytest.warns(UserWarning, match=r"TQ2_0.*dequantized to float32.*GiB.*q8"):
        model = check_as_its_floats(file, tmp_path)
    assert {"q5_k", "f32"} <= {format.name for format in formats_of(model)}
    with pytest.warns(UserWarning, match="rounded again, to q8"):
        smaller = keras_llm.from_pretrained(file, quantize="q8")
    assert "f32" not in {format.name for format in formats_of(smaller)}
    assert_close(logits_of(smaller, IDS), logits_of(model, IDS), 0.1)


@pytest.mark.parametrize("count", [1, 4], ids=["for the tensor", "for each expert"])
def test_nvfp4_with_its_second_scale(count, tmp_path):
    """The `gguf` package has no way to round to it, so the blocks are drawn."""
    drawn("mixtral", tmp_path, BLOCKS | {"num_local_experts": 4}).save_gguf(tmp_path / "a.gguf")
    name, kind = "blk.1.ffn_down_exps", gguf.GGMLQuantizationType.NVFP4
    *stack, inputs = tensors_in(tmp_path / "a.gguf")[f"{name}.weight"][1].shape
    random = np.random.default_rng(0)
    raw = random.integers(256, size=(*stack, inputs // 64, 36), dtype="uint8")
    raw[..., :4] = random.integers(20, 40, raw[..., :4].shape)
    raw, scales = raw.reshape(*stack, -1), random.uniform(0.2, 0.5, count).astype("float32")
    own = {f"{name}.weight": (kind, raw), f"{name}.scale": (None, scales)}
    own[f"{name}.input_scale"] = None, scales
    floats = {f"{name}.weight": (None, gguf.dequantize(raw, kind) * scales[:, None, None])}
    model, expected = (
        keras_llm.from_pretrained(
            rewrite(tmp_path / "a.gguf", tmp_path / f"{len(new)}.gguf", (), lambda t, n=new: t | n)
        )
        for new in (own, floats)
    )
    model.save_gguf(tmp_path / "again.gguf")
    for each in (model, keras_llm.from_pretrained(tmp_path / "again.gguf")):
        assert "nvfp4" in {format.name for format in formats_of(each)}
        assert_close(logits_of(each, IDS), logits_of(expected, IDS))


@pytest.mark.further
def test_version_6_files_still_open():
    """llama.cpp rounded it to those types, and the logits are transformers'."""
    model = keras.saving.load_model(FIXTURES / "saved/v6/low-bits.keras")
    assert model.get_config()["format_version"] == 6
    assert_close(logits_of(model, IDS)[0, -4:], np.load(FIXTURES / "saved/v6/low-bits.npy"))


@pytest.fixture(scope="module")
def q4_k(tmp_path_factory):
    return quantized(tmp_path_factory.mktemp("나의 models"), "qwen2", "Q4_K_M", rope_scaling=None)


@judged
def test_transformers_reads_the_same_weights(q4_k):

    stages = verify.compare(keras_llm.from_pretrained(q4_k), verify.record(q4_k))
    assert all(stage.agrees for stage in stages)


@judged
def test_a_split_file_by_any_part_or_by_its_tag(q4_k, tmp_path):
    run("gguf-split", "--split-max-tensors", 10, q4_k, tmp_path / "m-Q4_K_M")
    parts, expected = sorted(tmp_path.iterdir()), logits_of(keras_llm.from_pretrained(q4_k), IDS)
    assert len(parts) == 3
    for name in (parts[0], parts[2], f"{tmp_path}:q4_k_m"):
        assert np.array_equal(logits_of(keras_llm.from_pretrained(name), IDS), expected)
    with pytest.raises(ValueError, match="not part 1 of 1"):
        keras_llm.from_pretrained(parts[1].rename(tmp_path / "other.gguf"))
    with pytest.raises(FileNotFoundError, match=r"00002-of-00003\.gguf is missing"):
        keras_llm.from_pretrained(parts[0])


@judged
def test_it_is_saved_quantized_and_never_rounded_again(q4_k, tmp_path):
    model = keras_llm.from_pretrained(shutil.copy(q4_k, tmp_path / "sha256-as-ollama-names-it"))
    model.save(tmp_path / "m.keras")
    assert (tmp_path / "m.keras").stat().st_size < 1.5 * q4_k.stat().st_size
    again = keras.saving.load_model(tmp_path / "m.keras")
    assert np.array_equal(logits_of(again, IDS), logits_of(model, IDS))
    with pytest.raises(ValueError, match="q4_k already"):
        model.quantize("q4")
    with pytest.raises(ValueError, match="q8 already"):
        keras_llm.from_pretrained(quantized(tmp_path, "qwen2", "Q8_0"), quantize="q4")


@judged
def test_training_and_an_adapter_start_from_its_exact_weights(q4_k, tmp_path):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "The river"}]
    settings = {"steps": 2, "batch_size": 2, "context": 32, "verbose": False}
    tuned = keras_llm.finetune(q4_k, [{"messages": chat}] * 8, tmp_path, lora_rank=2, **settings)
    adapted = keras_llm.from_pretrained(tmp_path / "adapter")
    assert_close(logits_of(adapted, IDS), logits_of(tuned, IDS))
    tables = (
        decoder_of(m).embed_tokens.table.embeddings
        for m in (tuned, keras_llm.from_pretrained(q4_k))
    )
    assert np.array_equal(*map(keras.ops.convert_to_numpy, tables))


@judged
def test_an_embedding_model_says_how_it_pools(q4_k, tmp_path):
    file = rewrite(q4_k, tmp_path / "m.gguf", {"qwen2.pooling_type": 1})
    model = keras_llm.from_pretrained(q4_k)
    ids = np.array([model.tokenizer.encode("The river")])
    mean = keras.ops.convert_to_numpy(model.backbone({"token_ids": ids, "padding_mask": ids >= 0}))[
        0
    ].mean(0)
    assert_close(
        keras_llm.Embedder.from_pretrained(file).encode("The river"), mean / np.linalg.norm(mean)
    )


@judged
@pytest.mark.slow
def test_smollm2_in_q4_k_m_chats_as_in_llama_cpp(tmp_path):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    published(SMOLLM2).save_gguf(tmp_path / "whole.gguf")
    run("quantize", tmp_path / "whole.gguf", file := tmp_path / "m.gguf", "Q4_K_M", 2)
    model = keras_llm.from_pretrained(file)
    with llama_cpp(file) as post:
        for text in (*TEXTS, PROSE, "<|im_start|>a<|im_end|>\n"):
            assert post("tokenize", content=text)["tokens"] == model.tokenizer.encode(text)
        reply = post("v1/chat/completions", messages=messages, temperature=0, max_tokens=7)
    assert reply["choices"][0]["message"]["content"] == model.chat(messages, max_new_tokens=7)
    shutil.rmtree(tmp_path)
