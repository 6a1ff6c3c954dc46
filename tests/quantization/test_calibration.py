"""`keras_llm.quantize`, with transformers, the `gguf` package and llama.cpp as its judges."""

import itertools
import json
import shutil
import struct
import threading
from unittest import mock

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import keras_llm
from helpers import PROSE, assert_close, log_softmax, logits_of, thorough
from keras_llm.backends.cpu import panels
from keras_llm.calibration import sensitivity, statistics, texts, widths, workspace
from keras_llm.calibration.sensitivity import SensitivityEstimator
from keras_llm.calibration.streaming import StreamedModel
from keras_llm.checkpoints.gguf.imatrix import read_imatrix
from keras_llm.checkpoints.opening import open_checkpoint, open_source
from keras_llm.quantization import ROUNDED, dequantize
from llama_cpp import (
    MODELS,
    drawn,
    in_floats,
    judged,
    llama_cpp,
    rewrite,
    run,
    tensors_in,
    their_logprobs,
)
from tiny import judge, judged_logits

pytestmark = [pytest.mark.further(), pytest.mark.filterwarnings("ignore:.*has no field")]
WIDE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 128, "rope_scaling": None}
WORDS = PROSE.split()
TEXT = [" ".join(np.random.default_rng(seed).choice(WORDS, 60)) for seed in range(12)]


def source(name, folder, changes=()):
    drawn(name, folder, changes).tokenizer.save(folder)
    return folder


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return source("qwen2", tmp_path_factory.mktemp("나의 model"), WIDE)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return source("mistral", tmp_path_factory.mktemp("small"))


def quantize(folder, file, bits=5, calibration=TEXT, **options):
    return keras_llm.quantize(folder, file, bits, calibration, verbose=False, **options)


def rows_of(folder):
    model = keras_llm.from_pretrained(folder)
    return texts.from_data(
        TEXT, {}, model.tokenizer, 16_384, model.config["max_position_embeddings"]
    )


def divergence(folder, file, rows):
    """By transformers, from the weights as the `gguf` package dequantizes them."""
    floats = rewrite(file, file.with_suffix(".floats.gguf"), tensors=in_floats)
    keras_llm.from_pretrained(floats).save_pretrained(copy := file.with_suffix(""))
    exact, ours = (log_softmax(judged_logits(each, rows)) for each in (folder, copy))
    same = np.mean(exact.argmax(-1) == ours.argmax(-1))
    return (np.exp(exact) * (exact - ours)).sum(-1).mean(), same


@judged
@pytest.mark.parametrize("kind", ["Q4_K_M", thorough("Q3_K_M")])
def test_it_beats_llama_cpp_in_the_same_bytes_and_reports_the_truth(kind, wide, tmp_path):
    keras_llm.from_pretrained(wide).save_gguf(whole := tmp_path / "whole.gguf")
    run("quantize", whole, plain := tmp_path / "plain.gguf", kind, 1)
    size, imatrix = plain.stat().st_size, tmp_path / "imatrix.gguf"
    made = quantize(wide, tmp_path / "ours.gguf", None, gigabytes=size / 1e9, save_imatrix=imatrix)
    assert 0.97 * size < made.bytes == made.path.stat().st_size <= size
    assert made.types.items() <= {n: kind for n, (kind, _) in tensors_in(made.path).items()}.items()

    rows = rows_of(wide).judged
    ours, same = divergence(wide, made.path, rows)
    assert (made.kl_divergence, made.top1_agreement) == pytest.approx((ours, same), rel=0.01)
    run("quantize", "--imatrix", imatrix, whole, theirs := tmp_path / "theirs.gguf", kind, 1)
    assert ours < 0.7 * divergence(wide, theirs, rows)[0]


FAMILIES = ["gemma4_text", "qwen3_5_moe_text", "gpt_oss", "deepseek_v3", "gpt2"]


@judged
@pytest.mark.parametrize("name", [m if m in FAMILIES else thorough(m) for m in MODELS])
def test_each_family_gains_and_runs_in_llama_cpp(name, tmp_path):
    folder, ids = source(name, tmp_path / "source"), [5, 80, 33, 104, 9]
    made = quantize(folder, tmp_path / "m.gguf", 32, types=["Q4_0"])
    model = keras_llm.from_pretrained(made.path)
    with mock.patch("keras_llm.calibration.rounding.Rounder.with_feedback"):
        nearest = quantize(folder, tmp_path / "nearest.gguf", 32, types=["Q4_0"])
    assert made.kl_divergence < nearest.kl_divergence
    with llama_cpp(made.path) as post:
        assert np.exp(their_logprobs(post, ids)).sum() == pytest.approx(1, abs=1e-3)
    # With codes it rounds activations, which can turn a random router. With floats it does not.
    with llama_cpp(rewrite(made.path, tmp_path / "floats.gguf", {}, in_floats)) as post:
        theirs = their_logprobs(post, ids)
    with keras_llm.reference():
        assert_close(log_softmax(logits_of(model, [ids])[0, -1]), theirs, 5e-3)


@pytest.mark.further("jax", "tensorflow")
def test_the_harm_that_is_measured_is_the_divergence_that_noise_causes(tmp_path):
    """Gemma 4 has keys that later blocks borrow, and an embedding for each block."""
    folder, random = source("gemma4_text", tmp_path), np.random.default_rng(0)
    opened, rows = open_source(folder), random.integers(3, 259, (6, 48)).astype("int32")
    survey = SensitivityEstimator(StreamedModel(open_checkpoint(opened, opened.config())))
    for row in rows:
        survey.add(row[None])
    found, model = survey.result(), judge(folder)
    paths = {
        "layers.0.mlp.down_proj.kernel": "layers.0.mlp.down_proj",
        "layers.3.self_attn.o_proj.kernel": "layers.3.self_attn.o_proj",
        "per_layer.embed_tokens_per_layer.table.embeddings": "embed_tokens_per_layer",
    }
    with torch.no_grad():
        exact = model(torch.tensor(rows)).logits.double().log_softmax(-1)
        for ours, theirs in paths.items():
            weight, each = model.model.get_submodule(theirs).weight, []
            for _ in range(8):
                weight += (noise := torch.tensor(random.normal(0, 2e-3, weight.shape)).float())
                noisy = model(torch.tensor(rows)).logits.double().log_softmax(-1)
                each.append((exact.exp() * (exact - noisy)).sum(-1).mean())
                weight -= noise
            predicted = (found[ours].outputs.sum() + found[ours].entries * weight.shape[1]) * 4e-6
            assert predicted == pytest.approx(np.mean(each), rel=0.35), ours


@pytest.mark.parametrize("format", ROUNDED[:-1], ids=lambda format: format.name)
def test_feedback_lowers_the_error_of_outputs_for_other_inputs(format):
    random = np.random.default_rng(0)
    mixing = random.normal(size=(256, 256)) * np.geomspace(1, 0.01, 256)[:, None]
    seen, other = (random.normal(size=(2, 4096, 256)) @ mixing).astype("float32")
    matrix = random.normal(0, 0.05, (40, 256)).astype("float32")
    feedback, order = statistics.feedback_for([seen])
    ours = feedback.quantize(matrix.T[order], order, format, panels.quantize)
    errors = [
        np.square(other @ (dequantize(rows, format, 256) - matrix).T).sum()
        for rows in (ours, panels.quantize(matrix, format))
    ]
    assert errors[0] < 0.6 * errors[1]


@given(
    tables=st.lists(
        st.lists(st.tuples(st.integers(1, 30), st.floats(0, 1)), min_size=1, max_size=3),
        min_size=1,
        max_size=4,
    ),
    spare=st.integers(0, 60),
)
def test_the_types_fit_and_no_single_change_does_better(tables, spare):
    choices = {i: [widths.Choice(one, *one) for one in own] for i, own in enumerate(tables)}
    budget = spare + sum(min(own)[0] for own in tables)
    chosen = widths.choose(choices, budget)
    left = budget - sum(size for size, _ in chosen.values())
    assert left >= 0
    for (size, harm), own in zip(chosen.values(), tables, strict=True):
        assert not any(other <= size + left and less < harm - 1e-9 for other, less in own)


@pytest.mark.further("jax", "tensorflow")
@pytest.mark.parametrize("name", ["mistral", thorough("gemma4_text")])
def test_a_stopped_run_goes_on_to_the_same_bytes(name, tmp_path):
    folder, file = source(name, tmp_path / "source"), tmp_path / "m.gguf"
    expected, save, threads = (
        quantize(folder, file, 7).path.read_bytes(),
        workspace.Workspace.save,
        threading.active_count(),
    )
    file.unlink()
    saved = []

    def stopping(self, weight, *rest):
        if next(calls) == 3:
            raise KeyboardInterrupt
        saved.append(weight.path)
        save(self, weight, *rest)

    with mock.patch.object(workspace.Workspace, "save", stopping):
        while not file.exists():
            calls = itertools.count()
            try:
                quantize(folder, file, 7)
            except KeyboardInterrupt:
                assert threading.active_count() <= threads
    assert len(saved) == len(set(saved)) > 6
    assert file.read_bytes() == expected
    assert {path.name for path in tmp_path.iterdir()} == {"source", "m.gguf"}


def test_other_settings_start_afresh_and_leave_the_users_files(small, tmp_path):
    with (
        mock.patch("keras_llm.calibration.comparing.compare", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        quantize(small, file := tmp_path / "m.gguf", 5)
    (notes := tmp_path / "m.gguf.partial/notes.npz").write_text("mine")
    assert 6.9 < quantize(small, file, 7, overwrite=True).bits <= 7
    assert list(notes.parent.iterdir()) == [notes]


@pytest.mark.parametrize("given_as", ["folder", "model", "keras"])
def test_without_data_the_model_writes_its_own(given_as, small, tmp_path):
    model = keras_llm.from_pretrained(small)
    model.save(tmp_path / "m.keras")
    name = {"folder": small, "model": model, "keras": tmp_path / "m.keras"}[given_as]
    made = quantize(name, tmp_path / "m.gguf", 9, None, max_tokens=64)
    assert made.tokens == 64
    assert 0 < made.kl_divergence < 1e-3
    assert_close(
        logits_of(keras_llm.from_pretrained(made.path), [[5, 9]]), logits_of(model, [[5, 9]]), 0.1
    )
    assert {path.name for path in tmp_path.iterdir()} == {"m.keras", "m.gguf"}


def test_the_importance_matrix_has_the_squares_of_transformers_activations(tmp_path):
    folder = source("mixtral", tmp_path / "source")
    quantize(folder, tmp_path / "m.gguf", 6, save_imatrix=(file := tmp_path / "imatrix.gguf"))
    model, rows, inputs = judge(folder), rows_of(folder).calibration, []
    model.model.layers[1].self_attn.o_proj.register_forward_pre_hook(lambda _, x: inputs.extend(x))
    with torch.no_grad():
        model(torch.tensor(rows))
    found = {tensor.name: tensor.data for tensor in gguf.GGUFReader(file).tensors}
    expected = inputs[0].square().sum((0, 1)).numpy()
    np.testing.assert_allclose(found["blk.1.attn_output.weight.in_sum2"][0], expected, rtol=1e-3)
    assert found["blk.1.attn_output.weight.counts"].item() == rows.size
    assert found["blk.0.ffn_down_exps.weight.in_sum2"].shape == (4, 96)
    assert found["blk.0.ffn_down_exps.weight.counts"].sum() == 2 * rows.size


@judged
def test_llama_cpps_importance_matrices_are_read(wide, small, tmp_path):
    keras_llm.from_pretrained(wide).save_gguf(whole := tmp_path / "whole.gguf")
    (text := tmp_path / "text.txt").write_text(" ".join(TEXT))
    common = "-m", whole, "-f", text, "-c", 64, "-t", 1, "--no-ppl", "--output-format"
    run("imatrix", *common, "gguf", "-o", new := tmp_path / "imatrix.gguf")
    run("imatrix", *common, "dat", "-o", old := tmp_path / "imatrix.dat")
    sums, older = read_imatrix(new), read_imatrix(old)
    for name, own in sums.items():
        np.testing.assert_allclose(own / own.sum(), older[name] / older[name].sum(), rtol=1e-4)

    made = quantize(wide, tmp_path / "m.gguf", 9, old, types=["Q4_K"], max_tokens=64)
    keras_llm.from_pretrained(wide).save_gguf(plain := tmp_path / "plain.gguf", quantize="q4")
    exact, *others = (tensors_in(f)["blk.1.ffn_down.weight"][1] for f in (whole, made.path, plain))
    ours, unweighted = (((w - exact) ** 2 @ sums["blk.1.ffn_down.weight"]).sum() for w in others)
    assert ours < unweighted
    with pytest.raises(ValueError, match="of another model"):
        quantize(small, tmp_path / "other.gguf", 9, new)


@pytest.mark.parametrize(
    "content",
    [b"", b"text", struct.pack("<II", 2**31, 2**31), struct.pack("<II1sIIf", 1, 1, b"a", 1, 1, -1)],
)
def test_a_damaged_importance_matrix_is_named(content, small, tmp_path):
    (file := tmp_path / "imatrix.dat").write_bytes(content)
    with pytest.raises(ValueError, match=r"imatrix\.dat is not an importance matrix"):
        quantize(small, tmp_path / "m.gguf", 5, file)


def test_data_as_users_save_it_gives_the_same_file(small, tmp_path):
    chats = [
        [{"role": "user", "content": t}, {"role": "assistant", "content": t[::-1]}] for t in TEXT
    ]
    lines = "\r\n\r\n".join(json.dumps({"messages": chat}) for chat in chats)
    (data := tmp_path / "나의 chats.jsonl").write_bytes(lines.encode("utf-8-sig"))
    files = [
        quantize(small, tmp_path / name / "m.gguf", 6, own).path.read_bytes()
        for name, own in {"a": data, "b": [{"messages": chat} for chat in chats]}.items()
    ]
    assert files[0] == files[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 3}, r"smallest file .* 4\.\d+ bits .* multiple of 256"),
        ({"bits": -1}, "bits is -1"),
        ({"gigabytes": 1}, "not both"),
        ({"types": ["Q9"]}, "Q9 is not a type"),
        ({"types": ["q4_k"]}, "need a multiple of 256"),
        ({"calibration": ["Hi"]}, r"has \d tokens"),
        ({"calibration": []}, "has 0 tokens"),
        ({"max_tokens": 1}, "max_tokens is 1"),
        ({"save_imatrix": "imatrix.txt"}, "needs the ending"),
    ],
)
def test_what_cannot_be_done_is_refused_before_any_work(options, message, small, tmp_path):
    with pytest.raises(ValueError, match=message):
        quantize(small, tmp_path / "m.gguf", **options)
    assert not list(tmp_path.iterdir())


def test_nothing_is_replaced_or_rounded_twice(small, tmp_path):
    keras_llm.from_pretrained(small).save_gguf(file := tmp_path / "m.gguf", quantize="q8")
    before = shutil.copy(file, tmp_path / "copy").read_bytes()
    with pytest.raises(FileExistsError, match="overwrite"):
        quantize(small, file)
    with pytest.raises(ValueError, match="would be replaced"):
        quantize(file, file, overwrite=True)
    with pytest.raises(ValueError, match="q8 already"):
        quantize(file, tmp_path / "other.gguf")
    assert file.read_bytes() == before


@pytest.mark.only_on("torch")
def test_a_stopped_run_of_a_model_in_memory_goes_on(tmp_path):
    model = keras_llm.from_pretrained(source("mistral", tmp_path / "source"))
    stopping = mock.patch.object(workspace.Workspace, "save", side_effect=KeyboardInterrupt)
    with stopping, pytest.raises(KeyboardInterrupt):
        quantize(model, tmp_path / "m.gguf", 7)
    with mock.patch.object(sensitivity.SensitivityEstimator, "add") as measuring:
        assert quantize(model, tmp_path / "m.gguf", 7).path.exists()
    measuring.assert_not_called()
