"""Drafts change how many steps a text takes, and nothing else."""

import itertools
from unittest import mock

import numpy as np
import pytest

import keras_llm
from helpers import (
    PROSE,
    assert_greedy,
    every_kind,
    fresh_model,
    log_softmax,
    logits_of,
    on_torch,
    random_ids,
    shared_model,
    steps_taken,
)
from keras_llm.generation import batch
from keras_llm.generation.speculative.drafters import ModelDrafter, NgramDrafter
from keras_llm.generation.speculative.policy import DraftLengthPolicy

ENDLESS = {"max_new_tokens": 24, "stop_token_ids": []}
PROMPTS = [[5, 6, 7] * 4, random_ids(9).tolist()]
torch_only = pytest.mark.only_on("torch")


@pytest.fixture
def eager():
    """Drafts whenever it can, whatever the clock says."""
    with mock.patch.object(
        DraftLengthPolicy, "width", lambda self, batch, rows, offers: 4 if offers else 1
    ):
        yield


def blurred(name):
    """A drafter that is often right, and often not."""
    model, random = fresh_model(name), np.random.default_rng(0)
    model.set_weights([w * random.normal(1, 0.1, w.shape) for w in model.get_weights()])
    return model


@every_kind("qwen3_5")
def test_greedy_text_is_unchanged(name, eager):
    model, verdicts = shared_model(name), []
    expected = model.generate_ids(PROMPTS, **ENDLESS)
    texts = [prompt + new for prompt, new in zip(PROMPTS, expected, strict=True)]

    def propose(self, text, count):
        """The true tokens, with every fifth one wrong."""
        true = next(each for each in texts if each[: len(text)] == text)
        return [true[i] if i % 5 else true[i] ^ 1 for i in range(len(text), len(text) + count)]

    with mock.patch.multiple(
        NgramDrafter,
        available=lambda self, text: 3,
        propose=propose,
        note=lambda self, proposed, kept: verdicts.append((kept > 0, kept < proposed)),
    ):
        assert model.generate_ids(PROMPTS, draft="ngram", **ENDLESS) == expected
    assert np.any(verdicts, axis=0).all()


@pytest.mark.parametrize("name", ["llama", on_torch("gemma3"), on_torch("qwen3_5")])
def test_a_draft_model_saves_steps_and_a_seed_gives_the_same_text(name, eager):
    model, draft = shared_model(name), blurred(name)
    options = ENDLESS | {"temperature": 0.3, "seed": 3, "frequency_penalty": 0.1}
    proposals, propose = [], ModelDrafter.propose

    def noted(self, text, count):
        proposals.append((list(text), propose(self, text, count)))
        return proposals[-1][1]

    with steps_taken(model) as steps, mock.patch.object(ModelDrafter, "propose", noted):
        rows = model.generate_ids(PROMPTS[1:], draft=draft, **options)
    assert len(steps) < 24 and rows == model.generate_ids(PROMPTS[1:], **options)
    assert_greedy(draft, *zip(*proposals, strict=True))  # so its cache went back rightly too


@torch_only
def test_sampled_text_keeps_its_distribution(eager):
    """Pearson's test of all the texts of three tokens, against the uncached model."""
    model, allowed, draws = shared_model("llama"), [5, 6, 7], 1500
    bias = {token: -np.inf for token in range(96) if token not in allowed}
    prompt, texts = [5, 5, 5, 6, 5, 7, 6, 6, 7, 7, 5], list(itertools.product(range(3), repeat=3))
    logits = logits_of(model, [prompt + [allowed[i] for i in text] for text in texts])
    logprobs = log_softmax(logits[:, -4:-1, allowed] / 2)
    expected = draws * np.exp(
        np.take_along_axis(logprobs, np.array(texts)[..., None], 2).sum((1, 2))
    )
    options = {"temperature": 2, "logit_bias": bias, "seed": 0, "progress": False}
    with steps_taken() as steps:
        rows = model.generate_ids([prompt] * draws, max_new_tokens=3, draft="ngram", **options)
    assert sum(step.count(2) for step in steps) > draws / 2
    counts = np.array([rows.count([allowed[i] for i in text]) for text in texts])
    assert expected.min() > 5 and ((counts - expected) ** 2 / expected).sum() < 54.05  # p = 0.001


@torch_only
def test_nothing_follows_a_stop_among_the_drafts(eager):
    model = shared_model("llama")
    (whole,), text = model.generate_ids(PROMPTS[1:], **ENDLESS), model.generate("ab", **ENDLESS)
    for end in set(whole):
        rows = model.generate_ids(PROMPTS[1:], stop_token_ids=[end], draft=model)
        assert rows == [whole[: whole.index(end) + 1]]
    assert (
        model.generate("ab", stop=text[9:11], draft=model, **ENDLESS) == text.split(text[9:11])[0]
    )


@torch_only
@pytest.mark.parametrize(("is_right", "most"), [(True, 0.5), (False, 1.03)])
def test_good_drafts_pay_and_bad_ones_cost_little(is_right, most):
    """By a clock on which a step takes 1, and 0.15 more for each further token."""
    model, options = fresh_model("llama"), ENDLESS | {"max_new_tokens": 150}
    text = [5, *model.generate_ids([[5]], **options)[0]]

    def propose(self, before, count):
        return [token ^ (not is_right) for token in text[len(before) :][:count]]

    def now():
        return sum(0.85 + 0.15 * sum(step) for step in steps)

    with (
        steps_taken() as steps,
        mock.patch.multiple(NgramDrafter, available=lambda self, text: 7, propose=propose),
        mock.patch.object(batch.backend, "clock", now),
    ):
        assert model.generate_ids([[5]], draft="ngram", **options) == [text[1:]]
    assert now() < most * 150


@torch_only
def test_ngrams_continue_the_longest_and_latest_match():
    def draft(text):
        drafter = NgramDrafter()
        return drafter.propose(text, drafter.available(text))

    assert draft([1, 2, 3, 4, 5, 6, 2, 3, 7, 8, 9, 1, 2, 3]) == [4, 5, 6]
    assert draft([2, 3, 4, 5, 6, 2, 3, 7, 8, 9, 2, 3]) == [7, 8, 9]
    assert draft([1, 2, 1, 2, 1, 2]) == [1, 2, 1, 2, 1, 2, 1]
    assert draft([1, 2, 3]) == draft([1]) == []


@torch_only
@pytest.mark.parametrize(("repeats", "width"), [(True, 8), (False, 1)])
def test_ngrams_learn_from_the_text_alone_whether_to_draft(repeats, width):
    """Random tokens of a few kinds match all the time, and seldom go on alike."""
    random, drafter, policy = np.random.default_rng(0), NgramDrafter(), DraftLengthPolicy()
    text = random.integers(12, size=400).tolist()
    text += text[:100] if repeats else random.integers(12, size=100).tolist()
    for _ in range(3):
        policy.note_step(1, 1, 1.0)
    counts = (drafter.available(text[:end]) for end in range(1, len(text)))
    widths = [policy.width(1, 1, [(drafter, count)] * bool(count)) for count in counts]
    assert np.mean(np.equal(widths[-80:], width)) > 0.9


@pytest.mark.only_on("jax")
def test_steps_are_queued_ahead_while_there_is_nothing_to_draft():
    model, queued, step = shared_model("llama"), [], batch.Batch.step

    def noted(self, may_run_ahead):
        queued.append(self.ahead is not None)
        step(self, may_run_ahead)

    nothing = mock.patch.object(NgramDrafter, "available", return_value=0)
    with mock.patch.object(batch.Batch, "step", noted), nothing:
        model.generate_ids(PROMPTS[1:], draft="ngram", **ENDLESS)
    assert all(queued[5:]) and len(queued) > 20


@torch_only
def test_a_draft_model_with_other_tokens_is_refused():
    other = fresh_model("llama")
    other._decoder.tokenizer = keras_llm.train_tokenizer([PROSE], vocab_size=300)
    with pytest.raises(ValueError, match="another tokenizer"):
        shared_model("llama").generate("a", draft=other)


@torch_only
def test_a_drafter_that_fails_harms_no_other_call(eager):
    model = shared_model("llama")
    first, second = (model.stream("ab", **ENDLESS, **own) for own in ({}, {"draft": "ngram"}))
    opening, _ = next(first), next(second)
    with (
        mock.patch.object(NgramDrafter, "available", return_value=3),
        mock.patch.object(NgramDrafter, "propose", side_effect=MemoryError),
    ):
        assert opening + "".join(first) == model.generate("ab", **ENDLESS)
    with pytest.raises(MemoryError):
        list(second)
