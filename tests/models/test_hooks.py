"""A hook changes what it names, however the model is run."""

import dataclasses
import enum
import functools
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import keras
import numpy as np
import pytest
import torch
from keras import ops

import keras_llm
from helpers import (
    HELLO,
    PROSE,
    assert_close,
    checkpoint,
    every_kind,
    families,
    fresh_model,
    kernels_called,
    log_softmax,
    logits_of,
    on_torch,
    random_ids,
    scheduled,
    shared_model,
    steps_taken,
)
from keras_llm.backends import backend
from keras_llm.generation.eager import EagerScheduler
from keras_llm.models.generation.methods import caller_of
from llama_cpp import drawn
from tiny import judge

torch_only = pytest.mark.only_on("torch")
IDS, ENDLESS = random_ids(2, 9), {"max_new_tokens": 6, "stop_token_ids": []}
VECTOR = np.random.default_rng(0).normal(0, 2, 16).astype("float32")


def called(model, ids):
    return backend.to_numpy(model(np.array(ids, "int32")))


def uncached(model, prompt, count=6):
    row = list(prompt)
    for _ in range(count):
        row.append(int(called(model, [row])[0, -1].argmax()))
    return row[len(prompt) :]


def is_compiled(model):
    return not isinstance(caller_of(model).generator().scheduler, EagerScheduler)


def steering(vector=VECTOR):
    return {"layers.0.output": lambda x, context: x + ops.convert_to_tensor(vector)}


def steered_logits(ids, vector=VECTOR):
    theirs = judge(checkpoint("llama"))
    theirs.model.layers[0].register_forward_hook(lambda _, given, y: y + torch.tensor(vector))
    with torch.no_grad():
        return theirs(torch.tensor(np.array(ids)).long()).logits.numpy()


def by_position(x, context):
    """Something else at each site, token and key."""
    if context.name.endswith("experts"):
        return ops.where(context.at(2), 1, x)  # which is then chosen several times
    if context.key_positions is not None:
        return x + 0.1 * ops.cast(context.key_positions % 3, x.dtype)[:, None, None]
    return ops.where(context.at(2) | context.at(11), 0.5 * x, x) + 0.01


@families("qwen3_moe")
def test_cached_steps_with_every_site_hooked_give_the_plain_calls_numbers(name):
    model, prompts = shared_model(name), [IDS[0].tolist(), [7, 8]]
    with model.hooks({"**": by_position}):
        found = scheduled(model, prompts, **ENDLESS)
        assert is_compiled(model)
        rows = [prompt + new for prompt, (new, _) in zip(prompts, found, strict=True)]
        (logits,) = model.trace(rows, "logits").values()
    for prompt, own, (_, logprobs) in zip(prompts, logits, found, strict=True):
        assert_close(logprobs, log_softmax(own[len(prompt) - 1 :][:6]), 2e-4)


@torch_only
@every_kind()
def test_each_site_reaches_the_later_logits_and_no_earlier_one(name):
    model = shared_model(name)
    plain = called(model, IDS[:1, :5])

    def shuffle(x, context):
        return ops.where(context.at(3), ops.roll(x, 1, -1) + 1, x)

    for site in {site.split(".", 2)[-1]: site for site in model.sites()}.values():
        with model.hooks({site: shuffle}):
            change = np.abs(called(model, IDS[:1, :5]) - plain)[0].max(-1)
        assert change[:3].max() < 1e-4 < change[3], site


def test_calls_predict_score_and_evaluate_obey_within_the_block_alone():
    model = fresh_model("llama")
    model.compile()

    def all_ways():
        masked = {
            "token_ids": np.pad(IDS, [(0, 0), (2, 0)]),
            "padding_mask": [[0, 0] + [1] * 9] * 2,
        }
        logprobs = log_softmax(logits_of(model, IDS))
        assert_close(log_softmax(logits_of_dict(masked)[:, 2:]), logprobs)
        return logprobs, model.evaluate(IDS[:, :-1], IDS[:, 1:], verbose=0)

    def logits_of_dict(inputs):
        return backend.to_numpy(model(inputs))

    before = all_ways()
    with model.hooks(steering() | {"logits": lambda x, c: ops.where(c.at(1), 0.0, x)}):
        (logprobs, loss), scores = all_ways(), model.score(IDS[:, :1], IDS[:, 1:])
    expected = log_softmax(steered_logits(IDS) * (np.arange(9) != 1)[:, None])
    of_targets = np.take_along_axis(expected[:, :-1], IDS[:, 1:, None], -1)[..., 0]
    assert_close(logprobs, expected)
    assert_close([loss, *scores], [-of_targets.mean(), *of_targets.sum(1)])
    np.testing.assert_equal(all_ways(), before)


def test_fit_obeys_a_hook_and_the_latest_compile():
    model = fresh_model("llama")
    model.compile(keras.optimizers.SGD(0.0))
    fit = functools.partial(model.fit, IDS[:, :-1], IDS[:, 1:], verbose=0)
    (plain,), weights = fit().history["loss"], model.get_weights()
    with model.hooks(steering()):
        (steered,) = fit().history["loss"]
    expected = np.take_along_axis(log_softmax(steered_logits(IDS[:, :-1])), IDS[:, 1:, None], -1)
    assert_close([steered, fit().history["loss"][0]], [-expected.mean(), plain])
    with model.hooks(steering()):
        model.compile(keras.optimizers.SGD(0.1))
    fit()
    assert not np.array_equal(model.get_weights()[0], weights[0])


@pytest.mark.further("jax")
@pytest.mark.parametrize("site", ["layers.1.mlp.hidden", on_torch("logits")])
def test_finetune_and_evaluate_obey(site):
    """A hook that zeroes a value is the same as zeros in the matrix around it."""
    hooked, changed = fresh_model("llama"), fresh_model("llama")
    path = "lm_head.project" if site == "logits" else "layers.1.mlp.down_proj"
    (kernel := changed._decoder.layer(path).kernel).assign(np.zeros(kernel.shape))
    options = {"steps": 1, "context": 16, "remat": True, "validation": [PROSE], "verbose": False}

    def losses(model):
        perplexity = keras_llm.evaluate(model, [PROSE], context=32, verbose=False).perplexity
        keras_llm.finetune(model, [PROSE], callbacks=[log := keras.callbacks.History()], **options)
        return np.log(perplexity), log.history["loss"][0]

    with hooked.hooks({site: lambda x, context: 0 * x}):
        assert_close(losses(hooked), losses(changed))


@torch_only
@pytest.mark.parametrize("name", ["llama", "qwen3_5"])
def test_no_cache_serves_under_other_hooks_and_drafts_change_nothing(name):
    model, chat = shared_model(name), [{"role": "user", "content": "a river " * 9}]
    prompt = model.tokenizer.apply_chat_template(chat, tokenize=True)
    vector, width = ops.convert_to_tensor(VECTOR), len(VECTOR)
    plain, scale = model.complete(chat, **ENDLESS)[0].token_ids, [1.0]

    def early(x, context):
        return ops.where(context.positions[..., None] < 40, x + scale[0] * vector[:width], x)

    seen = {tuple(plain)}
    with model.hooks({"layers.0.input": early}):
        for scale[0] in (1.0, -1.0):
            seen.add(tuple(expected := uncached(model, prompt)))
            for draft in (None, "ngram", shared_model("qwen3")):
                with steps_taken(model) as steps:
                    assert model.complete(chat, draft=draft, **ENDLESS)[0].token_ids == expected
                assert (sum(map(sum, steps)) < len(prompt)) == bool(draft)  # its own cache serves
    assert model.complete(chat, **ENDLESS)[0].token_ids == plain and len(seen) == 3


class Steerer:
    def __init__(self, scale):
        self.scale, self.lock = scale, threading.Lock()

    def __call__(self, x, context):
        return self.moved(x, context)

    def moved(self, x, context):
        return x + self.scale * ops.convert_to_tensor(VECTOR)


def with_a_branch(scale):
    return lambda x, context: x + ops.convert_to_tensor(VECTOR * scale) if scale > 0 else x


def with_a_mask(x, context, channel=3):
    mask = np.ones(16, "float32")
    mask[channel] = -9
    return x * ops.convert_to_tensor(mask)


def counting():
    calls = 0

    def hook(x, context):
        nonlocal calls
        calls += 1
        return x * 3

    return hook


def by_index(x, context):
    return ops.concatenate([x[:, :10], -x[:, 10:]], axis=1)


class Sign(enum.Enum):
    UP, DOWN = 1, -1


@dataclasses.dataclass
class Settings:
    model: object = None
    scale: float = 3.0
    sign: Sign = Sign.DOWN

    @property
    def random_direction(self):
        return VECTOR * (1 if self.sign is Sign.UP else -1)


def moved(x, settings):
    return getattr(settings, "scale", 0) * settings.random_direction + x


def with_channels(x, context, channels=[1, 2]):  # noqa: B006
    mask = np.ones((16, 16), "float32")
    mask[channels] = -9
    return x * mask[:, 0]


KEPT, SETTINGS = [], Settings(threading.Lock())
WAYS = {
    "an object": (Steerer(2.0), True),
    "a method": (Steerer(2.0).moved, True),
    "a branch": (with_a_branch(2), True),
    "a partial": (functools.partial(with_a_mask, channel=5), True),
    "an array": (lambda x, c: VECTOR * x + VECTOR.astype("float64"), True),
    "settings": (functools.partial(lambda x, c, own: moved(x, own), own=SETTINGS), True),
    "a list as an index": (with_channels, True),
    "the prompt": (lambda x, c: -x if x.shape[1] > 1 else x, False),
    "a table": (lambda x, c: x - 3 * x * ops.take(VECTOR, c.positions)[..., None], False),
    "an index": (by_index, False),
    "the last token": (lambda x, c: ops.concatenate([x[:, :-1], -x[:, -1:]], 1), False),
    "a mean": (lambda x, c: x - 3 * ops.mean(x, axis=1, keepdims=True), False),
    "a counter": (counting(), False),
    "a list": (lambda x, c: KEPT.append(x.shape[1]) or 3 * x, False),
    "NumPy": (lambda x, c: backend.to_numpy(x)[..., ::-1].copy(), False),
}
EVERYWHERE = "a branch", "an array", "a table", "NumPy"


@pytest.mark.parametrize("way", [w if w in EVERYWHERE else on_torch(w) for w in WAYS])
def test_any_hook_gives_the_uncached_loops_tokens(way):
    model, (hook, compiles), prompt = shared_model("llama"), WAYS[way], IDS[0].tolist()
    options = ENDLESS | {"max_new_tokens": 3}
    with model.hooks({"layers.0.output": hook}):
        KEPT.clear()
        (new,) = model.generate_ids([prompt], **options)
        assert KEPT in ([], [9, 10, 11])  # no trial's values
        assert (new, is_compiled(model)) == (uncached(model, prompt, 3), compiles)
    assert [new] != model.generate_ids([prompt], **options)


@torch_only
@pytest.mark.parametrize("late", [300, 5000, 100_000])
def test_a_hook_that_mixes_tokens_only_far_into_a_text_is_not_compiled(late):
    def by_slice(x, context):
        return ops.concatenate([x[:, :late], -x[:, late:]], axis=1)

    def by_mean(x, context):
        return ops.where(context.at(late), ops.mean(x, axis=1, keepdims=True), x)

    def alone(x, context):
        return ops.where(context.at(late), -x, x)

    for hook in (by_slice, by_mean, alone):
        with (model := shared_model("llama")).hooks({"layers.0.output": hook}):
            assert is_compiled(model) == (hook is alone)


@torch_only
def test_hooks_may_work_in_place_on_torch():
    model, total = shared_model("llama"), torch.zeros(())

    def count(x, context):
        total.add_(x.shape[1])

    with model.hooks({"embed": count}):
        model.generate_ids(IDS[:1], **ENDLESS | {"max_new_tokens": 2})
    assert total == 9 + 10
    with model.hooks({"layers.0.attention.scores": lambda x, context: x.zero_()}):
        (weights,) = model.trace(IDS, "layers.0.attention.weights").values()
        assert model.generate_ids(IDS[:1], **ENDLESS) == [uncached(model, IDS[0])]
    assert_close(weights[0, 0], np.tri(9) / np.arange(1, 10)[:, None])


def test_a_sweep_compiles_once():
    model, found = shared_model("llama"), []

    def score(position, scale):
        vector = VECTOR * scale

        def hook(x, context):
            return ops.where(context.at(position), x + ops.convert_to_tensor(vector), x)

        with model.hooks({"layers.1.mlp.output": hook}):
            found.append(model.score([IDS[0, :8]], [IDS[0, 8:]])[0])
            return log_softmax(called(model, IDS[:1]))[0, 7, IDS[0, 8]]

    expected = [score(7, 1.0)]
    with mock.patch.object(backend, "compile", side_effect=AssertionError):
        expected += [score(7, -2.0), score(6, 1.0)]
    assert_close(found, expected)
    assert len({round(each, 3) for each in found}) == 3


def test_threads_have_their_own_hooks():
    model, together, sequential_stages = (
        shared_model("llama"),
        threading.Barrier(3),
        threading.Lock(),
    )

    def work(scale):
        with model.hooks(steering(scale * VECTOR) if scale else {}):
            together.wait()
            new = [model.generate_ids(IDS[:1], **ENDLESS)[0] for _ in range(2)]
            together.wait()
            with sequential_stages:  # on JAX, Keras takes a model's weights away while it predicts
                return new, logits_of(model, IDS)

    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(work, (0, 1, -1)))
    for scale, ((new, again), logits) in zip((0, 1, -1), results, strict=True):
        best = steered_logits([[*IDS[0], *new]], scale * VECTOR)[0, 8:-1].argmax(-1)
        assert new == again == best.tolist()
        assert_close(logits, steered_logits(IDS, scale * VECTOR))


@torch_only
def test_a_stream_keeps_the_hooks_that_it_began_with():
    model = shared_model("llama")
    for hooks in (steering(), {"layers.0.output": counting()}):
        with model.hooks(hooks):
            expected, pieces = model.chat(HELLO, **ENDLESS), model.stream(HELLO, **ENDLESS)
        assert "".join(pieces) == expected != model.chat(HELLO, **ENDLESS)


@pytest.mark.further("jax")
def test_a_quantized_model_keeps_the_kernels_that_hide_nothing(tmp_path):
    model = drawn("llama", tmp_path, quantize="q8")

    def kernels(site):
        with model.hooks({site: by_position}), kernels_called() as names:
            ((new, logprobs),) = scheduled(model, IDS[:1], **ENDLESS)
            logits = called(model, [[*IDS[0], *new]])[0, 8:-1]
        assert_close(logprobs, log_softmax(logits), 0.1)  # the kernels round their inputs
        return {name.partition(".")[0] for name in names}

    one, all_ = kernels("layers.0.attention.weights"), kernels("layers.*.attention.weights")
    assert "products" in all_ and one - all_ and one - all_ <= {"flash", "segments", "attention"}


@keras.saving.register_keras_serializable("tests")
class WithASite(keras_llm.layers.GatedMLP):
    def call(self, x, context):
        return super().call(context.site("mlp.input", x), context)


@pytest.mark.further
def test_a_layer_of_ones_own_declares_a_site_in_one_line():
    model = fresh_model("llama")
    assert "layers.1.mlp.input" not in model.sites()
    model.replace_layer("layers.1.mlp", WithASite(model.config["intermediate_size"], bias=True))
    assert model.sites()["layers.1.mlp.input"] == (None, None, 16)
    with model.hooks({"layers.1.mlp.input": lambda x, context: -3 * x}):
        assert model.generate_ids(IDS[:1], **ENDLESS) == [uncached(model, IDS[0])]
        assert is_compiled(model)
    assert "layers.0.mlp.input" not in model.sites()


@torch_only
def test_blocks_nest_and_a_wrong_result_names_its_site():
    model, site = shared_model("llama"), "layers.1.attention.heads"
    (plain,) = model.trace(IDS, site).values()
    add, double = model.hooks({site: lambda x, _: x + 1}), model.hooks({site: lambda x, _: 2 * x})
    with add, double, add:
        assert_close(model.trace(IDS, site)[site], 2 * (plain + 1) + 1)
    with pytest.raises(ValueError, match="none is -1"), model.hooks({site: lambda x, c: c.at(-1)}):
        model.generate_ids(IDS)
    for call in (model, model.generate_ids, model.predict_on_batch):
        refused = pytest.raises(ValueError, match=f"hook at {site} returned the shape")
        with refused, model.hooks({site: lambda x, _: x[..., 1:]}):
            call(IDS)
    with pytest.raises(TypeError, match=f"{site} returned 0"), model.hooks({site: lambda *_: 0}):
        model(IDS)
    assert_close(model.trace(IDS, site)[site], plain, 0)
