"""A second start has the first one's weights, whatever has happened on the disk."""

import errno
import os
import shutil
import sys
from unittest import mock

import numpy as np
import psutil
import pytest

import keras_llm
from helpers import FIXTURES, copy_of, edit_json, edit_tensors, every_kind, random_ids, tensors_of
from keras_llm.backends import backend
from keras_llm.checkpoints import weight_cache
from keras_llm.models.io import cached_weights, filling
from llama_cpp import drawn

torch_only = pytest.mark.only_on("torch")


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "캐시"))
    monkeypatch.delenv(weight_cache.LIMIT)


@pytest.fixture
def source(tmp_path):
    return copy_of("llama", tmp_path / "model")


def weights_of(model):
    return [backend.to_numpy(variable).tobytes() for variable in model.weights]


def is_mapped(source, quantize="q8", **options):
    """Whether a start reads no weights. Either way it has those of a start with no cache."""
    with mock.patch.object(filling, "read_weights", wraps=filling.read_weights) as read:
        found = weights_of(keras_llm.from_pretrained(source, quantize=quantize, **options))
    with mock.patch.dict(os.environ, {weight_cache.LIMIT: "0"}):
        assert found == weights_of(keras_llm.from_pretrained(source, quantize=quantize, **options))
    return not read.called


@every_kind("qwen3_5_moe")
def test_a_second_start_reads_no_weights(name, tmp_path):
    source = copy_of(name, tmp_path / "model")
    assert [is_mapped(source, "q4"), is_mapped(source, "q4")] == [False, True]


@torch_only
def test_each_format_and_dtype_has_its_own_entry_and_floats_have_none(source, tmp_path):
    drawn("llama", tmp_path / "wide", quantize="q4").save_gguf(file := tmp_path / "model.gguf")
    cases = [(source, "q8", "auto"), (source, "bf16", "auto"), (source, "q8", "bfloat16")]
    cases += [(file, None, "auto"), (source, None, "auto")]
    for expected in ([False] * 5, [True] * 4 + [False]):
        assert [is_mapped(name, format, dtype=dtype) for name, format, dtype in cases] == expected


@pytest.mark.skipif(sys.platform != "linux", reason="asks Linux what is mapped")
def test_the_weights_lie_in_the_file_and_changing_them_leaves_it_alone(source):
    first = keras_llm.from_pretrained(source, quantize="q8")
    second, (file,) = keras_llm.from_pretrained(source, quantize="q8"), weight_cache.stored_files()
    assert str(file) in [each.path for each in psutil.Process().memory_maps()]
    ids, before = random_ids(1, 5), file.read_bytes()
    assert second.generate_ids(ids, max_new_tokens=3) == first.generate_ids(ids, max_new_tokens=3)
    second.set_weights([0 * each for each in second.get_weights()])
    assert file.read_bytes() == before and not file.parent.stat().st_mode & 0o077


@torch_only
def test_a_changed_source_or_version_is_read_again_and_replaces_the_entry(source):
    is_mapped(source)
    file, name = source / "model.safetensors", "model.layers.0.mlp.up_proj.weight"
    before = file.stat()
    edit_tensors(source, {name: -tensors_of(source)[name]})
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert [is_mapped(source), is_mapped(source)] == [False, True]
    edit_json(source / "config.json", rms_norm_eps=0.1)
    assert not is_mapped(source)
    with mock.patch.object(cached_weights, "source_digest", return_value="another"):
        assert not is_mapped(source)
    assert len(weight_cache.stored_files()) == 1


@torch_only
def test_damage_anywhere_never_gives_other_weights(source):
    is_mapped(source)
    (file,), draw = weight_cache.stored_files(), np.random.default_rng(0)
    whole, entry = file.read_bytes(), weight_cache.described(file)
    expected = [array.tobytes() for array in weight_cache.read(entry)]
    places = [*draw.integers(len(whole), size=200), *range(len(whole) - 2000, len(whole))]
    flipped = (whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in places)
    for damaged in (*flipped, whole[:-1], whole[64:], b"", b"[]\2" + bytes(7)):
        file.unlink()
        file.write_bytes(damaged)
        found = weight_cache.read(entry)
        assert found is None or [array.tobytes() for array in found] == expected
    assert [is_mapped(source), is_mapped(source)] == [False, True]


@torch_only
def test_a_full_or_unwritable_disk_costs_only_time(source, tmp_path, monkeypatch):
    def fills_up(path, *_):
        path.write_bytes(b"a beginning")
        raise OSError(errno.ENOSPC, "No space left on device")

    with mock.patch.object(weight_cache, "_write_file", fills_up):
        assert not is_mapped(source)
    with mock.patch("shutil.disk_usage", return_value=mock.Mock(free=10**9)):
        assert not is_mapped(source)
    assert not list(weight_cache.folder().iterdir())
    monkeypatch.setenv("XDG_CACHE_HOME", str(FIXTURES / "tokenizer" / "tokenizer.json"))
    assert not is_mapped(source)


@torch_only
def test_the_limit_removes_the_least_recently_used(tmp_path, monkeypatch):
    a, b, c = (copy_of("llama", tmp_path / name) for name in "abc")

    def kept():
        return [weight_cache.described(path).source[-1] for path in weight_cache.stored_files()]

    is_mapped(a)
    (stat,) = weight_cache.stored_files().values()
    monkeypatch.setenv(weight_cache.LIMIT, f"{2.5 * stat.st_size / 1000}kB")
    assert [*map(is_mapped, (b, a, c))] == [False, True, False] and kept() == ["c", "a"]
    shutil.rmtree(c)
    assert not is_mapped(b) and kept() == ["b", "a"]
    monkeypatch.setenv(weight_cache.LIMIT, "plenty")
    with pytest.raises(ValueError, match=f"{weight_cache.LIMIT} is 'plenty'"):
        is_mapped(a)


@torch_only
def test_the_command_lists_and_clears_only_what_we_wrote(source, command):
    assert command("cache")[0] == command("cache", "clear")[0] == 0
    is_mapped(source)
    (theirs := weight_cache.folder() / "mine.weights").write_text("notes")
    status, listed, _ = command("cache")
    assert status == 0 and f"{source} (q8)" in listed and str(theirs.parents[1]) in listed
    assert command("cache", "clear")[1].startswith("Freed")
    assert list(theirs.parent.iterdir()) == [theirs] and str(source) not in command("cache")[1]
