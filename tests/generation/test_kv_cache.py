"""The paged KV cache: its dtypes, its shared blocks and its budget."""

import random
import weakref

import keras
import ml_dtypes
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import keras_llm
from helpers import (
    assert_close,
    assert_greedy,
    checkpoint,
    copy_of,
    engine_of,
    fresh_model,
    ids,
    in_a_step,
    kernels_called,
    logits_of,
    on_torch,
    request_of,
    scheduled,
    scheduler_of,
    shared_model,
    stepped_logits,
    steps_taken,
)
from keras_llm.families.tiny import CONFIGS
from keras_llm.generation.cache import formats
from keras_llm.generation.cache.layout import BLOCK
from keras_llm.generation.cache.manager import CacheManager, bytes_of
from keras_llm.generation.prefilling import ChunkPolicy
from keras_llm.generation.scheduler import Scheduler
from keras_llm.models.generation.methods import caller_of
from keras_llm.utils import memory
from keras_llm.utils.collector import collector_paused

ENDLESS = {"max_new_tokens": 12, "stop_token_ids": []}
torch_only = pytest.mark.only_on("torch")
LLAMA_BLOCK = 2 * 2 * 2 * BLOCK * 8 * 4  # layers, keys and values, heads, tokens, width, float32


def round_trip(x, dtype):
    return in_a_step(lambda x: formats.decode(formats.encode(x, dtype), x.shape[-1]), x)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bits_round_as_numpy_does(dtype):
    x = np.random.default_rng(0).normal(size=(3, 16)).astype("float32")
    assert_close(
        round_trip(x, dtype), x.astype(getattr(ml_dtypes, dtype, dtype)).astype("float32"), 0
    )


@pytest.mark.parametrize(("width", "group"), [(64, 32), on_torch(80, 16), on_torch(18, 2)])
def test_q8_is_off_by_half_a_step_of_each_group(width, group):
    sizes = np.logspace(-2, 6, 400 * width // group).reshape(400, -1, 1)
    x = (np.random.default_rng(0).normal(size=(400, width // group, group)) * sizes).astype(
        "float32"
    )
    x[0] = 0
    error = np.abs(round_trip(x.reshape(400, -1), "q8").reshape(x.shape) - x)
    # A scale has three bits after its first, and is rounded up.
    step = np.maximum(9 / 8 * np.abs(x).max(-1, keepdims=True) / 127, 2.0**-16)
    assert (error <= 0.501 * step).all()


@torch_only
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "float32"),
        ({"quantize": "q4"}, "float16"),
        ({"quantize": "bf16"}, "float16"),
        ({"dtype": "bfloat16"}, "bfloat16"),
        ({"quantize": "q8", "kv_cache_dtype": "float32"}, "float32"),
        ({"kv_cache_dtype": "q8"}, "q8"),
    ],
)
def test_the_default_dtype(options, expected):
    assert engine_of(fresh_model("llama", **options)).layout.dtype == expected


@pytest.mark.parametrize(("dtype", "bits"), [on_torch("float16", 11), ("bfloat16", 8), ("q8", 7)])
@pytest.mark.parametrize("name", ["gemma3", on_torch("deepseek_v3"), on_torch("qwen3_5")])
@pytest.mark.further("jax")
def test_a_narrower_cache_loses_only_its_last_bits(name, dtype, bits):
    model, row = fresh_model(name, kv_cache_dtype=dtype), np.array([ids(44)], "int32")
    expected = logits_of(model, row)[:, 39:]
    error = np.abs(stepped_logits(model, row, 40) - expected).max() / np.abs(expected).max()
    assert 1e-6 < error < 2.0 ** (4 - bits)


@pytest.mark.parametrize(
    "name", ["gemma4", on_torch("gpt_oss"), on_torch("llama4"), on_torch("deepseek_v3")]
)
def test_kernels_read_the_blocks_of_unequal_rows_in_place(name):
    wide = {"head_dim": 16, "global_head_dim": 32, "kv_lora_rank": 24, "sliding_window": 40}
    wide |= {"attention_chunk_size": 40}
    fields = CONFIGS[name] | {k: v for k, v in wide.items() if k in CONFIGS[name]}
    keras.utils.set_random_seed(0)
    model = type(shared_model(name))(**fields | {"initializer_range": 0.3})
    prompts = [ids(100), ids(100)[:70] + ids(3, 1), [5]]
    with kernels_called() as called:
        rows = model.generate_ids(prompts, max_new_tokens=34, stop_token_ids=[])
    assert {"flash.attend.float32", "segments.attend.float32"} <= called
    assert_greedy(model, prompts, rows)


@pytest.mark.parametrize("name", ["llama", on_torch("gemma3"), "qwen3_5"])
@pytest.mark.further("jax")
def test_a_fork_shares_its_blocks_until_one_of_them_writes(name):
    engine, manager = engine_of(model := shared_model(name)), CacheManager()
    engine.logits_after(first := manager.new_cache(engine.layout), ids(70))
    before, second = manager.used(), first.fork(70)
    assert manager.used() == before == bytes_of([first, second])
    for cache, token in ((first, 5), (second, 6)):
        logits = keras.ops.convert_to_numpy(engine.decode([cache], np.array([token], "int32")))
        assert_close(logits[0], logits_of(model, [[*ids(70), token]])[0, -1])
    assert manager.used() <= before + sum(pool.block_bytes for pool in manager.pools())
    first.free(), second.free()
    assert manager.used() == 0


def most_used(model, requests):
    scheduler, used = Scheduler(engine_of(model)), []
    for request in requests:
        scheduler.insert(request)
    while scheduler.requests():
        scheduler.next()
        used.append(scheduler.manager.used())
    return max(used)


@torch_only
def test_rows_take_only_their_own_tokens_and_samples_share_their_prompt():
    model = shared_model("llama")
    mixed = [request_of(model, ids(length, length)) for length in (1000, *range(2, 17))]
    assert most_used(model, mixed) <= (32 + 15) * LLAMA_BLOCK
    samples = [request_of(model, ids(1000), temperature=1, seed=seed) for seed in range(8)]
    assert most_used(model, samples) <= (31 + 8) * LLAMA_BLOCK


@torch_only
def test_a_window_frees_its_old_blocks():
    model = shared_model("mistral")
    request = request_of(model, [5], max_new_tokens=150)
    assert most_used(model, [request]) <= 2 * LLAMA_BLOCK
    assert_greedy(model, [[5]], [request.new_ids])


work = st.tuples(
    st.integers(0, 6), st.sampled_from([0, 40, 70]), st.integers(1, 50), st.integers(1, 70)
)


@torch_only
@pytest.mark.parametrize("draft", [None, "model"])
@pytest.mark.parametrize("name", ["llama", "gemma3", "qwen3_5"])
@settings(max_examples=3, phases=[Phase.generate])  # shrinking would take minutes
@given(st.lists(work, min_size=5, max_size=8), st.integers(0, 99))
def test_under_overload_each_gets_its_solo_tokens_within_the_budget(name, draft, work, seed):
    model, draw, requests = shared_model(name), random.Random(seed), []
    budget = engine_of(model).layout.bytes_for(draw.choice([200, 300]))
    scheduler = Scheduler(engine_of(model), memory=budget)
    if seed % 2:  # as on a GPU, where a pool's whole capacity takes memory
        scheduler.manager._is_lazy = False

    def step():
        scheduler.next()
        assert scheduler.manager.footprint() <= budget
        if draw.random() < 0.01:
            scheduler.remove(draw.choice(requests))

    for index, (pause, shared, own, new) in enumerate(work):
        options = {"max_new_tokens": new, "temperature": 1, "seed": index}
        prompt = ids(70)[:shared] + ids(own, index + 1)
        requests.append(request_of(model, prompt, draft and model, **options))
        scheduler.insert(requests[-1])
        for _ in range(pause):
            step()
    while scheduler.requests():
        step()
    while scheduler.manager.evict():
        pass
    assert scheduler.manager.used() == 0
    for index, request in enumerate(requests):
        options = {"max_new_tokens": request.max_new_tokens, "temperature": 1, "seed": index}
        (alone,) = model.generate_ids([request.params.prompt], **ENDLESS | options)
        assert (
            not request.error
            and request.new_ids == alone[: len(request.new_ids) if request.removed else None]
        )


@pytest.mark.parametrize("name", ["llama", on_torch("lfm2")])
def test_a_preempted_request_resumes_with_the_same_tokens(name):
    model, prompts = fresh_model(name), [ids(30, seed) for seed in range(4)]
    model.kv_cache_memory = f"{engine_of(model).layout.bytes_for(260) / 1000}kB"
    rows = model.generate_ids(prompts, max_new_tokens=100, stop_token_ids=[])
    assert scheduler_of(model).preemptions and [*map(len, rows)] == [100] * 4
    assert_greedy(model, prompts, rows)


@torch_only
def test_so_does_one_whose_rope_changes_with_each_token(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 8.0, "rope_theta": 100.0}
    folder = copy_of("llama", tmp_path, rope_parameters=rope, max_position_embeddings=40)
    model, prompts = keras_llm.from_pretrained(folder), [ids(n, n) for n in (30, 45, 20)]
    options = {"max_new_tokens": 70, "stop_token_ids": []}
    alone = [scheduled(model, [prompt], **options)[0] for prompt in prompts]
    model.kv_cache_memory = 9 * LLAMA_BLOCK
    for (new, logprobs), expected in zip(scheduled(model, prompts, **options), alone, strict=True):
        assert new == expected[0]
        assert_close(logprobs, expected[1])
    assert scheduler_of(model).preemptions


@torch_only
def test_another_calls_short_prompt_does_not_wait_for_a_long_one():
    model = shared_model("llama")
    scheduler, long, short = (
        Scheduler(engine_of(model)),
        request_of(model, ids(2000)),
        request_of(model, ids(50, 1)),
    )
    scheduler.insert(long)
    scheduler.next()
    short.call = "another"
    scheduler.insert(short)
    scheduler.next()
    assert short.events and long.prefilled <= 512
    while scheduler.requests():
        scheduler.next()
    assert_greedy(model, [ids(2000), ids(50, 1)], [long.new_ids, short.new_ids])


@torch_only
def test_the_pools_go_with_their_hooks_without_a_collection():
    model = fresh_model("llama")
    with model.hooks({"layers.0.output": lambda x, context: -x}), collector_paused():
        model.generate_ids([ids(40)], **ENDLESS)
        generator = caller_of(model).generator()
        pool = weakref.ref(generator.scheduler.manager.pools()[0])
        generator.scheduler = None
        assert pool() is None


@torch_only
def test_unused_prefixes_go_before_any_request_waits():
    model = fresh_model("llama", kv_cache_memory=f"{20 * LLAMA_BLOCK // 1024}KiB")
    model.generate_ids([ids(520)], **ENDLESS)
    with steps_taken() as steps:
        model.generate_ids([ids(90, 1), ids(90, 2)], **ENDLESS)
    assert [1, 1] in steps and not scheduler_of(model).preemptions
    with steps_taken() as steps:  # only its end has gone
        model.generate_ids([ids(520)], max_new_tokens=1)
    assert sum(map(sum, steps)) == 520 - 256


@torch_only
def test_what_can_never_fit_is_refused_at_once_with_the_figures():
    model = fresh_model("llama", kv_cache_memory=f"{6 * LLAMA_BLOCK // 1024}KiB")
    figures = "need 56.00 KiB of KV cache. kv_cache_memory is 48.00 KiB, which holds 128 tokens"
    with steps_taken() as steps:
        with pytest.raises(ValueError, match=f"too long: its 140 tokens {figures}"):
            model.generate_ids([[5], ids(140)])
        with pytest.raises(ValueError, match=f"100 tokens and 40 new ones {figures}"):
            model.generate_ids([ids(100)], max_new_tokens=40)
        with pytest.raises(ValueError, match=figures):
            model.score([ids(100)], [ids(40)])
    assert not steps
    with pytest.warns(UserWarning, match=r"kv_cache_memory\) of 128 tokens is full"):
        assert len(model.generate_ids([ids(100)], stop_token_ids=[])[0]) == 28


def test_a_pool_keeps_its_blocks_when_it_grows_or_shrinks(monkeypatch):
    monkeypatch.setattr("keras_llm.generation.cache.manager._FIRST_TOKENS", 64)
    engine, manager = engine_of(model := shared_model("llama")), CacheManager()
    gone, kept = (manager.new_cache(engine.layout) for _ in range(2))
    engine.logits_after(gone, ids(30, 1)), engine.logits_after(kept, ids(30))
    kept.reserve(200), gone.free()
    (pool,) = manager.pools()
    pool.shrink()
    assert (pool.size, pool.capacity) == (8, 16)
    logits = keras.ops.convert_to_numpy(engine.logits_after(kept, ids(40)))
    assert_close(logits[0], logits_of(model, [ids(40)])[0, -1])


@pytest.mark.once
@pytest.mark.parametrize(
    ("own", "files"),
    [
        ("0::/a/b", {"a/memory.max": "900000000", "a/memory.stat": "anon 100\nfile 7\nshmem 20"}),
        ("0::/elsewhere", {"memory.max": "900000000", "memory.stat": "anon 120\nanon_thp 5"}),
        (
            "4:memory:/a",
            {
                "memory/a/memory.limit_in_bytes": "900000000",
                "memory/a/memory.stat": "total_rss 120",
            },
        ),
    ],
)
def test_free_memory_is_within_a_containers_limit(own, files, tmp_path, monkeypatch):
    for name, text in (files | {"own": own, "a/b/memory.max": "max"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "_OWN_CGROUPS", tmp_path / "own")
    assert list(memory._left_in_cgroups()) == [900_000_000 - 120]
    assert memory.free_memory() < 900_000_000


@torch_only
def test_the_default_budget_follows_the_free_memory(monkeypatch):
    model = fresh_model("llama")
    model.generate_ids([[5]], max_new_tokens=0)
    checked = model.stream("a" * 140)
    monkeypatch.setattr("keras_llm.generation.cache.budget._LEAST", 0)
    monkeypatch.setattr("keras_llm.generation.cache.budget.free_memory", lambda: 12 * LLAMA_BLOCK)
    with pytest.raises(ValueError, match=r"48\.00 KiB, half of the free memory"):
        model.generate_ids([ids(140)])
    with pytest.raises(ValueError, match="too long"):
        next(checked)


@pytest.mark.once
@pytest.mark.parametrize(
    ("options", "message"),
    [({"kv_cache_dtype": "int3"}, "one of float32"), ({"kv_cache_memory": 4}, "with a unit")],
)
def test_bad_settings(options, message):
    with pytest.raises(ValueError, match=message):
        keras_llm.from_pretrained(checkpoint("llama") / "not read", **options)


@torch_only
@pytest.mark.parametrize(("per_token", "widest"), [(0.001, 256), (0.006, 64), (0.03, 16), (1, 8)])
def test_a_chunk_holds_other_streams_up_for_half_a_second(per_token, widest, monkeypatch):
    model, clock = shared_model("llama"), [0.0]
    scheduler, extend = Scheduler(engine_of(model)), type(engine_of(model)).extend

    def slow(self, caches, chunks, width, *rest):
        clock[0] += per_token * width
        return extend(self, caches, chunks, width, *rest)

    monkeypatch.setattr(type(scheduler.engine), "extend", slow)
    monkeypatch.setattr("time.perf_counter", lambda: clock[0])
    scheduler.insert(stream := request_of(model, [5], max_new_tokens=200))
    scheduler.next()
    scheduler.insert(long := request_of(model, ids(800)))
    long.call, gaps = "another", []
    while not long.events:
        before, made = long.prefilled, len(stream.events)
        scheduler.next()
        gaps.append(long.prefilled - before)
        assert len(stream.events) == made + 1
    assert gaps[0] == ChunkPolicy().widest and max(gaps[2:]) == widest
    assert_greedy(model, [ids(800)], [long.new_ids])
