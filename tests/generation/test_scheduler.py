"""Rows that join and leave: each gives what it gives alone, whatever becomes of the others."""

import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from helpers import (
    HELLO,
    assert_close,
    assert_greedy,
    every_kind,
    fresh_model,
    ids,
    log_softmax,
    logits_of,
    on_torch,
    request_of,
    scheduled,
    shared_model,
    steps_taken,
)
from keras_llm import generation
from keras_llm.generation.cache.manager import KVCache
from keras_llm.generation.scheduler import Scheduler
from keras_llm.models.generation.generators import generator_for

ENDLESS = {"max_new_tokens": 12, "stop_token_ids": []}
torch_only = pytest.mark.only_on("torch")


def finish(scheduler, rows):
    while not all(row.finished for row in rows):
        scheduler.next()
    return [row.new_ids for row in rows]


def is_idle(model):
    scheduler = generator_for(model).scheduler
    return not scheduler._requests and not scheduler._caches()


@every_kind("qwen3_5")
def test_rows_that_come_and_go_get_the_uncached_numbers(name):
    model, shared = shared_model(name), ids(24)
    prompts = [shared + ids(9, 1), shared + ids(2, 2), [5], shared[:20], shared + ids(9, 1), [6, 7]]
    made = scheduled(model, prompts, max_new_tokens=7, stop_token_ids=range(20), batch_size=4)
    texts = [prompt + new for prompt, (new, _) in zip(prompts, made, strict=True)]
    if model._decoder.architecture.ropes_that_follow_length:  # these are in test_differential
        return assert_close(made[0][1], made[4][1])
    expected = log_softmax(logits_of(model, [text + [0] * (40 - len(text)) for text in texts]))
    for prompt, (new, logprobs), row in zip(prompts, made, expected, strict=True):
        assert_close(logprobs, row[len(prompt) - 1 :][: len(new)])


row_options = st.fixed_dictionaries(
    {"max_new_tokens": st.integers(0, 20), "seed": st.integers(0, 9)},
    optional={
        "temperature": st.sampled_from([0, 0.7, 2]),
        "top_k": st.sampled_from([0, 3, 70]),
        "top_p": st.just(0.8),
        "repetition_penalty": st.just(1.4),
        "frequency_penalty": st.just(0.6),
        "logit_bias": st.just({7: 3.0}),
        "min_new_tokens": st.just(5),
        "stop_token_ids": st.just(range(15)),
    },
)
arrivals = st.tuples(st.integers(0, 4), st.sampled_from([0, 20, 45]), st.integers(1, 40))


@torch_only
@pytest.mark.parametrize("name", ["llama", "gemma3", "qwen3_5"])
@settings(max_examples=10, phases=[Phase.generate])  # shrinking would take minutes
@given(st.lists(st.tuples(arrivals, row_options), min_size=2, max_size=7))
def test_a_row_gives_what_it_gives_alone(name, work):
    model, rows, alone = shared_model(name), [], []
    scheduler = Scheduler(generator_for(model).engine)
    for index, ((pause, shared, own), options) in enumerate(work):
        prompt = ids(45)[:shared] + ids(own, index + 1)
        alone += model.generate_ids([prompt], **ENDLESS | options)
        rows.append(request_of(model, prompt, **options))
        scheduler.insert(rows[-1])
        for _ in range(pause):
            scheduler.next()
    assert finish(scheduler, rows) == alone


@torch_only
def test_a_free_seat_is_taken_at_once_and_no_more_are_made():
    model, prompts = shared_model("llama"), [ids(3, seed) for seed in range(40)]
    with steps_taken() as steps:
        rows = model.generate_ids(
            prompts, stop_token_ids=range(15), max_new_tokens=40, batch_size=4
        )
    assert_greedy(model, prompts, rows)
    lengths = np.array([len(row) for row in rows])
    batched = sum(len(step) > 1 for step in steps)
    assert max(map(len, steps)) == 4
    assert batched <= (lengths + 3).sum() / 4 + lengths.max() < lengths.reshape(-1, 4).max(1).sum()


@torch_only
def test_many_prompts_get_a_progress_bar(capsys):
    model, options = shared_model("llama"), {"max_new_tokens": 1, "batch_size": 2}
    model.generate(["a", "b"], **options)
    model.generate(["a", "b", "c"], progress=False, **options)
    assert capsys.readouterr() == ("", "")
    model.generate(["a", "b", "c"], **options)
    assert "3/3" in capsys.readouterr().err


@torch_only
def test_a_long_prompt_is_read_between_the_steps_of_others():
    model = shared_model("llama")
    scheduler, running = Scheduler(generator_for(model).engine), request_of(model, [5])
    scheduler.insert(running)
    scheduler.next()
    scheduler.insert(long := request_of(model, ids(1000)))
    for made in range(2, 6):
        assert not long.events
        scheduler.next()
        assert len(running.events) == made
    assert_greedy(model, [ids(1000)], finish(scheduler, [long]))


@pytest.mark.parametrize("batch_size", [on_torch(1), 8])
@pytest.mark.parametrize("name", ["llama", on_torch("gemma3"), on_torch("nemotron_h")])
def test_a_shared_prefix_is_read_once(name, batch_size):
    model, prompts = shared_model(name), [ids(150, batch_size) + ids(4, s) for s in range(20, 28)]
    with steps_taken() as steps:
        rows = model.generate_ids(prompts, max_new_tokens=2, batch_size=batch_size, progress=False)
    # With one row at a time, nothing says where a window or a state should get its first mark.
    assert sum(map(sum, steps)) <= 150 * (1 if batch_size > 1 or name == "llama" else 2) + 8 * 6
    assert_greedy(model, prompts, rows)


@torch_only
@pytest.mark.parametrize(("name", "opening"), [("gemma3", ""), ("llama", "shared " * 30)])
def test_conversations_that_take_turns_each_keep_their_cache(name, opening):
    model = fresh_model(name)
    chats = [[{"role": "user", "content": opening + letter * 90}] for letter in "abc"]
    for chat in chats:
        chat += [{"role": "assistant", "content": model.chat(chat, **ENDLESS)}, *HELLO]
    for chat in chats:
        with steps_taken() as steps:
            reply = model.chat(chat, max_new_tokens=3)
        assert sum(map(sum, steps)) < 90
        assert reply == fresh_model(name).chat(chat, max_new_tokens=3)


@torch_only
@pytest.mark.filterwarnings("ignore:On a CPU")
def test_a_call_repeats_to_the_last_bit_though_it_reads_less():
    model = fresh_model("llama", dtype="bfloat16")
    ((_, first),) = scheduled(model, [ids(300)], **ENDLESS)
    with steps_taken() as steps:
        ((_, second),) = scheduled(model, [ids(300)], **ENDLESS)
    assert steps[0] == [300 - 256]
    assert_close(second, first, 0)


def test_threads_share_steps():
    model, gate = shared_model("mistral"), threading.Barrier(4)
    prompts, options = [ids(5, seed) for seed in range(4)], ENDLESS | {"max_new_tokens": 30}
    insert = Scheduler.insert
    with (
        mock.patch.object(Scheduler, "insert", lambda *given: (insert(*given), gate.wait(60))),
        steps_taken() as steps,
        ThreadPoolExecutor(4) as pool,
    ):
        rows = list(pool.map(lambda prompt: model.generate_ids([prompt], **options)[0], prompts))
    assert len(steps) < 40
    assert_greedy(model, prompts, rows)


@pytest.mark.only_on("torch", "tensorflow")
@pytest.mark.further
def test_threads_get_their_own_answers():
    chats = [[{"role": "user", "content": letter * 9}] for letter in "abcdef"]
    expected = [shared_model("mistral").chat(chat, **ENDLESS) for chat in chats]
    model = fresh_model("mistral")
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda chat: model.chat(chat, **ENDLESS), chats * 2)) == expected * 2


@torch_only
def test_an_abandoned_stream_frees_its_slot():
    model, options = shared_model("llama"), ENDLESS | {"max_new_tokens": 500}
    closed, dropped = model.stream("a", **options), model.stream("b", **options)
    next(closed), next(dropped)
    closed.close()
    del dropped
    assert is_idle(model)


@torch_only
def test_a_bad_row_harms_no_other_and_leaves_nothing_in_its_slot():
    model, expected = fresh_model("mistral"), shared_model("mistral").generate("ab", **ENDLESS)
    bad = model.tokenizer.encode("~ {")[-1]
    table = model.get_layer("embed_tokens").weights[0]
    table.assign(np.where(np.arange(96)[:, None] == bad, np.nan, table.numpy()))
    stream = model.stream("ab", **ENDLESS)
    opening = next(stream)
    with pytest.raises(FloatingPointError):
        model.generate_ids([[5]], logit_bias={bad: 99}, **ENDLESS)
    with pytest.raises(FloatingPointError):
        model.generate_ids([[5, bad, 6]], **ENDLESS)
    with pytest.raises(ValueError, match="no token to choose"):
        model.generate("a", choices=["b"], logit_bias=dict.fromkeys(range(96), -np.inf))
    assert model.generate("ab", **ENDLESS) == opening + "".join(stream) == expected
    assert is_idle(model)


@torch_only
def test_a_prompt_that_does_not_fit_in_memory_fails_alone():
    model, reserve = shared_model("llama"), KVCache.reserve

    def limited(self, tokens):
        if tokens > 256:
            raise MemoryError
        reserve(self, tokens)

    stream = model.stream("ab", **ENDLESS)
    opening = next(stream)
    with mock.patch.object(KVCache, "reserve", limited), pytest.raises(MemoryError):
        model.generate_ids([ids(300, 7)])
    assert opening + "".join(stream) == model.generate("ab", **ENDLESS)


@torch_only
@pytest.mark.parametrize(
    ("name", "file"), [("llama", ""), ("qwen3_5", ""), ("llama", "generator.py")]
)
def test_ctrl_c_at_any_line_harms_no_other_row_or_thread(name, file):
    model, folder = shared_model(name), str(Path(generation.__file__).parent / file)
    options = {"max_new_tokens": 8, "regex": "[a-f]{20}", "temperature": 1, "seed": 0}
    expected = model.generate("ab", **options)

    def lines_until(interruption):
        lines = 0

        def trace(frame, event, _):
            nonlocal lines
            lines += event == "line"
            if lines == interruption:
                raise KeyboardInterrupt
            return trace if frame.f_code.co_filename.startswith(folder) else None

        stream, before = model.stream("ab", **options), sys.gettrace()
        opening = next(stream)
        sys.settrace(trace)
        try:
            model.generate(["cd", "c" * 40], max_new_tokens=4)
        except KeyboardInterrupt:
            assert lines == interruption
        finally:
            sys.settrace(before)
        rest = []
        other = threading.Thread(target=rest.extend, args=[stream], daemon=True)
        other.start()
        other.join(60)
        assert opening + "".join(rest) == expected and is_idle(model)
        return lines

    every = range(1, min(map(lines_until, [-1] * 3)))
    for line in {*random.Random(0).sample(every, 40), *every[-25:]}:
        lines_until(line)
