"""Log-probabilities, scores, and the options that change logits."""

import re
from unittest import mock

import numpy as np
import pytest
import torch

import keras_llm
from helpers import (
    HELLO,
    assert_close,
    checkpoint,
    log_softmax,
    on_torch,
    random_ids,
    shared_model,
    steps_taken,
)
from keras_llm.generation.engine import Engine
from tiny import judge, judged_logits

ENDLESS = {"max_new_tokens": 12, "stop_token_ids": []}
torch_only = pytest.mark.only_on("torch")


@pytest.fixture
def model():
    return shared_model("llama")


def judged(tokens, name="llama"):
    return log_softmax(judged_logits(checkpoint(name), np.array([tokens]))[0])


def test_log_probabilities_are_transformers_before_any_option(model):
    prompt, options = model.tokenizer.encode("ab c"), {"temperature": 1.5, "seed": 1, **ENDLESS}
    completions = model.complete("ab c", n=2, logprobs=3, presence_penalty=1, **options)
    texts = model.generate(["ab c"] * 2, presence_penalty=1, **options)
    assert [each.text for each in completions] == texts and texts[0] != texts[1]
    for each in completions:
        assert isinstance(each, keras_llm.Completion) and each.finish_reason == "length"
        expected = judged(prompt + each.token_ids)[len(prompt) - 1 : -1]
        assert_close(each.logprobs, expected[range(12), each.token_ids])
        assert [list(top) for top in each.top_logprobs] == np.argsort(-expected)[:, :3].tolist()
        assert_close([list(top.values()) for top in each.top_logprobs], -np.sort(-expected)[:, :3])


@torch_only
def test_why_a_completion_ended(model):
    (whole,) = model.complete(HELLO, **ENDLESS)
    assert whole.text == model.chat(HELLO, **ENDLESS) and whole.top_logprobs == [{}] * 12
    end = whole.token_ids[4]
    kept = whole.token_ids[: whole.token_ids.index(end) + 1]
    (by_id,) = model.complete(HELLO, max_new_tokens=len(kept), stop_token_ids=[end])
    assert (by_id.finish_reason, by_id.token_ids) == ("stop", kept)
    (by_text,) = model.complete(HELLO, stop=whole.text[5:7], **ENDLESS)
    assert by_text.finish_reason == "stop" and len(by_text.logprobs) == len(by_text.token_ids) < 12
    assert by_text.text == whole.text.partition(whole.text[5:7])[0]
    assert model.complete("a", max_new_tokens=0) == [keras_llm.Completion("", [], [], [], "length")]


@torch_only
def test_the_prompt_of_several_completions_is_read_once(model):
    with steps_taken() as steps:
        model.complete("q" * 99, n=6, max_new_tokens=2, temperature=1)
    assert sum(map(sum, steps)) <= 101 + 6 * 2


def test_penalties_count_only_new_tokens_and_a_bias_is_added(model):
    prompt, bias = [7, 7, 9], {7: 2.5, 11: 1.0, 12: -np.inf}
    options = {"presence_penalty": 0.4, "frequency_penalty": 0.3, "logit_bias": bias}
    (new,) = model.generate_ids([prompt], max_new_tokens=30, stop_token_ids=[], **options)
    for index, logits in enumerate(judged(prompt + new)[2:-1]):
        counts = np.bincount(new[:index], minlength=96)
        logits[list(bias)] += list(bias.values())
        assert new[index] == np.argmax(logits - 0.3 * counts - 0.4 * (counts > 0))
    assert len(set(new)) < len(new)


@torch_only
@pytest.mark.parametrize("least", [0, 1, 5])
def test_min_new_tokens_and_a_bias_are_transformers(model, least):
    options = {"max_new_tokens": 12, "min_new_tokens": least, "repetition_penalty": 1.3}
    expected = judge(checkpoint("llama")).generate(
        torch.tensor([[7, 8]]), eos_token_id=[2, 9], sequence_bias=[[[9], 9.0]], **options
    )
    rows = model.generate_ids([[7, 8]], stop_token_ids=[2, 9], logit_bias={"9": 9}, **options)
    assert rows == expected[:, 2:].tolist() and len(rows[0]) == least + 1


@pytest.mark.parametrize("name", ["llama", on_torch("gemma3"), on_torch("qwen3_5")])
def test_scores_are_transformers(name):
    shared = random_ids(40).tolist()
    prompts = [shared, shared, [5], shared[:30], [6, 7], shared]
    continuations = [[8, 9, 10], [8, 11], random_ids(70, seed=1).tolist(), shared[30:], [], [8]]
    expected = [
        judged(prompt + new, name)[len(prompt) - 1 :][range(len(new)), new].sum()
        for prompt, new in zip(prompts, continuations, strict=True)
    ]
    assert_close(shared_model(name).score(prompts, continuations), expected)


@torch_only
def test_scores_of_texts_and_conversations(model):
    prompt, both = model.tokenizer.encode("ab"), model.tokenizer.encode("ab cd")
    expected = model.score([prompt], [both[len(prompt) :]])
    assert_close(model.score(["ab"], [" cd"]), expected)
    assert_close(model.score("ab", [" cd", ""]), [*expected, 0])
    assert_close(model.score("ab", " cd"), expected[0])
    (reply,) = model.complete(HELLO, **ENDLESS)
    assert_close(model.score([HELLO], [reply.token_ids]), [sum(reply.logprobs)])
    assert model.score([], []) == []


@torch_only
def test_a_score_never_holds_the_logits_of_a_whole_text(model):
    with mock.patch.object(
        Engine, "logits_at", autospec=True, side_effect=Engine.logits_at
    ) as made:
        model.score([[5]] * 3, random_ids(3, 500))
    assert max(len(call.args[2]) for call in made.call_args_list) == 64


@torch_only
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.complete("a", n=0), "n is 0"),
        (lambda m: m.complete("a", logprobs=97), "logprobs is 97"),
        (lambda m: m.complete(["a", "b"]), "Message 0"),
        (lambda m: m.score(["a", "b"], ["c"]), "one for each prompt"),
        (lambda m: m.score([[]], [[5]]), "at least one"),
        (lambda m: m.score([[5]], [[96]]), "id 96"),
        (lambda m: m.score([[5]], [[5] * 10**5]), "fit in the context"),
        (lambda m: m.stream("a", logit_bias={96: 1}), "logit_bias holds the token id 96"),
        (lambda m: m.stream("a", logit_bias={5: np.nan}), "logit_bias of 5"),
        (lambda m: m.stream("a", logit_bias=[5]), "logit_bias is"),
        (lambda m: m.stream("a", presence_penalty="x"), "presence_penalty is"),
        (lambda m: m.stream("a", min_new_tokens=-1), "min_new_tokens is -1"),
        (lambda m: m.stream("a", batch_size=0), "batch_size is 0"),
        (lambda m: m.stream("a", draft="small"), "a model or one of"),
    ],
)
def test_bad_input(model, call, message):
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        call(model)
