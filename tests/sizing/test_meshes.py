"""`inspect --train`, and the table that splits weights."""

import importlib.util
import json
import math
from itertools import chain

import pytest
from hypothesis import given
from hypothesis import strategies as st

import keras_llm
from helpers import run
from keras_llm.architecture.sharding import devices_in, split_of
from keras_llm.families.presets import preset

pytestmark = pytest.mark.once


def plan(name, recipe="full", **options):
    return keras_llm.inspect(name, train=True, **options).training_plans[recipe]


@pytest.mark.parametrize(
    ("name", "options", "flags"),
    [
        ("qwen3-0.6b", {"memory": "24GB"}, ""),
        ("qwen3-0.6b", {"memory": "24GB", "devices": 4}, "--distribute"),
        ("qwen3-8b", {"memory": "80GB", "devices": 8}, "--fsdp 4"),
        ("qwen3-32b", {"memory": "80GB", "devices": 8}, "--fsdp 8 --remat"),
        ("qwen3-8b", {"memory": "80GB", "devices": 8, "batch_size": 4}, "--tensor-parallel 2"),
    ],
)
def test_the_least_sharding_that_fits_is_proposed(name, options, flags):
    found = plan(name, **options)
    assert found.fits and found.flags.endswith(flags) and bool(found.flags) == bool(flags)
    assert math.prod(found.mesh.values()) == options.get("devices", 1)


def test_where_nothing_fits_it_says_so():
    size = keras_llm.inspect("qwen3-32b", train=True, devices=2, memory="24GB")
    assert not size.training_plans["full"].fits and "which is too much" in str(size)
    assert size.training_plans["full"].memory.total > 16 * size.parameters / 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train": True}, "memory of one device"),
        ({"devices": 8}, "train goes with"),
        ({"train": True, "memory": "80GB", "devices": 0}, "devices is 0"),
        ({"train": True, "memory": "80GB", "devices": 7, "batch_size": 2}, "a multiple of 7"),
    ],
)
def test_bad_requests_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        keras_llm.inspect("qwen3-8b", **options)


@pytest.mark.slow
def test_the_command_gives_json():
    flags = "inspect qwen3-8b --train --devices 8 --memory 80GB --json".split()
    found = json.loads(run("-m", "keras_llm", *flags).stdout)["training_plans"]["full"]
    assert found["mesh"] == {"data": 2, "fsdp": 4, "experts": 1, "tensor": 1}


sizes = st.integers(1, 12)


@given(
    path=st.sampled_from(["a/o_proj/kernel", "a/experts/down_proj", "a/table/embeddings", "mine"]),
    shape=st.lists(sizes, min_size=1, max_size=3),
    mesh=st.fixed_dictionaries(dict.fromkeys(("fsdp", "experts", "tensor"), st.integers(1, 3))),
)
def test_a_split_is_even_and_uses_each_axis_of_the_mesh_once_at_most(path, shape, mesh):
    try:
        split = split_of(path, shape, mesh)
    except ValueError as error:
        assert "cannot divide" in str(error) and max(mesh["experts"], mesh["tensor"]) > 1
        return
    assert len(used := [*chain(*split)]) == len(set(used))
    assert not any(size % devices_in(axes, mesh) for size, axes in zip(shape, split, strict=True))


@pytest.mark.slow
@pytest.mark.compiles
@pytest.mark.skipif(not importlib.util.find_spec("jax_plugins"), reason="JAX has no CUDA plugin.")
def test_the_memory_is_within_15_percent_of_xlas_for_eight_h100s():
    from benchmarks.meshes import compiled_bytes

    found = plan("qwen3-8b", devices=8, memory="24GB", context=2048)
    xla = compiled_bytes(preset("qwen3-8b"), found.mesh, found.remat, 8, 2048)
    assert found.memory.total == pytest.approx(xla, rel=0.15)
