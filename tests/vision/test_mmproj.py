"""GGUF's file for the tower, against llama.cpp's converter and llama.cpp itself."""

import base64
import io
import json
import re
import shutil

import numpy as np
import pytest
from PIL import Image

import keras_llm
from converted import WITH_MMPROJ
from helpers import (
    PROSE,
    assert_close,
    edit_json,
    edit_tensors,
    log_softmax,
    shared_vision,
    tensors_of,
)
from keras_llm.backends import backend
from keras_llm.checkpoints.gguf.header import read_header
from keras_llm.checkpoints.gguf.mmproj.fields import vision_of
from keras_llm.checkpoints.gguf.mmproj.reader import MmprojWeights, mmproj_among
from llama_cpp import (
    MODELS,
    SIZES,
    in_bytes,
    judged,
    llama_cpp,
    rewrite,
    tensors_in,
    their_logprobs,
)
from tiny import FIXTURES, write_checkpoint
from tiny_vision import CASES, FOLDER, ID, PICTURES, TOKENS, expected, picture

pytestmark = pytest.mark.only_on("torch")
CONVERTED = FIXTURES / "gguf/mmproj"
WRITTEN = [name for name in WITH_MMPROJ if name != "llama4"]


# llama.cpp has no setting for what these tiny models otherwise have.
CHANGES = {
    "gemma3": {"text_config": {"query_pre_attn_scalar": 16}},
    "gemma4": {"text_config": {"pad_token_id": 0}},
    "qwen2_5_vl": {"vision_config": {"window_size": 112}},
    "qwen3_vl": {"text_config": {"attention_bias": False}},
}


def model_for(name, folder, **changes):
    shutil.copytree(FOLDER / name, folder := folder / "source")
    config = json.loads((folder / "config.json").read_text())
    changes = CHANGES.get(name, {}) | changes
    edit_json(folder / "config.json", **{k: config[k] | own for k, own in changes.items()})
    if name == "qwen3_vl":
        edit_tensors(
            folder, {k: None for k in tensors_of(folder) if re.search("self_attn.*bias", k)}
        )
    return keras_llm.from_pretrained(folder)


def saved(model, folder, **options):
    model.save_gguf(folder / "나의 m.gguf", strict=False, **options)
    return folder / "나의 m.gguf", folder / "mmproj-나의 m.gguf"


def assert_same(file, model, name, tolerance=1e-4):
    ids, read = expected(name)["inputs"]["input_ids"], keras_llm.from_pretrained(file)
    read.image_processor = model.image_processor  # of which a file has only a part
    assert_close(*(backend.to_numpy(m(ids, images=PICTURES)) for m in (read, model)), tolerance)


@pytest.mark.parametrize("name", WRITTEN)
def test_we_write_the_converters_tensors_and_read_its_file(name, tmp_path):
    text, mmproj = saved(model := model_for(name, tmp_path), tmp_path)
    ours, theirs = tensors_in(mmproj), tensors_in(CONVERTED / f"{name}.gguf")
    assert ours.keys() - {"v.token_embd.img_break"} == theirs.keys()
    for key, (_, tensor) in theirs.items():
        assert ours[key][1].shape == tensor.shape, key
        assert_close(ours[key][1], tensor, 0)
    assert_same(text, model, name)
    shutil.copy(CONVERTED / f"{name}.gguf", mmproj)
    assert_same(text, model, name)


def test_we_read_llama4s_file():
    """Its text model cannot be written, so the tower is read alone."""
    decoder, header = shared_vision("llama4")._decoder, read_header(CONVERTED / "llama4.gguf")
    shapes = {name: tensor.shape for name, tensor in header.tensors.items()}
    vision = vision_of(header.settings, shapes, decoder.config, ID.get)
    assert vision.tower == shared_vision("llama4").vision_tower.dials
    file = MmprojWeights("llama4", vision, header, lambda: header)
    for weight in vision.tower.weights():
        file.read_into(weight, value := np.empty(weight.shape, "float32"))
        assert_close(value, decoder.value(weight), 0)


def test_a_window_is_written_and_what_cannot_be_is_named(tmp_path):
    assert_same(
        saved(shared_vision("qwen2_5_vl"), tmp_path)[0], shared_vision("qwen2_5_vl"), "qwen2_5_vl"
    )
    odd = model_for("qwen2_5_vl", tmp_path, vision_config={"fullatt_block_indexes": [0, 1]})
    for model, cause in [(odd, "windowed"), (shared_vision("gemma4"), "pad_token_id")]:
        with pytest.warns(UserWarning, match=f"No mmproj file is written.*{cause}"):
            text, mmproj = saved(model, tmp_path / cause)
        assert text.exists() and not mmproj.exists()


def test_a_file_that_does_not_fit_leaves_the_text_model(tmp_path):
    text, mmproj = saved(shared_vision("idefics3"), tmp_path)
    whole = shutil.copy(mmproj, tmp_path / "whole")
    spoilers = {
        "missing the tensor v.post_ln.bias": lambda: rewrite(
            whole,
            mmproj,
            {},
            lambda found: {k: v for k, v in found.items() if k != "v.post_ln.bias"},
        ),
        "of width 99": lambda: rewrite(whole, mmproj, {"clip.vision.projection_dim": 99}),
        "projector_type": lambda: rewrite(whole, mmproj, {"clip.projector_type": "mlp"}),
        "truncated": lambda: mmproj.write_bytes(whole.read_bytes()[:-500]),
    }
    for cause, spoil in spoilers.items():
        spoil()
        with pytest.warns(UserWarning, match=f"only its text model.*{cause}"):
            assert keras_llm.from_pretrained(text).vision_tower is None


@pytest.mark.parametrize(
    ("model", "others", "chosen"),
    [
        ("a-Q4_K_M.gguf", "mmproj-a-f16.gguf mmproj-a-Q8_0.gguf a-Q8_0.gguf", "mmproj-a-f16.gguf"),
        ("a-Q8_0.gguf", "mmproj-a-f16.gguf mmproj-a-Q8_0.gguf", "mmproj-a-Q8_0.gguf"),
        ("a-Q4_K_M.gguf", "mmproj-F32.gguf mmproj-BF16.gguf", "mmproj-BF16.gguf"),
        ("a-q4_0.gguf", "mmproj-model-f16.gguf", "mmproj-model-f16.gguf"),
        ("a.Q4_K_M.gguf", "a.mmproj-f16.gguf", "a.mmproj-f16.gguf"),
        ("a-Q4_K_M.gguf", "b-Q4_K_M.gguf mmproj-F16.gguf", None),
        ("a-Q4_K_M.gguf", "mmproj-b-f16.gguf", None),
        ("a-Q4_K_M.gguf", "imatrix_b.gguf a.imatrix.gguf mmproj-F16.gguf", "mmproj-F16.gguf"),
        ("a-Q4_K_M.gguf", "._a-Q4_K_M.gguf ._mmproj-F16.gguf mmproj-F16.gguf", "mmproj-F16.gguf"),
    ],
)
def test_which_file_goes_with_a_model(model, others, chosen):
    assert mmproj_among([model, *others.split()], model) == chosen


_QWEN = "<|vision_start|>{}<|vision_end|>"
_FRAME = "<fake_token_around_image>"
# The text model; the size of an image that neither program resizes; what llama.cpp puts around it.
# Gemma 4 is left out: build 9222, which the tests use, runs it otherwise than later ones do.
RUN = {
    "idefics3": (
        "mistral",
        (16, 16),
        f"{_FRAME}<row_1_col_1>{{0}}\n\n{_FRAME}<global-img>{{0}}{_FRAME}",
    ),
    "gemma3": ("gemma3_text", (32, 32), "<start_of_image>{}<end_of_image>"),
    "mistral3": ("ministral3", (24, 40), "[IMG_BREAK]".join(["[IMG]" * 5] * 3) + "[IMG_END]"),
    "qwen2_5_vl": ("qwen2", (32, 40), _QWEN),
    "qwen3_vl": ("qwen3", (32, 32), _QWEN),
    "qwen3_5": ("qwen3_5_text", (32, 32), _QWEN),
}


def drawn_with_tower(name, folder):
    """With a text model and a tokenizer that llama.cpp can run."""
    pipeline, (config, _, settings, *_), kind = in_bytes(), CASES[name], RUN[name][0]
    pipeline.add_special_tokens(TOKENS[:-1])
    text = {"model_type": kind.split()[0], **SIZES, **MODELS[kind], "vocab_size": 512}
    vision, token = config["vision_config"], pipeline.token_to_id
    config = config | {k: token(TOKENS[v - 96]) for k, v in config.items() if "_token_i" in k and v}
    if name.startswith("qwen"):
        sections = [2, 1, 1] if name == "qwen3_5" else [6, 5, 5]
        text = {key: value for key, value in text.items() if key != "rope_scaling"}
        text |= {"model_type": f"{name}_text", "num_hidden_layers": 4}
        text["rope_parameters"] = {
            "rope_type": "default",
            "rope_theta": 1e2,
            "mrope_section": sections,
        }
        # Some of its releases interpolate positions otherwise, or know only this window.
        own = {"window_size": 112} if name == "qwen2_5_vl" else {"num_position_embeddings": 64}
        vision = vision | own | {"out_hidden_size": 64}
    text |= {"sliding_window": 512} if name == "gemma3" else {}
    write_checkpoint(folder, config | {"text_config": text, "vision_config": vision}, std=0.1)
    pipeline.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>"}))
    model = keras_llm.from_pretrained(folder)
    model.image_processor |= settings
    if name == "idefics3":
        model.image_processor |= {"size": {"longest_edge": 16}}
    return model


@judged
@pytest.mark.parametrize("name", RUN)
def test_llama_cpp_sees_what_we_see(name, tmp_path, monkeypatch):
    _, size, frame = RUN[name]
    text, mmproj = saved(model := drawn_with_tower(name, tmp_path), tmp_path)
    processor, theirs, ours = model._decoder.vision.processor, [], []
    monkeypatch.setenv("LLAMA_MEDIA_MARKER", "<media>")
    with llama_cpp(text, "--mmproj", mmproj, "-c", 512) as post:
        for image in (picture(*size, seed) for seed in (0, 1)):
            Image.fromarray(image).save(png := io.BytesIO(), "PNG")
            data = [base64.b64encode(png.getvalue()).decode()]
            prompt = {"prompt_string": "The<media>river", "multimodal_data": data}
            theirs.append(their_logprobs(post, prompt, 512))
            tokens = [processor.image_token] * processor.prepare(image).token_count
            ids = model.tokenizer.encode(f"The{frame.format(model.tokenizer.decode(tokens))}river")
            logits = model(np.array([ids]), images=[image] * (1 + (name == "idefics3")))
            ours.append(log_softmax(backend.to_numpy(logits)[0, -1]))
    assert np.abs(ours[0] - ours[1]).max() > 0.05
    assert_close(theirs, ours, 5e-3)  # its GELU is a table in float16


def test_calibration_writes_the_tower_too(tmp_path):
    (model := drawn_with_tower("mistral3", tmp_path / "source")).save_pretrained(tmp_path / "m")
    options = {"calibration": [PROSE * 3], "max_tokens": 64, "bits": 9, "verbose": False}
    keras_llm.quantize(tmp_path / "m", tmp_path / "나의 m.gguf", **options)
    calibrated = tensors_in(tmp_path / "mmproj-나의 m.gguf")
    (tmp_path / "나의 m.gguf").unlink()
    with pytest.raises(FileExistsError, match="mmproj"):
        keras_llm.quantize(tmp_path / "m", tmp_path / "나의 m.gguf", **options)
    for name, (kind, tensor) in tensors_in(saved(model, tmp_path, quantize="q8")[1]).items():
        assert calibrated[name][0] == kind
        assert_close(calibrated[name][1], tensor, 0)
