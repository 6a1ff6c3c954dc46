"""The tools give what the same experiments give with Torch's hooks on transformers' models."""

import contextlib
from unittest import mock

import numpy as np
import pytest
import torch

from helpers import (
    assert_close,
    checkpoint,
    every_kind,
    fresh_model,
    on_torch,
    random_ids,
    shared_model,
)
from keras_llm import interpret
from tiny import judge

torch_only = pytest.mark.only_on("torch")
CLEAN, CORRUPTED, ANSWERS = random_ids(2, 6), random_ids(2, 6, seed=1), [(7, 8), (9, 10)]
CORRUPTED[:, :2] = CLEAN[:, :2]


@torch.no_grad()
def difference(theirs, ids, module=None, edit=None):
    """The metric, with `edit` on a module's input."""
    with contextlib.ExitStack() as stack:
        if module:
            stack.enter_context(module.register_forward_pre_hook(lambda _, x: (edit(x[0]), *x[1:])))
        logits = theirs(torch.tensor(ids).long()).logits[:, -1]
    return np.mean([(own[a] - own[b]).item() for own, (a, b) in zip(logits, ANSWERS, strict=True)])


def input_of(theirs, module, ids):
    seen = []
    difference(theirs, ids, module, lambda x: seen.append(x) or x)
    return seen[0]


@pytest.mark.parametrize(
    ("name", "by"),
    [("llama", "head"), on_torch("llama", "position"), on_torch("gemma4", "position")],
)
def test_activation_patching(name, by):
    theirs, expected = judge(checkpoint(name)), []
    low, high = difference(theirs, CORRUPTED), difference(theirs, CLEAN)
    for block in theirs.model.layers:
        module = block.self_attn.o_proj if by == "head" else block
        clean, count = input_of(theirs, module, CLEAN), theirs.config.num_attention_heads
        heads = torch.arange(clean.shape[-1]) * count // clean.shape[-1]
        owners = heads if by == "head" else torch.arange(6)[:, None]
        for index in range(owners.max() + 1):
            found = difference(theirs, CORRUPTED, module, lambda x: clean.where(owners == index, x))  # noqa: B023
            expected.append((found - low) / (high - low))
    sites = "layers.*.attention.heads" if by == "head" else "layers.*.input"
    ours = interpret.activation_patching(shared_model(name), CLEAN, CORRUPTED, ANSWERS, sites, by)
    assert_close(ours.values.ravel(), expected, 1e-3)


@torch_only
@every_kind()
def test_a_sweep_gives_what_whole_passes_give(name):
    """It skips the blocks before a hook, and the tokens that both prompts begin with."""
    model, prompts = (
        shared_model(name),
        [[[5, 6, 7, 8, 9, n, 11], [5, 6, 7, 8, n]] for n in (20, 30)],
    )
    for sites, by in [("layers.*.attention.{}", "head"), ("layers.*.input", "position")]:
        for site in {sites.format(site) for site in ("key", "weights")}:
            found = interpret.activation_patching(model, *prompts, ANSWERS, site, by)
            with mock.patch("keras_llm.interpret.task.can_replay", return_value=False):
                whole = interpret.activation_patching(model, *prompts, ANSWERS, site, by)
            np.testing.assert_allclose(found.values, whole.values, atol=1e-3)


@torch_only
@pytest.mark.parametrize("shared", [2, 11])
def test_attention_weights_are_patched_beyond_a_sliding_window(shared):
    model, prompts = shared_model("gemma3"), random_ids(2, 12)
    assert model.config["sliding_window"] < 10
    prompts[1, :shared], site = prompts[0, :shared], "layers.*.attention.weights"
    found = interpret.activation_patching(model, *prompts, ANSWERS[0], site)
    with mock.patch("keras_llm.interpret.task.can_replay", return_value=False):
        whole = interpret.activation_patching(model, *prompts, ANSWERS[0], site)
    np.testing.assert_allclose(found.values, whole.values, atol=1e-3)


@torch_only
def test_attribution_patching_is_the_slope_of_patching():
    theirs = judge(checkpoint("llama"))
    low, high = difference(theirs, CORRUPTED), difference(theirs, CLEAN)
    clean = input_of(theirs, module := theirs.model.layers[0].self_attn.o_proj, CLEAN)
    is_first = torch.arange(clean.shape[-1]) < theirs.config.head_dim
    ends = [
        difference(
            theirs, CORRUPTED, module, lambda x, step=step: x + step * is_first * (clean - x)
        )
        for step in (0.01, -0.01)
    ]
    ours = interpret.attribution_patching(shared_model("llama"), CLEAN, CORRUPTED, ANSWERS)
    assert_close(ours.values[0, 0], (ends[0] - ends[1]) / 0.02 / (high - low), 2e-3)


@torch_only
@pytest.mark.parametrize("replacement", ["mean", "zero"])
def test_head_ablation(replacement):
    theirs = judge(checkpoint("llama"))
    own = input_of(theirs, module := theirs.model.layers[1].self_attn.o_proj, CLEAN)
    new = own.mean((0, 1)) * (replacement == "mean")
    is_kept = torch.arange(own.shape[-1]) >= theirs.config.head_dim
    without = difference(theirs, CLEAN, module, lambda x: x.where(is_kept, new))
    ours = interpret.head_ablation(shared_model("llama"), CLEAN, ANSWERS, replacement)
    assert_close(ours.values[1, 0], without - difference(theirs, CLEAN))


@torch_only
def test_unequal_prompts_and_single_answers_have_their_log_probabilities():
    model, prompts = shared_model("llama"), ["a river", "it"]
    answers = [model.tokenizer.encode(f"a{letter}")[-1] for letter in "xy"]
    rows, scored = [model.tokenizer.encode(prompt) for prompt in prompts], [[a] for a in answers]
    mask = np.array([0, 1, 1, 1][: model.config["num_attention_heads"]], "float32")[:, None]
    with model.hooks({"layers.1.attention.heads": lambda x, _: x * mask}):
        without = np.mean(model.score(rows, scored))
    ours = interpret.head_ablation(model, prompts, answers, "zero")
    assert_close(ours.values[1, 0], without - np.mean(model.score(rows, scored)))


@torch_only
@pytest.mark.parametrize("name", ["gpt2", "qwen3", "gemma2", "granitemoehybrid", "gemma4_unified"])
def test_direct_attributions_and_the_embeddings_add_up_to_the_logit_difference(name):
    """With no biases, which belong to no part. A soft cap is taken off again."""
    model = fresh_model(name)
    for weight in model.weights:
        if weight.name == "bias":
            weight.assign(torch.zeros(weight.shape))
    decoder, trace = model._decoder, model.trace(CLEAN)
    cap, logits = decoder.architecture.logit_soft_cap, trace.last("logits")

    def differences(logits):
        logits = cap * np.arctanh(logits / cap) if cap else logits
        return np.array([own[a] - own[b] for own, (a, b) in zip(logits, ANSWERS, strict=True)])

    # With every branch silenced the embedding is left, but the final norm sees another size.
    final = f"layers.{len(decoder.layers) - 1}.output"
    with model.hooks({"layers.*.*.output": lambda x, _: 0 * x}):
        alone = model.trace(CLEAN, [final, "logits"])
    centred = name == "gpt2"
    sizes = [
        x.last(final) - centred * x.last(final).mean(-1, keepdims=True) for x in (alone, trace)
    ]
    sizes = [np.sqrt((x**2).mean(-1) + decoder.norm.dials.epsilon) for x in sizes]
    of_embedding = differences(alone.last("logits")) * sizes[0] / sizes[1]
    ours = interpret.direct_logit_attribution(model, CLEAN, ANSWERS)
    assert_close(np.nansum(ours.values), (differences(logits) - of_embedding).mean(), 1e-3)


@torch_only
def test_a_heads_direct_attribution_is_its_output_along_the_answers():
    theirs = judge(checkpoint("llama")).requires_grad_(False)
    heads = input_of(theirs, project := theirs.model.layers[0].self_attn.o_proj, CLEAN)[:, -1]
    final, size = input_of(theirs, theirs.model.norm, CLEAN)[:, -1], theirs.config.head_dim
    written = heads[:, size : 2 * size] @ project.weight[:, size : 2 * size].T
    normed = written * theirs.model.norm.weight / final.square().mean(-1, keepdim=True).sqrt()
    right, wrong = theirs.lm_head.weight[torch.tensor(ANSWERS)].unbind(1)
    ours = interpret.direct_logit_attribution(shared_model("llama"), CLEAN, ANSWERS)
    assert_close(ours.top(99)[0, 1], (normed * (right - wrong)).sum(-1).mean())


@torch_only
def test_the_logit_lens_and_attention_maps(tmp_path):
    theirs, model = judge(checkpoint("llama")), shared_model("llama")
    with torch.no_grad():
        out = theirs(
            torch.tensor(CLEAN[:1]).long(), output_hidden_states=True, output_attentions=True
        )
        first = theirs.lm_head(theirs.model.norm(out.hidden_states[1]))
    best = torch.cat([first, out.logits]).softmax(-1).max(-1)
    lens, maps = interpret.logit_lens(model, CLEAN[0]), interpret.attention_maps(model, CLEAN[0], 1)
    assert_close(lens.values, best.values)
    assert lens.texts == [
        [model.tokenizer.decode([t]) for t in row] for row in best.indices.tolist()
    ]
    assert_close(maps.values, out.attentions[1][0])
    for heatmap in (lens, maps):
        heatmap.plot(tmp_path / "그림.png")
        assert (tmp_path / "그림.png").read_bytes()[1:4] == heatmap._repr_png_()[1:4] == b"PNG"


@pytest.mark.once
def test_a_heatmap_ranks_by_its_labels_and_draws_any_text():
    axes = {"layer": [3, 5], "token": [r"$\oops$", "\n"]}
    heatmap = interpret.Heatmap("x", np.array([[1, np.nan], [-2, 4]]), axes, [axes["token"]] * 2)
    assert heatmap.top(9) == {(5, "\n"): 4, (3, r"$\oops$"): 1, (5, r"$\oops$"): -2}
    assert [*heatmap.top(1, lowest=True).values()] == [-2] and heatmap._repr_png_()


@torch_only
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"corrupted": CORRUPTED[:, 1:]}, "equal lengths"),
        ({"corrupted": CLEAN}, "give the same logit difference"),
        ({"answers": [7, 8, 9]}, "for each of the 2 prompts"),
        ({"answers": "a river"}, "'a river' has 8 tokens"),
        ({"sites": "layers.*.input"}, "has no heads"),
        ({"sites": "layers.*.attention.*"}, "at most one site in each layer"),
        ({"by": "token"}, "by is"),
    ],
)
def test_an_experiment_that_makes_no_sense_is_refused(changes, message):
    given = {"clean": CLEAN, "corrupted": CORRUPTED, "answers": ANSWERS} | changes
    with pytest.raises(ValueError, match=message):
        interpret.activation_patching(shared_model("llama"), **given)


@pytest.mark.once
def test_a_heatmap_prints_as_a_table():
    values, axes = np.array([[0.5, 2], [1, 0]]), {"layer": [0, 1], "token": ["a", "\n"]}
    assert str(interpret.Heatmap("Title", values, axes)).splitlines() == [
        "Title",
        "layer     a    \\n",
        "    0   0.5     2",
        "    1     1     0",
    ]
    texts = [["<a_very_long_token>", " "], ["b", "c"]]
    assert "<a_very_lo..            ·" in str(interpret.Heatmap("Title", values, axes, texts))
