"""The server, as OpenAI's SDK and lm-eval use it."""

import json
from typing import Literal
from unittest import mock

import jsonschema
import numpy as np
import openai
import pydantic
import pytest
from scripted import ARGUMENTS, TOOLS, reply_of, saying, serving, speaking_model

import keras_llm
from helpers import HELLO, assert_close, checkpoint, log_softmax, shared_model
from keras_llm.serving.apis.chat import ChatBody
from keras_llm.serving.conversation.preparing import Preparer
from keras_llm.serving.limits import Limits
from keras_llm.serving.protocol.refusals import Refusal
from keras_llm.serving.served import Served
from tiny import judged_logits

torch_only = pytest.mark.only_on("torch")
SAMPLED = {"temperature": 1.2, "seed": 4, "presence_penalty": 0.3, "frequency_penalty": 0.2}
SAMPLED["logit_bias"] = dict.fromkeys("012", -100)  # special tokens, which spell no content


def client_of(address):
    return openai.OpenAI(base_url=f"{address}/v1", api_key="none", max_retries=0)


@pytest.fixture(scope="module")
def address():
    with serving(shared_model("llama"), queue=32) as (address, _):
        yield address


@pytest.fixture(scope="module")
def client(address):
    return client_of(address)


@pytest.fixture(scope="module")
def speaker():
    with serving(speaking_model()) as (address, _):
        yield client_of(address).chat.completions


def test_a_chat_is_pythons_whole_and_streamed(client):
    model, given = shared_model("llama"), {"n": 2, "max_completion_tokens": 9, **SAMPLED}
    expected = model.complete(HELLO, n=2, logprobs=2, max_new_tokens=9, top_k=0, **SAMPLED)
    given |= {"model": client.models.list().data[0].id, "logprobs": True, "top_logprobs": 2}
    parts = [{"role": "user", "content": [{"type": "text", "text": "hi there"}]}]
    whole = client.chat.completions.create(messages=parts, **given)
    counted = {"stream_options": {"include_usage": True}}
    with client.chat.completions.stream(messages=HELLO, **given, **counted) as stream:
        streamed = stream.until_done().current_completion_snapshot
    for response in (whole, streamed):
        prompt = len(model.tokenizer.apply_chat_template(HELLO, tokenize=True))
        assert (response.usage.prompt_tokens, response.usage.total_tokens) == (prompt, prompt + 18)
        for choice, own in zip(response.choices, expected, strict=True):
            assert (choice.message.content, choice.finish_reason) == (own.text, "length")
            assert_close([token.logprob for token in choice.logprobs.content], own.logprobs)
            tops = [
                [top.logprob for top in token.top_logprobs] for token in choice.logprobs.content
            ]
            assert_close(tops, [list(top.values()) for top in own.top_logprobs])


@torch_only
def test_options_reach_the_model(client):
    model, chat = shared_model("llama"), client.chat.completions
    text = model.chat(HELLO, max_new_tokens=9, enable_thinking=False, logit_bias={7: 2})
    given = {
        "model": "any",
        "messages": HELLO,
        "max_tokens": 9,
        "logit_bias": {"7": 2},
        "user": "u",
    }
    given["extra_body"] = {"chat_template_kwargs": {"enable_thinking": False}, "audio": None}
    (choice,) = chat.create(stop=[text[1:3]], **given).choices
    assert (choice.message.content, choice.finish_reason) == (text.split(text[1:3])[0], "stop")
    assert chat.create(top_p=0, temperature=1, seed=-1, **given).choices[0].message.content == text


@torch_only
@pytest.mark.parametrize("new", [0, 2])
def test_an_echo_has_transformers_log_probabilities(client, new):
    prompts, given = [[1, 7, 8, 9], [5]], {"model": "tiny", "echo": True, "logprobs": 1}
    made = shared_model("llama").generate_ids(prompts, max_new_tokens=new)
    response = client.completions.create(prompt=prompts, max_tokens=new, **given)
    for choice, prompt, own in zip(response.choices, prompts, made, strict=True):
        ids, logprobs = prompt + own, choice.logprobs
        expected = log_softmax(judged_logits(checkpoint("llama"), np.array([ids]))[0, :-1])
        assert logprobs.token_logprobs[0] is logprobs.top_logprobs[0] is None
        assert_close(logprobs.token_logprobs[1:], expected[range(len(ids) - 1), ids[1:]])
        assert_close([max(top.values()) for top in logprobs.top_logprobs[1:]], expected.max(-1))
    chunks = client.completions.create(prompt="ab", max_tokens=new, stream=True, **given)
    text = shared_model("llama").generate("ab", max_new_tokens=new)
    assert "".join(chunk.choices[0].text for chunk in chunks) == f"ab{text}"


@torch_only
def test_offsets_count_only_what_the_text_has(client):
    given = {"model": "tiny", "echo": True, "logprobs": 0}
    (choice,) = client.completions.create(prompt="a b", max_tokens=0, **given).choices
    assert choice.logprobs.tokens[1:] == [" ", "a", " ", "b"]  # the tokenizer adds the first two
    assert choice.logprobs.text_offset == [0, 0, 0, 1, 2]
    with serving(speaking_model()) as (address, _), saying("é<go>x-yz"):
        create = client_of(address).completions.create
        (choice,) = create(prompt="<go>한", stop="-y", **given).choices
    assert choice.text == "<go>한éx"
    assert choice.logprobs.text_offset == [0, 4, 5, 5, 5, 6, 6, 6, 7, 7]


class Sky(pydantic.BaseModel):
    colour: Literal["blue", "회색"]
    windy: bool


@torch_only
def test_parse_gives_a_model_of_an_answer_and_of_a_call(speaker):
    given = {"model": "tiny", "messages": HELLO, "temperature": 1, "seed": 0, "max_tokens": 200}
    for choice in speaker.parse(response_format=Sky, n=3, **given).choices:
        assert isinstance(choice.message.parsed, Sky)
    tools = {"tools": [openai.pydantic_function_tool(Sky)], "parallel_tool_calls": False}
    (choice,) = speaker.parse(tool_choice="required", **tools, **given).choices
    assert isinstance(choice.message.tool_calls[0].function.parsed_arguments, Sky)
    later = given | {"messages": [*HELLO, choice.message, {"role": "tool", "content": "ok"}]}
    closing = {"logit_bias": dict.fromkeys(speaking_model().tokenizer.encode("}")[-1:], 100)}
    free = speaker.create(response_format={"type": "json_object"}, **later | closing)
    assert isinstance(json.loads(free.choices[0].message.content), dict)


@torch_only
def test_a_round_trip_with_tools_and_reasoning(speaker):
    given = {"model": "tiny", "tools": TOOLS}
    with saying(reply_of("qwen", 2)):
        whole = speaker.create(messages=HELLO, **given)
        with speaker.stream(messages=HELLO, **given) as stream:
            streamed = stream.get_final_completion()
        (cut,) = speaker.create(messages=HELLO, max_tokens=50, **given).choices
    assert (cut.message.content, cut.message.tool_calls) == ("Let me see.", None)
    for (choice,) in (whole.choices, streamed.choices):
        said, calls = choice.message, choice.message.tool_calls
        assert (said.reasoning_content, said.content) == ("Hm, rain.", "Let me see.")
        assert [json.loads(call.function.arguments) for call in calls] == [ARGUMENTS] * 2
        assert choice.finish_reason == "tool_calls" and calls[0].id != calls[1].id
        results = [{"role": "tool", "tool_call_id": call.id, "content": "Wet"} for call in calls]
        answer = speaker.create(messages=[*HELLO, said, *results], max_tokens=6, **given)

        own = [{"function": {"name": "weather", "arguments": ARGUMENTS}}] * 2
        messages = [*HELLO, {"role": "assistant", "content": "Let me see.", "tool_calls": own}]
        (expected,) = speaking_model().complete(
            [*messages, *results], tools=TOOLS, max_new_tokens=6
        )
        assert answer.choices[0].message.content == expected.content


@torch_only
def test_embeddings_of_a_chat_model(client, tmp_path):
    shared_model("llama").save_pretrained(tmp_path)
    embedder, texts = keras_llm.Embedder.from_pretrained(tmp_path), ["ab", "c" * 300]
    for given in ({}, {"dimensions": 5, "encoding_format": "float"}):
        vectors = [
            each.embedding for each in client.embeddings.create(model="", input=texts, **given).data
        ]
        kept = given.get("dimensions")
        assert_close(vectors, embedder.encode(texts, normalize_embeddings=True, truncate_dim=kept))


@torch_only
def test_an_embedding_model_only_embeds():
    embedder = keras_llm.Embedder(shared_model("gemma3").backbone, "mean", normalize=True)
    with serving(embedder) as (address, _):
        response = client_of(address).embeddings.create(model="tiny", input=[5, 6, 7])
        assert_close(response.data[0].embedding, embedder.encode([[5, 6, 7]])[0])
        with pytest.raises(openai.BadRequestError, match="embedding model"):
            client_of(address).chat.completions.create(model="tiny", messages=HELLO)


@torch_only
@pytest.mark.slow
def test_lm_eval_gives_the_scores_of_its_transformers_backend(address, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    (model := shared_model("llama")).save_pretrained(tmp_path)
    shared = {"add_bos_token": True, "max_length": 64, "batch_size": 3}
    theirs = HFLM(str(tmp_path), device="cpu", dtype="float32", **shared)
    ours = LocalCompletionsAPI(f"{address}/v1/completions", model=str(tmp_path), **shared)

    def both(kind, *work):
        requests = [Instance(kind, {}, arguments, index) for index, arguments in enumerate(work)]
        return [getattr(each, kind)(requests) for each in (ours, theirs)]

    likeliest = model.generate("ab", max_new_tokens=3)
    scores = both("loglikelihood", ("ab", likeliest), ("ab", " no"), ("The sky is", " blue"))
    assert_close(*np.array(scores, float))
    assert [is_greedy for _, is_greedy in scores[0]] == [True, False, False]
    assert_close(*both("loglikelihood_rolling", ("A short text.",)))
    texts = both("generate_until", ("ab", {"until": [likeliest[2]], "max_gen_toks": 9}))
    assert texts[0] == texts[1]


@torch_only
@pytest.mark.parametrize("stream", [False, True])
def test_stop_strings_and_logprobs_concern_the_content(speaker, stream):
    given = {"model": "tiny", "messages": HELLO, "stop": ["\n\n"], "logprobs": True}
    with saying("<think>six\n\nsevens</think>\n\n4é\n\nand more"):
        if stream:
            with speaker.stream(**given) as chunks:
                (choice,) = chunks.get_final_completion().choices
        else:
            (choice,) = speaker.create(**given).choices
    assert (choice.message.reasoning_content, choice.message.content) == ("six\n\nsevens", "4é")
    assert [byte for token in choice.logprobs.content for byte in token.bytes] == [*"4é".encode()]
    assert choice.finish_reason == "stop"


@torch_only
def test_no_top_k_applies_unless_the_request_or_the_checkpoint_has_one(client, monkeypatch):
    def first_tokens():
        given = {"model": "", "prompt": "a", "temperature": 1e6, "max_tokens": 1, "logprobs": 0}
        replies = (client.completions.create(n=16, seed=seed, **given) for seed in range(12))
        return {choice.logprobs.tokens[0] for reply in replies for choice in reply.choices}

    assert len(first_tokens()) > 70  # 192 draws among 96 tokens should give 83
    monkeypatch.setattr(shared_model("llama"), "generation_config", {"top_k": 3})
    assert len(first_tokens()) == 3


@torch_only
@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning_effort": "high", "verbosity": "low"},
        {"prompt_cache_options": {"mode": "implicit"}, "cache_prompt": True, "keep_alive": "5m"},
        {"chat_template_kwargs": {"preserve_thinking": True}},
        {"typical_p": 1.0, "mirostat": 0, "functions": [], "stop": [""]},
    ],
)
def test_fields_that_change_no_answer_are_accepted(client, fields):
    given = {"model": "", "messages": HELLO, "max_tokens": 6}
    replies = (client.chat.completions.create(**given, extra_body=own) for own in ({}, fields))
    assert len({reply.choices[0].message.content for reply in replies}) == 1


def prompt_for(template, **body):
    with mock.patch.object(speaking_model().tokenizer._codec, "templates", {"default": template}):
        preparer = Preparer(Served(speaking_model(), "").caller, Limits(1024, 1, 1))
        call = preparer.chat(ChatBody.parse({"messages": HELLO, **body}).chat())
    return speaking_model().tokenizer.decode(call.prompts[0].ids)


@torch_only
def test_the_template_gets_a_tool_as_it_was_sent_and_the_switch_for_reasoning():
    tools = [{"function": {"parameters": {}, "name": "f", "returns": 1}, "type": "function"}]
    tools += [{"type": "function", "function": {"name": "g", "strict": None}}]
    hinted = [tool | {"cache_control": {"type": "ephemeral"}} for tool in tools]
    assert prompt_for("{{ tools | tojson }}", tools=hinted) == json.dumps(tools)
    assert prompt_for("{{ enable_thinking }}", reasoning_effort="none") == "False"
    assert prompt_for("{{ reasoning_effort }}", reasoning_effort="low") == "low"
    with pytest.raises(Refusal, match="always reasons"):
        prompt_for("<think>", reasoning_effort="none")


@torch_only
@pytest.mark.parametrize("strict", [{}, {"strict": False}])
def test_a_schema_that_is_not_strict_is_enforced_as_far_as_it_can_be(speaker, strict):
    plain = {"type": "array", "items": {"type": "boolean"}, "minItems": 1, "maxItems": 2}
    schema = {"type": "object", "required": ["a"], "additionalProperties": False}
    sent = schema | {"properties": {"a": plain | {"uniqueItems": True}}, "not": {"const": {}}}
    given = {"model": "", "messages": HELLO, "max_tokens": 300, "stop": ["Observation:"]}
    given["logit_bias"] = {speaking_model().tokenizer.encode("<think>")[0]: -100}
    format = {"type": "json_schema", "json_schema": {"name": "s", "schema": sent, **strict}}
    answer = speaker.create(response_format=format, **given).choices[0].message.content
    tool = {"type": "function", "function": {"name": "f", "parameters": sent, **strict}}
    (call,) = speaker.create(tools=[tool], tool_choice=tool, **given).choices[0].message.tool_calls
    for text in (answer, call.function.arguments):
        jsonschema.validate(json.loads(text), schema | {"properties": {"a": plain}})
