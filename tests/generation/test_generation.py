import re
from dataclasses import replace

import keras
import numpy as np
import pytest

import keras_llm
from helpers import (
    HELLO,
    assert_greedy,
    copy_of,
    edit_json,
    fresh_model,
    on_torch,
    random_ids,
    scheduler_of,
    shared_model,
    steps_taken,
)
from keras_llm.families.tiny import CONFIGS
from keras_llm.generation.blockwise import blueprint
from keras_llm.generation.sampling import distribution

PROMPTS = [[7], [9, 8, 7, 6, 5, 4, 3]]
ENDLESS = {"max_new_tokens": 12, "stop_token_ids": []}


@pytest.fixture
def model():
    return shared_model("llama")


@pytest.mark.parametrize("options", [{}, {"temperature": 1.3, "seed": 5}])
def test_a_batch_row_equals_its_solo_run(model, options):
    solo = [model.generate_ids([prompt], **ENDLESS, **options)[0] for prompt in PROMPTS]
    assert model.generate_ids(PROMPTS, **ENDLESS, **options) == solo


@pytest.mark.filterwarnings("ignore:On a CPU")
@pytest.mark.parametrize("dtype", ["bfloat16", on_torch("float16"), on_torch("mixed_bfloat16")])
@pytest.mark.parametrize("name", [on_torch("mistral"), "qwen3_5_moe"])
@pytest.mark.further("jax")
def test_unequal_rows_in_16_bits(name, dtype):
    policy = keras.config.dtype_policy().name
    model = fresh_model(name, dtype=dtype)
    options = {"max_new_tokens": 4, "stop_token_ids": []}
    assert (
        model.generate_ids(PROMPTS, **options)[0]
        == model.generate_ids(PROMPTS[:1] * 2, **options)[0]
    )
    assert keras.config.dtype_policy().name == policy


def test_seeds(model):
    def sample(seed):
        return model.generate_ids([[7], [7]], temperature=1.0, seed=seed, **ENDLESS)

    assert sample(1) == sample(1) != sample(2)
    assert sample(1)[0] != sample(1)[1]
    assert sample(None) != sample(None)


@pytest.mark.parametrize(
    "narrow", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1.0}, {"temperature": 1e-9}]
)
def test_the_narrowest_sampling_is_greedy(model, narrow):
    assert_greedy(model, PROMPTS, model.generate_ids(PROMPTS, **ENDLESS, **narrow))


@pytest.mark.parametrize(
    "place", ["config", *map(on_torch, ["generation_config", "tokenizer", "argument"])]
)
def test_each_end_id_stops_its_own_row_only(model, place, tmp_path):
    first, second = model.generate_ids(PROMPTS, **ENDLESS)
    end = next(token for token in first[1:] if token not in second)
    assert 2 not in first + second
    copy_of("llama", tmp_path)
    model.tokenizer.save(tmp_path)
    if place == "tokenizer":
        piece = model.tokenizer._codec.pipeline.id_to_token(end)
        edit_json(tmp_path / "tokenizer_config.json", eos_token=piece)
    elif place != "argument":
        edit_json(tmp_path / f"{place}.json", eos_token_id=[2, end])
    options = {"stop_token_ids": [end]} if place == "argument" else {}
    rows = keras_llm.from_pretrained(tmp_path).generate_ids(PROMPTS, max_new_tokens=12, **options)
    assert rows == [first[: first.index(end) + 1], second]


def test_defaults_come_from_generation_config(model, monkeypatch):
    explicit = {"temperature": 0.7, "top_k": 5, "repetition_penalty": 1.2, "max_new_tokens": 9}
    sampled = model.generate_ids(PROMPTS, seed=1, **explicit)
    monkeypatch.setattr(model, "generation_config", explicit | {"do_sample": True})
    assert model.generate_ids(PROMPTS, seed=1) == sampled
    monkeypatch.setattr(model, "generation_config", {"temperature": 5.0, "max_length": 10})
    rows = model.generate_ids(PROMPTS, stop_token_ids=[])
    assert [len(row) for row in rows] == [9, 3]
    assert_greedy(model, PROMPTS, rows)
    monkeypatch.setattr(model, "generation_config", {"num_beams": 4})
    with pytest.warns(UserWarning, match="num_beams"):
        model.generate_ids(PROMPTS, max_new_tokens=1)


def test_text_is_the_continuation_of_the_prompt(model):
    ids = model.tokenizer.encode("ab c")
    (new,) = model.generate_ids([ids], **ENDLESS)
    text = model.generate("ab c", **ENDLESS)
    assert "ab c" + text == model.tokenizer.decode(ids + new, skip_special_tokens=True)
    assert "".join(model.stream("ab c", **ENDLESS)) == text
    assert model.generate(["ab c", "x"], **ENDLESS)[0] == text
    stop = text[4:7]
    assert model.generate("ab c", stop=stop, **ENDLESS) == text[: text.index(stop)]


def test_chat_uses_the_template_with_one_bos(model):
    for variables, ending in (({}, ""), ({"enable_thinking": False}, " no")):
        ids = model.tokenizer.encode(f"user: hi there</s>assistant:{ending}")
        ids.remove(3)  # after <s>, the text has no leading word mark
        (new,) = model.generate_ids([ids], **ENDLESS)
        expected = model.tokenizer.decode(new, skip_special_tokens=True)
        assert model.chat(HELLO, **ENDLESS, **variables) == expected
        assert "".join(model.stream(HELLO, **ENDLESS, **variables)) == expected
        assert model.chat([HELLO, HELLO], **ENDLESS, **variables) == [expected] * 2


def test_nothing_in_gives_nothing_out(model):
    assert model.generate([]) == model.generate_ids([]) == model.chat([]) == []
    assert model.generate_ids(PROMPTS, max_new_tokens=0) == [[], []]


@pytest.mark.once
def test_an_end_id_that_is_no_number_is_refused():
    model = fresh_model("llama")
    model.generation_config = {"eos_token_id": [7.0, 9]}
    assert model._decoder.end_ids() == [2, 7, 9]
    model.generation_config = {"eos_token_id": "7"}
    with pytest.raises(ValueError, match='eos_token_id is "7", but must be a token id'):
        model.generate("a")


def test_generation_ends_where_the_context_does(tmp_path):
    model = keras_llm.from_pretrained(copy_of("llama", tmp_path, max_position_embeddings=20))
    with pytest.warns(UserWarning, match="context of 20 tokens is full"):
        rows = model.generate_ids(PROMPTS, max_new_tokens=10**12, stop_token_ids=[])
    assert [len(row) for row in rows] == [19, 13]
    with pytest.raises(ValueError, match=r"25 tokens.* 20"):
        model.generate_ids([[5] * 25])


@pytest.mark.once
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.generate_ids([[1, 96]]), "id 96, outside the vocabulary of 96"),
        (lambda m: m.generate_ids([[-1]]), "id -1"),
        (lambda m: m.generate_ids([[1.5]]), "whole numbers"),
        (lambda m: m.generate_ids([1, 2]), "list of token ids"),
        (lambda m: m.generate_ids([[]]), "empty"),
        (lambda m: m.generate_ids([[1]], stop="a"), "stop_token_ids"),
        (lambda m: m(np.array([[1, 500]])), "id 500"),
        (lambda m: m.predict([[1, -3]]), "id -3"),
        (lambda m: m.generate(HELLO), "Use chat"),
        (lambda m: m.generate("a", temprature=1), "'temprature' is not an option"),
        (lambda m: m.chat(HELLO, temprature=1), "'temprature' is neither"),
        (lambda m: m.chat("hi"), "list of one or more messages"),
        (lambda m: m.chat([{"content": "hi"}]), "Message 0 needs a role"),
        (lambda m: m.stream("a", temperature=-1), "temperature is -1"),
        (lambda m: m.stream("a", temperature=float("nan")), "temperature is NaN"),
        (lambda m: m.stream("a", top_p=1.5), "top_p is 1.5"),
        (lambda m: m.stream("a", top_k=-1), "top_k is -1"),
        (lambda m: m.stream("a", min_p=2), "min_p is 2"),
        (lambda m: m.stream("a", repetition_penalty=0), "repetition_penalty is 0"),
        (lambda m: m.stream("a", max_new_tokens=-1), "max_new_tokens is -1"),
        (lambda m: m.stream("a", seed="x"), "seed is"),
        (lambda m: m.stream("a", stop=[""]), "stop is"),
        (lambda m: m.stream("a", stop_token_ids=[96]), "stop_token_ids holds"),
    ],
)
def test_bad_input(model, call, message):
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        call(model)


@pytest.mark.once
def test_text_needs_a_tokenizer_and_chat_a_template():
    model = fresh_model("llama")
    model.tokenizer.chat_template = None
    with pytest.raises(ValueError, match="no chat template"):
        model.chat(HELLO)
    model.tokenizer = None
    with pytest.raises(ValueError, match="no tokenizer"):
        model.generate("a")


def test_nan_logits_raise():
    model = fresh_model("llama")
    model.get_layer("norm").weight.assign(np.full(16, np.nan))
    with pytest.raises(FloatingPointError, match="NaN"):
        model.generate("a")


def test_lengths_in_a_bucket_seeds_and_temperatures_do_not_recompile(monkeypatch):

    model, traces = fresh_model("llama"), []
    for owner, name in ((model._decoder, "logits"), (distribution, "draw")):
        traced = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, f=traced: traces.append(f) or f(*a))
    for _ in range(2):
        model.generate_ids([[5, 6]], **ENDLESS)
    assert traces
    traces.clear()
    for length in (1, 7, 32):
        options = {"temperature": length / 10, "seed": length, "top_k": length, "top_p": 0.9}
        model.generate_ids([[5] * length], repetition_penalty=1.1, **options, **ENDLESS)
    assert not traces


def test_the_cache_follows_the_tokens_that_exist():
    next(stream := (model := fresh_model("llama")).stream("a", max_new_tokens=10**9))
    assert [len(pool.used) for pool in scheduler_of(model).manager.pools()] == [1]
    stream.close()


@pytest.mark.parametrize("name", [on_torch("llama"), on_torch("gemma4"), "qwen3_5"])
@pytest.mark.further("jax")
def test_a_chat_turn_reads_only_what_is_new(name):
    model, other, messages = fresh_model(name), shared_model(name), []
    for turn in range(7):
        messages.append({"role": "user", "content": f"say {turn}"})
        with steps_taken() as steps:
            reply = model.chat(messages, max_new_tokens=6)
        assert turn == 0 or sum(map(sum, steps)) < 86
        prompt = model.tokenizer.encode(model.tokenizer.apply_chat_template(messages))
        (new,) = other.generate_ids([prompt], max_new_tokens=6)
        assert reply == model.tokenizer.decode(new, skip_special_tokens=True)
        messages.append({"role": "assistant", "content": reply if turn % 2 else "rewritten"})
    assert len(prompt) > 200


@pytest.mark.further("jax")
def test_no_stale_weights_after_fit_load_weights_or_lora(tmp_path):
    model = fresh_model("llama")
    prompt = model.tokenizer.encode(model.tokenizer.apply_chat_template(HELLO))

    def checked_reply():
        rows = model.generate_ids([prompt], **ENDLESS)
        assert_greedy(model, [prompt], rows)
        reply = model.chat(HELLO, **ENDLESS)
        assert reply == model.tokenizer.decode(rows[0], skip_special_tokens=True)
        return reply

    original = checked_reply()
    model.save_weights(tmp_path / "m.weights.h5")
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(0.1), loss)
    model.fit(random_ids(4, 8), random_ids(4, 8, seed=1), epochs=2, verbose=0)
    assert checked_reply() != original
    model.load_weights(tmp_path / "m.weights.h5")
    assert checked_reply() == original

    projection = model.get_layer("block_0").self_attn.qkv_proj
    projection.enable_lora(2)
    projection.lora_kernel_b.assign(np.random.default_rng(0).normal(size=(2, 64)))
    model.predict_function = None
    adapted = checked_reply()
    assert adapted != original
    model.save_pretrained(tmp_path / "merged")
    assert keras_llm.from_pretrained(tmp_path / "merged").chat(HELLO, **ENDLESS) == adapted


@pytest.mark.once
@pytest.mark.parametrize("name", CONFIGS)
def test_blocks_share_a_program_if_and_only_if_their_dials_agree(name):
    decoder = shared_model(name)._decoder
    kinds = [blueprint(layer) for layer in decoder.layers]
    dials = [replace(block, borrows_from=None) for block in decoder.architecture.blocks]
    assert len(set(kinds)) == len(set(dials))
    assert [kinds.index(kind) for kind in kinds] == [dials.index(each) for each in dials]


@pytest.mark.further
def test_a_block_that_was_changed_by_hand_runs_as_changed():
    model = fresh_model("llama")
    mlp = model.get_layer("block_1").mlp
    mlp.call = lambda x, call=mlp.call: -30 * call(x)
    rows = model.generate_ids(PROMPTS, **ENDLESS)
    assert rows != shared_model("llama").generate_ids(PROMPTS, **ENDLESS)
    assert_greedy(model, PROMPTS, rows)


def test_interleaved_streams_do_not_disturb_each_other(model):
    other = [{"role": "user", "content": "something else"}]
    first = model.stream(HELLO, **ENDLESS)
    opening = next(first)
    abandoned = model.stream(other, **ENDLESS)
    next(abandoned)
    abandoned.close()
    assert model.chat(other, **ENDLESS) == model.chat([other, other], **ENDLESS)[0]
    assert opening + "".join(first) == model.chat([HELLO, HELLO], **ENDLESS)[0]


@pytest.mark.only_on("torch")
def test_a_stored_option_is_honoured_or_named():
    model = fresh_model("llama")
    model.generation_config = {"max_length": 5, "temperature": -1.0}  # greedy, so it is not read
    assert len(model.generate_ids([[7, 8, 9]], stop_token_ids=[])[0]) == 2
    with pytest.raises(ValueError, match="max_length of 5"):
        model.generate_ids([[7] * 5])


@pytest.mark.only_on("torch")
def test_an_older_config_holds_the_max_length(tmp_path):
    (copy_of("llama", tmp_path, max_length=5) / "generation_config.json").unlink()
    assert len(keras_llm.from_pretrained(tmp_path).generate_ids([[7]], stop_token_ids=[])[0]) == 4


@pytest.mark.only_on("torch")
def test_chat_continues_a_final_message(model):
    messages = [*HELLO, {"role": "assistant", "content": "so"}]
    expected = model.generate("<s>user: hi there</s>assistant: so", **ENDLESS)
    assert model.chat(messages, continue_final_message=True, **ENDLESS) == expected


def test_a_chat_does_not_go_on_from_the_cache_of_reordered_weights():
    model, other = fresh_model("llama"), fresh_model("llama")
    model.set_weights([np.round(w * 8) / 8 for w in model.get_weights()])  # sums are then exact
    model.chat(HELLO, max_new_tokens=1)
    model.set_weights([w[::-1].copy() for w in model.get_weights()])
    other.set_weights(model.get_weights())
    assert model.chat(HELLO, **ENDLESS) == other.chat(HELLO, **ENDLESS)
