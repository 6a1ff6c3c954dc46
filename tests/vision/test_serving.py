"""Images through OpenAI's SDK."""

import base64
import io
from unittest import mock

import anthropic
import openai
import pytest
from PIL import Image
from scripted import serving

from helpers import assert_close, shared_model, shared_vision
from tiny_vision import PICTURES, asking

pytestmark = pytest.mark.further


def url_of(image):
    Image.fromarray(image).save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def ask(address, *parts, **options):
    client = openai.OpenAI(base_url=f"{address}/v1", api_key="none", max_retries=0)
    messages = [{"role": "user", "content": [*parts, {"type": "text", "text": "What?"}]}]
    options |= {"model": "tiny", "max_tokens": 4, "temperature": 0}
    return client.chat.completions.create(messages=messages, **options)


def image_url(url, **more):
    return {"type": "image_url", "image_url": {"url": url, **more}}


@pytest.fixture(scope="module")
def address():
    with serving(shared_vision("qwen3_vl")) as (address, _):
        yield address


@pytest.mark.further("jax")
def test_a_data_url_gives_pythons_reply(address):
    model, messages = shared_vision("qwen3_vl"), asking("What?", *PICTURES)
    reply = ask(address, *(image_url(url_of(p), detail="auto") for p in PICTURES), logprobs=True)
    (own,) = model.complete(messages, max_new_tokens=4, temperature=0, logprobs=0)
    assert reply.choices[0].message.content == own.text
    assert_close([token.logprob for token in reply.choices[0].logprobs.content], own.logprobs)
    assert reply.usage.prompt_tokens == model.prepare_inputs(messages)["token_ids"].size


def test_the_other_apis_take_images_too(address):
    url, given = url_of(PICTURES[0]), {"model": "", "extra_body": {"temperature": 0}}
    expected = ask(address, image_url(url))
    text, tokens = expected.choices[0].message.content, expected.usage.prompt_tokens
    parts = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": "What?"}]
    client = openai.OpenAI(base_url=f"{address}/v1", api_key="none")
    asked = [{"role": "user", "content": parts}]
    response = client.responses.create(input=asked, max_output_tokens=4, **given)
    assert (response.output_text, response.usage.input_tokens) == (text, tokens)
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    asked[0]["content"] = [{"type": "image", "source": source}, {"type": "text", "text": "What?"}]
    messages = anthropic.Anthropic(base_url=address, api_key="none").messages
    assert messages.create(messages=asked, max_tokens=4, **given).content[0].text == text
    assert messages.count_tokens(messages=asked, model="").input_tokens == tokens


def test_no_address_is_fetched_and_no_path_opened(address, tmp_path):
    Image.fromarray(PICTURES[0]).save(file := tmp_path / "private.png")
    with mock.patch("keras_llm.vision.files.snapshot") as snapshot:
        for url in (str(file), file.as_uri(), f"{address}/health", ""):
            with pytest.raises(openai.BadRequestError, match="must be a data URL") as refusal:
                ask(address, image_url(url))
            assert refusal.value.param == "messages.0.content.0.image_url"
        with pytest.raises(openai.BadRequestError, match=r"messages\.0\.content\.0"):
            ask(address, {"type": "image", "image": str(file)})
        assert ask(address, {"type": "text", "text": "", "path": str(file)}).choices
    assert not snapshot.called


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ([image_url("data:image/png;base64,AAAA")], "damaged"),
        ([image_url(url_of(PICTURES[0][:9, :9]))] * 65, "64 images"),
        ([image_url(url_of(PICTURES[0]))] * 64, "context"),
        ([{"type": "image_url"}], "needs that field"),
        ([{"type": "input_audio", "input_audio": {"data": "", "format": "wav"}}], "audio"),
        ([{"type": "video_url", "video_url": {"url": ""}}], "video"),
    ],
)
def test_refusals(address, parts, message):
    with pytest.raises(openai.BadRequestError, match=message):
        ask(address, *parts)
    assert ask(address).choices


def test_a_text_model_says_that_it_takes_none():
    refused = pytest.raises(openai.BadRequestError, match="takes no images")
    with serving(shared_model("llama")) as (address, _), refused:
        ask(address, image_url(url_of(PICTURES[0])))
