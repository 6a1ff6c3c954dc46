"""The Responses and Messages APIs, as their own SDKs use them."""

import itertools
import json
import time
from typing import Literal
from unittest import mock

import anthropic
import openai
import pydantic
import pytest
from scripted import (
    ARGUMENTS,
    FAITHFUL,
    PARAMETERS,
    TOOLS,
    reply_of,
    saying,
    serving,
    speaking_model,
)

from helpers import HELLO, steps_taken
from keras_llm.generation.engine import Engine
from keras_llm.serving import limits

pytestmark = pytest.mark.only_on("torch")
FUNCTIONS = [{"type": "function", "name": "weather", "parameters": PARAMETERS}]
THEIR_TOOLS = [{"name": "weather", "input_schema": PARAMETERS}]
GREEDY = {"model": "any", "extra_body": {"temperature": 0}}


def with_template(template):
    return mock.patch.object(speaking_model().tokenizer._codec, "templates", {"default": template})


@pytest.fixture(scope="module")
def address():
    with with_template(FAITHFUL), serving(speaking_model()) as (address, _):
        yield address


@pytest.fixture(scope="module")
def client(address):
    """It checks each answer and event against its own types."""
    given = {"api_key": "none", "max_retries": 0, "_strict_response_validation": True}
    return openai.OpenAI(base_url=f"{address}/v1", **given)


@pytest.fixture(scope="module")
def messages(address):
    given = {"api_key": "none", "max_retries": 0, "_strict_response_validation": True}
    return anthropic.Anthropic(base_url=address, **given).messages


def prompt_of(create, **fields):
    prompts = []
    with saying(lambda prompt: prompts.append(prompt) or "ok"):
        create(model="any", **fields)
    return prompts[0]


def runs_of(names):
    return [name for name, _ in itertools.groupby(names)]


class Sky(pydantic.BaseModel):
    colour: Literal["blue", "회색"]


def test_the_three_apis_give_pythons_reply(client, messages):
    chat = [{"role": "system", "content": "Be kind."}, *HELLO]
    (own,) = speaking_model().complete(chat, max_new_tokens=9)
    assert own.content
    tokens = len(speaking_model().tokenizer.apply_chat_template(chat, tokenize=True))
    given = {"instructions": "Be kind.", "input": "hi there"}
    logprobs = ["message.output_text.logprobs"]
    response = client.responses.create(max_output_tokens=9, include=logprobs, **given, **GREEDY)
    assert (response.output_text, response.status) == (own.content, "incomplete")
    assert (response.usage.input_tokens, response.usage.output_tokens) == (tokens, 9)
    assert response.output[0].content[0].logprobs[0].logprob == pytest.approx(
        own.logprobs[0], abs=1e-4
    )
    assert client.responses.input_tokens.count(**given).input_tokens == tokens
    given = {"system": [{"type": "text", "text": "Be kind."}], "messages": HELLO}
    message = messages.create(max_tokens=9, **given, **GREEDY)
    assert (message.content[0].text, message.stop_reason) == (own.content, "max_tokens")
    assert message.usage.input_tokens + message.usage.cache_read_input_tokens == tokens
    assert messages.count_tokens(model="any", **given).input_tokens == tokens


def test_a_response_takes_what_other_servers_clients_send(client):
    extra = {"seed": -1, "logit_bias": {}}
    assert client.responses.create(
        model="tiny", input="Hi", max_output_tokens=2, extra_body=extra
    ).id


def test_the_events_of_a_response(client):
    with saying(reply_of("qwen", 2)):
        whole = client.responses.create(input="Hi", tools=FUNCTIONS, **GREEDY)
        with client.responses.stream(input="Hi", tools=FUNCTIONS, model="any") as stream:
            events, streamed = list(stream), stream.get_final_response()
    names = (event.type.removeprefix("response.") for event in events[2:])

    def item(name, has_parts=False):
        inner = [f"{name}.delta", f"{name}.done"]
        inner = ["content_part.added", *inner, "content_part.done"] if has_parts else inner
        return ["output_item.added", *inner, "output_item.done"]

    items = item("reasoning_text", True) + item("output_text", True)
    assert [event.type for event in events[:2]] == ["response.created", "response.in_progress"]
    assert runs_of(n for n in names if n != "in_progress") == [
        *items, *item("function_call_arguments") * 2, "completed"
    ]  # fmt: skip
    assert [event.sequence_number for event in events] == list(range(len(events)))
    pieces = [e.delta for e in events if e.type.endswith("arguments.delta") and e.output_index == 2]
    assert len(pieces) > 8 and json.loads("".join(pieces)) == ARGUMENTS
    done = [event.item.id for event in events if event.type == "response.output_item.done"]
    assert done == [item.id for item in streamed.output]
    for response in (whole, streamed):
        thought, _, *calls = response.output
        assert (thought.content[0].text, response.output_text) == ("Hm, rain.", "Let me see.")
        assert [json.loads(call.arguments) for call in calls] == [ARGUMENTS] * 2
        assert response.usage.output_tokens_details.reasoning_tokens == len("?\nHm, rain.")


def test_the_events_of_a_message(messages):
    given = {"messages": HELLO, "tools": THEIR_TOOLS, "max_tokens": 500, "model": "any"}
    with saying(reply_of("qwen", 2)):
        whole, events = messages.create(**given), list(messages.create(stream=True, **given))
        with messages.stream(**given) as stream:
            streamed = stream.get_final_message()
    block = [f"content_block_{name}" for name in ("start", "delta", "stop")]
    assert runs_of(e.type for e in events) == [
        "message_start",
        *block * 4,
        "message_delta",
        "message_stop",
    ]
    assert sum(e.type == block[1] and e.index == 2 for e in events) > 8
    for message in (whole, streamed):
        thought, said, *calls = message.content
        assert (thought.thinking, said.text) == ("Hm, rain.", "Let me see.") and thought.signature
        assert [call.input for call in calls] == [ARGUMENTS] * 2 and calls[0].id != calls[1].id
        assert message.stop_reason == "tool_use"


def test_a_chat_completions_arguments_stream_too(client):
    with saying(reply_of("qwen", 2)):
        chunks = client.chat.completions.create(messages=HELLO, tools=TOOLS, stream=True, **GREEDY)
        deltas = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    for own in ([delta for delta in deltas if delta.index == index] for index in (0, 1)):
        assert len(own) > 8 and [bool(delta.id) for delta in own[:2]] == [True, False]
        assert json.loads("".join(delta.function.arguments for delta in own)) == ARGUMENTS


@pytest.mark.parametrize("way", ["stored", "sent", "sealed", "referred", "message", "omitted"])
def test_the_second_turn_reads_only_its_new_tokens(client, messages, way):
    asked, new = [{"role": "user", "content": f"Is it wet, by the {way} way?"}], 23
    with saying(lambda prompt: "It is." if "Wet" in prompt else reply_of("qwen")):
        if way in ("message", "omitted"):
            given = {"tools": THEIR_TOOLS, "max_tokens": 500, "model": "any"}
            given["thinking"] = {"type": "adaptive"} | (
                {"display": way} if way == "omitted" else {}
            )
            first = messages.create(messages=asked, **given)
            assert bool(first.content[0].thinking) == (way == "message")
            result = {"type": "tool_result", "tool_use_id": first.content[-1].id, "content": "Wet"}
            asked += [
                {"role": "assistant", "content": first.content},
                {"role": "user", "content": [result]},
            ]
            with steps_taken() as steps:
                second = messages.create(messages=asked, **given)
            assert (second.content[0].text, second.stop_reason) == ("It is.", "end_turn")
            uncached = second.usage.input_tokens
        else:
            given = {"tools": FUNCTIONS, "include": ["reasoning.encrypted_content"], "model": "any"}
            first = client.responses.create(input=asked, **given)
            said = [item.to_dict() for item in first.output]
            said[0] |= {"content": None} if way == "sealed" else {}
            said = [{"id": item["id"]} for item in said] if way == "referred" else said
            given |= {"previous_response_id": first.id} if way == "stored" else {}
            result = {
                "type": "function_call_output",
                "call_id": first.output[-1].call_id,
                "output": "Wet",
            }
            with steps_taken() as steps:
                second = client.responses.create(
                    input=[*(asked + said) * (way != "stored"), result], **given
                )
            assert second.output_text == "It is."
            uncached = second.usage.input_tokens - second.usage.input_tokens_details.cached_tokens
    assert uncached <= new and sum(map(sum, steps)) <= new + len("It is.") + 1


def test_the_store_is_bounded(client):
    def turn(**fields):
        return client.responses.create(input="a", max_output_tokens=1, model="any", **fields)

    with mock.patch.object(limits, "STORED_RESPONSES", 2):
        first, unstored = turn(instructions="Once."), turn(store=False)
        second = turn(previous_response_id=first.id)
        assert client.responses.retrieve(second.id) == second
        third = turn(previous_response_id=second.id)
    prompt = prompt_of(client.responses.create, input="b", previous_response_id=third.id)
    assert prompt.count("user:a") == 3 and "Once." not in prompt
    client.responses.delete(third.id)
    with mock.patch.object(limits, "STORED_BYTES", 10):
        large = turn()
    for gone in (first, unstored, third, large):
        with pytest.raises(openai.BadRequestError, match="not stored") as refusal:
            turn(previous_response_id=gone.id)
        assert refusal.value.code == "previous_response_not_found"
        with pytest.raises(openai.NotFoundError):
            client.responses.retrieve(gone.id)


def test_structured_output_and_forced_calls(client, messages):
    parsed = client.responses.parse(input="Hi", text_format=Sky, max_output_tokens=300, **GREEDY)
    assert isinstance(parsed.output_parsed, Sky)
    given = {"messages": HELLO, "max_tokens": 300, **GREEDY}
    assert isinstance(messages.parse(output_format=Sky, **given).parsed_output, Sky)
    schema = Sky.model_json_schema()
    tools = [{"name": name, "input_schema": schema} for name in "fg"]
    call = messages.create(tools=tools, tool_choice={"type": "tool", "name": "g"}, **given).content[
        -1
    ]
    assert call.name == "g" and Sky(**call.input)
    tools = [{"type": "function", "name": name, "parameters": schema} for name in "fg"]
    named = {"type": "function", "name": "g"}
    for choice in (named, {"type": "allowed_tools", "mode": "required", "tools": [named]}):
        own = {"tool_choice": choice, "parallel_tool_calls": False, "max_output_tokens": 300}
        assert (
            client.responses.create(input="Hi", tools=tools, **own, **GREEDY).output[-1].name == "g"
        )


def test_namespaces_and_custom_tools(client):
    patch = {"type": "custom", "name": "patch"}
    tools = [{"type": "namespace", "name": "files", "description": "", "tools": [patch]}]
    tools += [{"type": "web_search", "external_web_access": False}]
    call = '<tool_call>\n{"name": "files.patch", "arguments": {"input": "+a\\n"}}\n</tool_call>'
    with saying(call), client.responses.stream(input="Hi", tools=tools, model="any") as stream:
        (item,) = stream.get_final_response().output
    assert (item.type, item.namespace, item.name, item.input) == (
        "custom_tool_call",
        "files",
        "patch",
        "+a\n",
    )
    result = {"type": "custom_tool_call_output", "call_id": item.call_id, "output": "Done"}
    prompt = prompt_of(client.responses.create, input=[*HELLO, item, result], tools=tools)
    assert prompt.startswith("files.patch<go>") and f"{call}<done><go>tool:Done" in prompt


def test_a_call_that_is_cut_short_is_not_in_the_result(client, messages):
    with saying(reply_of("qwen")):
        given = {"input": "Hi", "tools": FUNCTIONS, "max_output_tokens": 80, "model": "any"}
        *_, call, last = client.responses.create(stream=True, **given)
        message = messages.create(messages=HELLO, tools=THEIR_TOOLS, max_tokens=80, model="any")
    assert (call.item.status, last.type) == ("incomplete", "response.incomplete")
    assert [item.type for item in last.response.output] == ["reasoning", "message"]
    assert ([b.type for b in message.content], message.stop_reason) == (
        ["thinking", "text"],
        "max_tokens",
    )


def test_why_a_message_stops(messages):
    with saying("<think>a b</think>one two three" + "!" * 1100):
        given = {"messages": HELLO, "max_tokens": 2000, "model": "any"}
        stopped = messages.create(stop_sequences=["three", " tw"], **given)
        hidden = messages.create(thinking={"type": "disabled"}, **given)
    assert (stopped.content[1].text, stopped.stop_reason, stopped.stop_sequence) == (
        "one",
        "stop_sequence",
        " tw",
    )
    assert (len(hidden.content), hidden.stop_reason) == (1, "model_context_window_exceeded")


def test_thinking_ends_at_its_budget(messages):
    with with_template(FAITHFUL + "<think>"):
        thinking = {"type": "enabled", "budget_tokens": 5}
        (free,) = speaking_model().complete(HELLO, max_new_tokens=5)
        message = messages.create(messages=HELLO, thinking=thinking, max_tokens=12, **GREEDY)
    assert [block.type for block in message.content] == ["thinking", "text"]
    assert message.content[0].thinking == free.reasoning


def test_what_the_template_is_given(messages):
    def prompt(turns, **fields):
        return prompt_of(messages.create, messages=turns, max_tokens=9, **fields)

    def blocks(role, *content):
        return {"role": role, "content": list(content)}

    system = [{"type": "text", "text": t} for t in ("x-anthropic-billing-header: 1", "A", "B")]
    late = [*HELLO, {"role": "system", "content": "C"}]
    assert prompt(late, system=system).startswith(
        "<go>system:A\nB<done><go>user:hi there<done><go>system:C"
    )
    strict = (
        "{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('') }}{% endfor %}"
    )
    with with_template(strict + FAITHFUL):
        assert prompt(late, system="A").startswith("<go>system:A<done><go>user:hi there\n\nC<done>")
    assert prompt([*HELLO, {"role": "assistant", "content": "So"}]).endswith("assistant:So")
    assert prompt(HELLO, thinking={"type": "disabled"}).endswith("<think></think>")
    tools = [
        {"name": name, "input_schema": {}, "defer_loading": name != "find"}
        for name in ("find", "f", "g")
    ]
    found = {"type": "tool_result", "tool_use_id": "1", "is_error": True}
    found["content"] = [{"type": "tool_reference", "tool_name": "g"}]
    thought = {"type": "thinking", "thinking": "Hm", "signature": ""}
    use = {"type": "tool_use", "id": "1", "name": "find", "input": {}}
    turns = [*HELLO, *[blocks("assistant", thought, use), blocks("user", found)] * 2]
    whole = prompt(turns, tools=tools)
    assert whole.startswith("find g<go>") and "tool:Error:\ng" in whole and whole.count("Hm") == 2
    edits = {"context_management": {"edits": [{"type": "clear_thinking_20251015"}]}}
    assert prompt(turns, extra_body=edits).count("Hm") == 1


def test_an_overlong_prompt_gets_the_error_that_each_client_knows(client, messages):
    for length in (2000, 10**5):
        long = [{"role": "user", "content": "a" * length}]
        with pytest.raises(
            anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > 1023"
        ):
            messages.create(messages=long, max_tokens=1, stream=True, model="any")
        with pytest.raises(openai.BadRequestError, match="prompt is too long") as refusal:
            client.responses.create(input=long, stream=True, model="any")
        assert (refusal.value.code, refusal.value.param) == ("context_length_exceeded", "input")
        assert messages.count_tokens(messages=long, model="any").input_tokens == length + 18


def test_a_stream_stays_alive_through_a_long_prefill(client, messages):
    extend = Engine.extend

    def slow(*arguments, **fields):
        time.sleep(0.7)
        return extend(*arguments, **fields)

    def lines(api, text, **fields):
        fields["input" if "max_output_tokens" in fields else "messages"] = [
            {"role": "user", "content": text}
        ]
        with api.with_streaming_response.create(stream=True, model="any", **fields) as response:
            return list(response.iter_lines())

    with mock.patch.object(limits, "PING_SECONDS", 0.1), mock.patch.object(Engine, "extend", slow):
        assert ": ping" in lines(client.chat.completions, "One, at length", max_tokens=1)
        assert "event: ping" in lines(messages, "Two, at length", max_tokens=1)
        events = lines(client.responses, "Three, at length", max_output_tokens=1)
        assert events.count("event: response.in_progress") > 1


def test_a_step_that_fails_ends_a_stream_with_an_error(client, messages):
    with mock.patch.object(Engine, "decode", side_effect=MemoryError):
        *_, last = client.responses.create(input="Hi", stream=True, **GREEDY)
        assert (last.type, last.response.error.code) == ("response.failed", "server_error")
        with pytest.raises(anthropic.APIStatusError, match="api_error"):
            list(messages.create(messages=HELLO, max_tokens=9, stream=True, **GREEDY))


def test_anthropics_key_and_its_errors():
    with serving(speaking_model(), api_key="k") as (address, _):
        for key in ({"api_key": "k"}, {"auth_token": "k"}):
            assert [m.id for m in anthropic.Anthropic(base_url=address, **key).models.list()] == [
                "tiny"
            ]
        wrong = anthropic.Anthropic(base_url=address, api_key="x").messages
        with pytest.raises(anthropic.AuthenticationError) as refusal:
            wrong.create(messages=HELLO, max_tokens=1, model="any")
    assert refusal.value.body["type"] == "error"
    assert refusal.value.body["error"]["type"] == "authentication_error"
