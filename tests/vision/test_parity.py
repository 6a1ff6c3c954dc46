"""Each family's pixels, ids and logits, against what transformers recorded."""

from unittest import mock

import numpy as np
import pytest
from PIL import Image

import keras_llm
from helpers import (
    assert_close,
    log_softmax,
    logits_of,
    on_torch,
    shared_vision,
    steps_taken,
    thorough,
)
from keras_llm.backends import backend
from keras_llm.checkpoints.source import Source
from tiny_vision import (
    CASES,
    CHUNK,
    FOLDER,
    NEED_TORCHVISION,
    NEW_TOKENS,
    PICTURES,
    asking,
    expected,
    image_processor,
    picture,
)

pytest.importorskip("PIL", "13", reason="the recordings round as Pillow does from 13 on")
# Between them: two-way spans, windows, M-RoPE, deepstack, clipping and a class token.
COMPILED = ("gemma3", "qwen3_vl")
every_tower = pytest.mark.parametrize("name", [n if n in COMPILED else on_torch(n) for n in CASES])
GREEDY = {"max_new_tokens": NEW_TOKENS, "stop_token_ids": [], "temperature": 0}


def vision_of(name):
    source = Source(FOLDER / name)
    return source.vision(source.config())


def our_tiles(processor, images):
    tiles = (tile for image in images for tile in processor.prepare(image).tiles())
    return [processor.levels[tile, [0, 1, 2]] for tile in tiles]


def their_tiles(inputs):
    """[H, W, 3] each, from whichever form the family's processor gives."""
    pixels = np.asarray(inputs["pixel_values"], "float32")
    if "image_grid_thw" in inputs:
        grids = np.asarray(inputs["image_grid_thw"])
        each = zip(np.split(pixels, grids.prod(1).cumsum()[:-1]), grids, strict=True)
        cut = [(x.reshape(h // 2, w // 2, 2, 2, 3, 2, 4, 4), h) for x, (_, h, w) in each]
        return [
            x[..., 0, :, :].transpose(0, 2, 5, 1, 3, 6, 4).reshape(4 * h, -1, 3) for x, h in cut
        ]
    if "image_position_ids" in inputs:
        size, tiles = int((pixels.shape[-1] // 3) ** 0.5), []
        for patches, places in zip(pixels, np.asarray(inputs["image_position_ids"]), strict=True):
            columns, rows = places.max(axis=0) + 1
            patches = patches[: rows * columns].reshape(rows, columns, size, size, 3)
            tiles.append(patches.swapaxes(1, 2).reshape(rows * size, -1, 3))
        return tiles
    tiles = np.moveaxis(pixels.reshape(-1, *pixels.shape[-3:]), 1, -1)
    sizes = inputs.get("image_sizes", [tiles.shape[1:3]] * len(tiles))
    return [tile[:height, :width] for tile, (height, width) in zip(tiles, sizes, strict=True)]


def assert_same_tiles(ours, theirs):
    assert [tile.shape for tile in ours] == [tile.shape for tile in theirs]
    for one, other in zip(ours, theirs, strict=True):
        assert_close(one, other, 1e-6)


@pytest.mark.once
@pytest.mark.parametrize("name", CASES)
def test_pixels(name):
    ours = our_tiles(vision_of(name).processor, PICTURES)
    assert_same_tiles(ours, their_tiles(expected(name)["inputs"]))


@pytest.mark.once
@pytest.mark.parametrize(
    "name", ["idefics3", "smolvlm", "gemma3", "gemma4", "mistral3", "qwen3_vl", *NEED_TORCHVISION]
)
def test_pixels_at_any_size(name):
    if name in NEED_TORCHVISION:
        pytest.importorskip("torchvision")
    ours, theirs = vision_of(name).processor, image_processor(name)
    options = {"patch_size": 8} if name == "mistral3" else {}  # as its processor passes it
    sizes = np.exp(np.random.default_rng(0).uniform(1.7, 5.2, (60, 2))).astype(int)
    for size in [*sizes.tolist(), (16, 16), (17, 17), (48, 48), (32, 64)]:
        image = Image.fromarray(picture(*size))
        inputs = dict(theirs([image], **options))
        inputs["pixel_values"] = [np.asarray(x.tolist()) for x in inputs["pixel_values"]]
        assert_same_tiles(our_tiles(ours, [image]), their_tiles(inputs))


@pytest.mark.parametrize("name", CASES)
def test_a_plain_call(name):
    model, recorded = shared_vision(name), expected(name)
    ids, places = recorded["inputs"]["input_ids"], recorded["places"]
    logits = backend.to_numpy(model(ids, images=PICTURES))[0]
    assert_close(logits[places], recorded["logits"])
    inputs = model.prepare_inputs(recorded["messages"])
    is_text = inputs["is_image"] == 0  # Gemma 4 looks another token up for an image's
    np.testing.assert_array_equal(inputs["token_ids"][is_text], ids[is_text])
    assert (~is_text == (ids == vision_of(name).processor.image_token)).all()


def completed(model, messages):
    (made,) = model.complete(messages, logprobs=128, **GREEDY)
    return made.token_ids, [[top[token] for token in range(128)] for top in made.top_logprobs]


@every_tower
def test_generation_with_an_image_across_a_chunk(name):
    model, recorded = shared_vision(name), expected(name)
    token = vision_of(name).processor.image_token
    assert token in recorded["inputs"]["input_ids"][0, CHUNK - 2 : CHUNK]
    ids, logprobs = completed(model, recorded["messages"])
    assert ids == recorded["new_ids"].tolist()
    assert_close(logprobs, log_softmax(recorded["new_logits"]))


@pytest.mark.only_on("torch")
@pytest.mark.parametrize("name", ["gemma3", "gemma4_moe", "qwen3_vl", "qwen4", "mistral3"])
def test_narrow_chunks_split_no_two_way_span(name):
    model, recorded = keras_llm.from_pretrained(FOLDER / name), expected(name)
    with mock.patch("keras_llm.generation.scheduler.LONGEST_CHUNK", 8), steps_taken() as steps:
        _, logprobs = completed(model, recorded["messages"])
    assert_close(logprobs, log_softmax(recorded["new_logits"]))
    assert (max(steps) > [8]) == name.startswith("gemma")


@pytest.mark.parametrize("name", [on_torch("gemma4_moe"), on_torch("qwen4"), thorough("llama4")])
def test_eager_generation(name):
    recorded = expected(name)
    with keras_llm.reference():
        _, logprobs = completed(shared_vision(name), recorded["messages"])
    assert_close(logprobs, log_softmax(recorded["new_logits"]))


@pytest.mark.parametrize("name", ["qwen3_vl", on_torch("gemma3"), on_torch("qwen4_moe")])
def test_rows_with_and_without_images_give_what_they_give_alone(name):
    model, recorded = shared_vision(name), expected(name)
    chats = [recorded["messages"], asking("Hello"), asking("Two?", *PICTURES[::-1])]
    alone = [backend.to_numpy(model(chat))[0] for chat in chats]
    assert_close(alone[0][recorded["places"]], recorded["logits"])
    together = model.predict_on_batch(model.prepare_inputs(chats))
    for own, row in zip(alone, together, strict=True):
        assert_close(row[: len(own)], own)
    assert_close(alone[1], logits_of(model, model.prepare_inputs(chats[1])["token_ids"])[0])
    assert_close(model.trace(chats, "logits").last("logits"), [own[-1] for own in alone])
    scores = model.score(chats, [[7]] * 3)
    assert_close(scores, [log_softmax(own[-1])[7] for own in alone])
    replies = [model.chat(chat, **GREEDY) for chat in chats]
    assert model.chat(chats, **GREEDY) == replies
    assert "".join(model.stream(chats[2], **GREEDY)) == replies[2]
    assert model.chat(chats, draft="ngram", **GREEDY) == replies


@pytest.mark.further
@pytest.mark.parametrize("name", ["gemma3", "qwen2_5_vl"])
def test_ids_with_images_may_be_padded_on_the_left(name):
    model, recorded = shared_vision(name), expected(name)
    ids = np.pad(recorded["inputs"]["input_ids"], [(0, 1), (3, 0)], constant_values=5)
    mask = np.arange(ids.shape[1]) >= [[3], [9]]
    logits = backend.to_numpy(model(ids, padding_mask=mask, images=[PICTURES, []]))
    assert_close(logits[0, 3:][recorded["places"]], recorded["logits"])
    rows = model.generate_ids([ids[0, 3:], [5, 6]], images=[PICTURES, []], **GREEDY)
    assert rows[0] == recorded["new_ids"].tolist()
