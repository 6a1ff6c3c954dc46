"""When the tower is read, what is computed only once, and what stays text."""

import contextlib
import shutil
from unittest import mock

import numpy as np
import pytest
from PIL import Image

import keras_llm
from helpers import (
    HELLO,
    assert_close,
    edit_json,
    edit_tensors,
    fresh_vision,
    log_softmax,
    on_torch,
    shared_model,
    shared_vision,
    steps_taken,
    tensors_of,
)
from keras_llm.backends import backend
from keras_llm.models.vision import encoder as image_encoder
from tiny_vision import CASES, FOLDER, ID, PICTURES, asking, picture

pytestmark = pytest.mark.further
FEW = {"max_new_tokens": 3, "stop_token_ids": [], "temperature": 0}


@contextlib.contextmanager
def tiles_encoded():
    with mock.patch.object(
        image_encoder, "patch_sequence", wraps=image_encoder.patch_sequence
    ) as noted:
        yield noted.mock_calls


def tokens_read(model, messages):
    """On the way to the plain call's result."""
    with steps_taken() as steps:
        (made,) = model.complete(messages, logprobs=128, **FEW | {"max_new_tokens": 1})
    expected = log_softmax(backend.to_numpy(model(messages))[0, -1])
    assert_close([made.top_logprobs[0][token] for token in range(128)], expected)
    return sum(map(sum, steps))


def test_the_tower_is_read_when_the_first_image_comes():
    model = fresh_vision("qwen3_vl")
    weights, reply = len(model.weights), model.chat(HELLO, **FEW)
    assert model._decoder.vision_tower is None
    model.chat(asking("What?", PICTURES[0]), **FEW)
    assert model._decoder.vision_tower is model.vision_tower is not None
    assert (len(model.weights), model.chat(HELLO, **FEW)) == (weights, reply)
    without = fresh_vision("qwen3_vl", vision=False)
    assert without.vision_tower is without.image_processor is None
    assert without.chat(HELLO, **FEW) == reply
    for blind in (without, shared_model("llama")):
        with pytest.raises(ValueError, match="takes no images"):
            blind.chat(asking("What?", PICTURES[0]))


def test_a_tower_whose_file_has_changed_is_not_mixed_with_the_older_text_model(tmp_path):
    model = keras_llm.from_pretrained(folder := shutil.copytree(FOLDER / "gemma3", tmp_path / "m"))
    edit_tensors(folder, {k: v * 2 for k, v in tensors_of(folder).items()})
    with pytest.raises(FileNotFoundError, match="Load the model again"):
        model.chat(asking("What?", PICTURES[0]))
    with pytest.warns(UserWarning, match="Only the text model is saved"):
        model.save_pretrained(tmp_path / "text")
    assert keras_llm.from_pretrained(tmp_path / "text").chat(HELLO, **FEW) == model.chat(
        HELLO, **FEW
    )


def test_a_tower_that_cannot_be_used_leaves_the_text_model(tmp_path):
    folder = shutil.copytree(FOLDER / "idefics3", tmp_path / "m")
    edit_tensors(folder, {"model.vision_model.post_layernorm.bias": None})
    with pytest.warns(UserWarning, match=r"only its text model .*post_layernorm\.bias"):
        assert keras_llm.from_pretrained(folder).vision_tower is None


@pytest.mark.further("jax")
@pytest.mark.parametrize("name", ["qwen3_vl", *map(on_torch, ["gemma3", "idefics3", "qwen3_5"])])
def test_a_prefix_is_kept_by_an_images_content(name):
    model, first, other = shared_vision(name), picture(40, 40, 1), picture(40, 40, 2)
    nearly, long = first.copy(), "Say what is in it, at length, and then say it once again. "
    nearly[20, 20] ^= 128
    whole = tokens_read(model, asked := asking(long, first))
    with tiles_encoded() as tiles:
        later = [*asked, {"role": "assistant", "content": "A"}, *HELLO]
        assert tokens_read(model, later) < 50 < whole
        again = tokens_read(model, asking(f"{long}And?", Image.fromarray(first)))
        assert again < 50 or name == "qwen3_5"  # a recurrent state cannot go back
        tokens_read(model, [*HELLO, *asking("Elsewhere?", first)])
    assert not tiles
    for image in (other, nearly):
        assert tokens_read(model, asking(long, image)) >= whole - 10
    first[:] = picture(40, 40, 3)  # the same array
    assert tokens_read(model, asked) >= whole - 10


def test_a_changed_tower_or_processor_is_not_answered_from_the_cache():
    model, asked = fresh_vision("qwen3_vl"), asking("What is in this picture?", PICTURES[0])
    tokens_read(model, asked)
    before, weight = backend.to_numpy(model(asked)), model.vision_tower.weights[0]
    weight.assign(weight * 2)
    assert np.abs(backend.to_numpy(model(asked)) - before).max() > 0.01
    whole = len(model.prepare_inputs(asked)["token_ids"][0])
    assert tokens_read(model, asked) >= whole - 10
    model.image_processor |= {"image_mean": 0.1}
    assert tokens_read(model, asked) >= whole - 10
    model.image_processor |= {"size": {"shortest_edge": 64, "longest_edge": 256}}
    assert model.prepare_inputs(asked)["is_image"].sum() <= 4
    with pytest.raises(ValueError, match="patch_size"):
        model.image_processor |= {"patch_size": 5}


def test_the_prompt_cache_on_disk_goes_by_content_too(tmp_path):
    def read(image, **changes):
        model = fresh_vision("qwen3_vl", prompt_cache=tmp_path)
        if changes:
            (weight := model.vision_tower.weights[0]).assign(weight * 2)
        return tokens_read(model, asking("Is it there? " * 14, image))

    whole = read(picture(40, 40, 1))
    assert read(picture(40, 40, 1)) < 40
    assert read(picture(40, 40, 2)) == read(picture(40, 40, 1), tower=True) == whole


@pytest.mark.parametrize("name", CASES)
def test_a_typed_marker_stays_text(name):
    model, typed = shared_vision(name), "".join(token for token in ID if token != "\n")
    plain, marked = (model.prepare_inputs(asking(t, PICTURES[0])) for t in ("a", f"a{typed}"))
    special = [[token for token in x["token_ids"][0] if token >= 96] for x in (plain, marked)]
    assert special[0] == special[1] and plain["is_image"].sum() == marked["is_image"].sum()
    assert model.prepare_inputs(asking(typed))["token_ids"].max() < 96


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ({"type": "audio", "audio": "a.wav"}, "holds audio"),
        ({"type": "input_audio", "input_audio": {}}, "holds audio"),
        ({"type": "video", "path": "a.mp4"}, "holds video"),
        ({"type": "video_url", "video_url": {}}, "holds video"),
        ({"type": "image"}, "needs its image"),
        ({"type": "image", "url": "http://example.invalid/a.png"}, "never fetched"),
    ],
)
def test_what_is_no_image_is_refused_by_name(part, message):
    with pytest.raises(ValueError, match=message):
        shared_vision("gemma3").chat([{"role": "user", "content": [part]}])


def test_images_past_the_context_are_refused_before_any_is_encoded():
    with tiles_encoded() as tiles, pytest.raises(ValueError, match="context"):
        shared_vision("gemma3").chat(asking("All?", *(picture(9, 9, n) for n in range(999))))
    assert not tiles


def test_a_text_prompt_has_a_marker_for_each_image():
    model = shared_vision("gemma3")
    text = model.generate("user: <start_of_image>Hi</s>assistant:", images=PICTURES[:1], **FEW)
    assert text.strip() == model.chat(asking("Hi", PICTURES[0]), **FEW).strip()
    with pytest.raises(ValueError, match=r"2 image.*<start_of_image> 1 times"):
        model.generate("<start_of_image>", images=PICTURES)


def test_the_command_takes_images(command, tmp_path):
    folder, model = shutil.copytree(FOLDER / "gemma3", tmp_path / "m"), shared_vision("gemma3")
    edit_json(folder / "generation_config.json", eos_token_id=127)
    first, second = tmp_path / "a.png", tmp_path / "나의 사진.png"
    for file, image in zip((first, second), PICTURES, strict=True):
        Image.fromarray(image).save(file)
    options = ("chat", folder, "--max-new-tokens", 3, "--temperature", 0, "--dtype", "float32")
    code, out, _ = command(*options, "--image", first, stdin=f"One?\n/image '{second}'\nTwo?\n")
    said = [*asking("One?", first), {"role": "assistant", "content": None}, *asking("Two?", second)]
    said[1]["content"] = model.chat(said[:1], **FEW)
    assert (code, out) == (0, f"{said[1]['content']}\n{model.chat(said, **FEW)}\n")
    for arguments, typed in [(("--image", "gone.png"), ""), ((), "/image gone.png\n")]:
        code, _, error = command(*options, *arguments, stdin=typed)
        assert code and "gone.png" in error
