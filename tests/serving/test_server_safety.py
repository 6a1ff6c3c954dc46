"""The server stays up, says what is wrong, and keeps nothing for clients that have gone."""

import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import time
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scripted import TOOLS, chain_of_refs, saying, serving, speaking_model

from helpers import BLOCK, HELLO, fresh_model, run, shared_model
from keras_llm.generation.engine import Engine
from keras_llm.serving.apis.chat import ChatBody
from keras_llm.serving.apis.completions import CompletionBody

pytestmark = pytest.mark.only_on("torch")
CHAT, TEXT, EMBED = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"
RESPONSES, MESSAGES, RERANK = "/v1/responses", "/v1/messages", "/v1/rerank"
INPUT, RANKED = {"input": "a", "max_output_tokens": 2}, {"query": "a", "documents": ["b"]}
BRIEF = {"messages": HELLO, "max_tokens": 2}
LONG = {"messages": HELLO, "max_tokens": 900, "ignore_eos": True}


def send(address, path, body=None, **headers):
    connection = http.client.HTTPConnection(address.split("/")[2], timeout=60)
    raw = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    connection.request("GET" if body is None else "POST", path, raw, headers)
    return connection


def ask(*request, **headers):
    response = send(*request, **headers).getresponse()
    return response.status, response.read().decode()


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


@pytest.fixture(scope="module")
def server():
    with serving(speaking_model(), slots=2, queue=2) as server:
        yield server


def strictly(schema):
    return {
        "response_format": {
            "type": "json_schema",
            "json_schema": {"schema": schema, "strict": True},
        }
    }


def user(*content):
    return {"role": "user", "content": list(content)}


UNIQUE = {"type": "json_schema", "schema": {"uniqueItems": True}, "strict": True}


def nested(depth):
    return b'{"metadata": ' + b"[" * depth + b"]" * depth + b"}"


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        (CHAT, b"{", 400, "not valid JSON"),
        (CHAT, b"\xff", 400, "not valid JSON"),
        (CHAT, [], 400, "The body"),
        (CHAT, {}, 400, "messages: Field required"),
        (CHAT, nested(64), 400, "64 levels"),
        (CHAT, nested(10**5), 400, "64 levels"),
        (CHAT, BRIEF | {"n": 17}, 400, "n: Input should be less"),
        (CHAT, BRIEF | {"n": 5}, 400, "5 completions"),
        (CHAT, BRIEF | {"temperature": float("nan")}, 400, "temperature"),
        (CHAT, BRIEF | {"stop": ["a"] * 17}, 400, "stop: List should have at most 16"),
        (CHAT, BRIEF | {"audio": {}}, 400, "audio: This field is not supported"),
        (CHAT, BRIEF | {"typical_p": 0.5}, 400, "typical_p: This field is not supported"),
        (CHAT, BRIEF | {"min_tokens": 2**31}, 400, "min_tokens is"),
        (CHAT, BRIEF | strictly({"uniqueItems": True}), 400, "This response_format cannot"),
        (CHAT, BRIEF | strictly(chain_of_refs(3000)), 400, "nested too deeply"),
        (CHAT, BRIEF | {"top_logprobs": 2}, 400, "needs logprobs"),
        (CHAT, BRIEF | {"chat_template": "{{ messages }}"}, 400, "chat_template: This field"),
        (CHAT, BRIEF | {"chat_template_kwargs": {"chat_template": "a"}}, 400, "cannot set chat_t"),
        (CHAT, BRIEF | {"chat_template_kwargs": {"draft": "a"}}, 400, "cannot set draft"),
        (CHAT, BRIEF | {"tool_choice": "required"}, 400, "tool_choice"),
        (CHAT, BRIEF | {"logit_bias": {"999": 1}}, 400, "logit_bias holds"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "file"}]}]}, 400, "0.type"),
        (CHAT, {"messages": [{"role": "user", "content": "\ud800"}]}, 400, "not valid Unicode"),
        (CHAT, {"messages": [{"role": "user", "content": "a" * 1024}]}, 400, "prompt is too long"),
        (CHAT, {"messages": [{"role": "user", "content": "a" * 5000}]}, 400, "prompt is too long"),
        (CHAT, {"messages": [{"role": "user", "content": "a" * 10**6}]}, 400, "1000000 characters"),
        (TEXT, {"prompt": [320]}, 400, "id 320"),
        (TEXT, {"prompt": ""}, 400, "empty"),
        (TEXT, {"prompt": "a", "suffix": "b"}, 400, "suffix"),
        (TEXT, {"prompt": "a", "response_format": {"type": "xml"}}, 400, "response_format.type"),
        (EMBED, {"input": "a" * 1025}, 400, "prompt is too long"),
        (EMBED, {"input": "a", "dimensions": 17}, 400, "dimensions is 17"),
        (EMBED, {"input": [""]}, 400, "empty"),
        (CHAT, BRIEF | {"temprature": 0}, 400, "Is it temperature?"),
        (CHAT, BRIEF | {"guided_json": {"type": "object"}}, 400, "guided_json: This field"),
        (CHAT, BRIEF | dict.fromkeys(map(str, range(201)), 1), 400, "200 unknown fields"),
        (RESPONSES, {}, 400, "input: It is empty"),
        (RESPONSES, INPUT | {"max_tokens": 1}, 400, "max_tokens: This field"),
        (RESPONSES, INPUT | {"background": True}, 400, "background: This field"),
        (RESPONSES, INPUT | {"conversation": "c"}, 400, "conversation: This field"),
        (RESPONSES, INPUT | {"tools": [{"type": "mcp"}]}, 400, "tools.0.type: Input tag 'mcp'"),
        (RESPONSES, INPUT | {"tools": [{"type": "web_search"}]}, 400, "tools.0.type: This server"),
        (RESPONSES, INPUT | {"tools": [{"type": "function"}]}, 400, "tools.0.name: Field required"),
        (RESPONSES, INPUT | {"tool_choice": {"type": "function", "name": "f"}}, 400, "tool_choice"),
        (RESPONSES, {"input": [{"role": "user", "content": 1}]}, 400, "input.0.content:"),
        (RESPONSES, {"input": [{"id": "msg_1"}]}, 400, "input.0.id: No stored"),
        (RESPONSES, {"input": [user({"type": "input_file"})]}, 400, "input.0.content.0.type"),
        (RESPONSES, {"input": "\ud800"}, 400, "input: "),
        (RESPONSES, {"input": "a" * 2000, "truncation": "auto"}, 400, 'truncation "auto" is not'),
        (RESPONSES, INPUT | {"text": {"format": UNIQUE}}, 400, "This text.format cannot"),
        (RERANK, {"query": "a"}, 400, "documents: Field required"),
        (RERANK, RANKED | {"documents": [{"image": "a"}]}, 400, "documents.0.text"),
        (RERANK, RANKED | {"documents": ["a"] * 2049}, 400, "at most 2048"),
        (RERANK, RANKED | {"documents": ["a", "a" * 1000]}, 400, "with document 1"),
        (RERANK, RANKED | {"rank_fields": ["title"]}, 400, "rank_fields: This field"),
        (RERANK, RANKED, 400, "cannot rerank"),
        ("/v1/models/other", None, 404, "Only tiny"),
        ("/../pyproject.toml", None, 404, "Not Found"),
        (CHAT, None, 405, "Method Not Allowed"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_bad_request_gets_an_error_in_openais_shape(server, path, body, status, message):
    found, text = ask(server[0], path, body)
    error = json.loads(text)["error"]
    assert found == status and message in error["message"]
    assert error.keys() == {"message", "type", "param", "code"}


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"{", "not valid JSON"),
        ({"messages": HELLO}, "max_tokens: Field required"),
        (BRIEF | {"messages": [{"role": "tool", "content": ""}]}, "messages.0.role"),
        (BRIEF | {"messages": [user({"type": "document"})]}, "messages.0.content.0.type"),
        (BRIEF | {"messages": [user({"type": "image", "source": {"type": "url"}})]}, "0.source."),
        (BRIEF | {"messages": [user({"type": "thinking"})]}, "Only the assistant"),
        (BRIEF | {"tools": [{"type": "web_search_20250305", "name": "s"}]}, "tools.0."),
        (BRIEF | {"tool_choice": {"type": "any"}}, "tool_choice"),
        (BRIEF | {"stop": ["a"]}, "stop: This field"),
        (BRIEF | {"mcp_servers": [{}]}, "mcp_servers: This field"),
        (BRIEF | {"context_management": {"edits": [{"type": "compact_1"}]}}, "edits.0.type"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_bad_message_gets_an_error_in_anthropics_shape(server, body, message):
    status, text = ask(server[0], MESSAGES, body)
    said = json.loads(text)
    assert (status, said["type"], said["error"]["type"]) == (400, "error", "invalid_request_error")
    assert message in said["error"]["message"]


def test_a_field_that_is_added_later_is_accepted(server):
    later = {"service_tier": "flex", "cache_control": {}, "metadata": {"a": 1}, "carbon_budget": 1}
    said = [
        user({"type": "text", "text": "a", "cache_control": {}, "provenance": "b"}) | {"id": "c"}
    ]
    chat = BRIEF | {"messages": said}
    for path, body in {CHAT: chat, MESSAGES: chat, RESPONSES: INPUT | {"input": said}}.items():
        assert ask(server[0], path, body | later)[0] == 200


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES, f"{MESSAGES}/count_tokens", RERANK])
def test_a_large_body_is_refused_unread(server, path):
    assert ask(server[0], path, b"", **{"Content-Length": str(2**40)})[0] == 413
    connection = http.client.HTTPConnection(server[0].split("/")[2])
    connection.request("POST", path, iter([b" " * 2**20] * 5))
    assert connection.getresponse().status == 413


VALUES = st.recursive(
    st.sampled_from([None, True, 0, -1, 2, 10**30, 0.5, 1e300, "", "a", "object", "text"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["type", "5", "properties", "required", "a"]), inner)
    ),
    max_leaves=4,
)


@settings(max_examples=150)
@given(st.sampled_from(sorted(ChatBody.model_fields | CompletionBody.model_fields)), VALUES)
def test_no_value_of_any_field_is_the_servers_fault(server, field, value):
    tool = {"type": "function", "function": {"name": "f", "parameters": value}}
    for path, body in (
        (CHAT, BRIEF | {field: value}),
        (CHAT, BRIEF | {"tools": [tool], "tool_choice": "required"}),
        (TEXT, {"prompt": "a", "max_tokens": 2, field: value}),
    ):
        if not field.startswith("max_"):
            assert ask(server[0], path, body)[0] in (200, 400)


def test_foreign_sites_and_wrong_keys_are_refused():
    own = {"api_key": "k", "hosts": ["box.test"], "origins": ["http://app.test"]}
    with serving(shared_model("llama"), **own) as (address, _):

        def status(path="/v1/models", **headers):
            return ask(address, path, **{"Authorization": "Bearer k"} | headers)[0]

        assert status() == status(Host="[::1]:1") == status(Host="box.test:80") == 200
        assert status(Origin=address) == status(Origin="http://app.test") == 200
        assert status(Host="other.test") == status("/", Host="localhost.other.test") == 403
        assert status(Origin="null") == status(Origin="http://127.0.0.1:1") == 403
        for path, expected in {"/": 200, "/health": 200, "/metrics": 401, "/web.json": 401}.items():
            assert status(path, Authorization="Bearer é") == expected
        response = send(address, "/health", Origin="http://app.test").getresponse()
        assert response.headers["Access-Control-Allow-Origin"] == "http://app.test"


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_is_refused_and_clients_that_leave_free_it(server, stream):
    address, scheduler = server[0], server[1].targets["tiny"].runner.scheduler
    with saying("a" * 900, pause=0.02):
        clients = [send(address, CHAT, LONG | {"stream": stream}) for _ in range(4)]
        until(lambda: len(scheduler.requests()) == 4 and scheduler.running() == 2)
        assert ask(address, CHAT, BRIEF)[0] == 429
        assert "keras_llm_rows_waiting 2.0" in ask(address, "/metrics")[1]
        rows = scheduler.requests()
        for client in clients:
            client.close()
        until(lambda: all(row.removed for row in rows))
        made = [len(row.events) for row in rows]
        until(lambda: not scheduler.requests())
    assert max(made) < 450 and all(len(r.events) <= n + 1 for r, n in zip(rows, made, strict=True))


def test_what_the_budget_can_never_hold_is_refused_with_the_figures():
    model = fresh_model("llama", kv_cache_memory="48KiB")
    with serving(model, context=128) as (address, _):
        for body in (
            {"prompt": [5] * 140},
            {"prompt": "a" * 140},
            {"prompt": [5], "max_tokens": 140},
        ):
            status, said = ask(address, TEXT, body)
            assert status == 400 and "is 48.00 KiB, which holds 128 tokens" in said
            assert "context_length_exceeded" in said
        reply = json.loads(ask(address, CHAT, {"messages": HELLO, "ignore_eos": True})[1])
        assert reply["usage"]["total_tokens"] == 128
        assert "keras_llm_kv_cache_budget_bytes 49152.0" in ask(address, "/metrics")[1]


def test_a_client_that_does_not_read_stalls_nobody(server):
    address, scheduler = server[0], server[1].targets["tiny"].runner.scheduler
    slow = send(
        address, CHAT, LONG | {"stream": True, "n": 4, "logprobs": True, "top_logprobs": 20}
    )
    slow.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
    until(scheduler.requests)
    until(lambda: not scheduler.requests())
    assert ask(address, CHAT, BRIEF)[0] == 200
    assert slow.getresponse().read().endswith(b"data: [DONE]\n\n")


def test_a_stream_ends_when_a_python_caller_ran_all_its_steps(server):
    address, runner = server[0], server[1].targets["tiny"].runner
    with mock.patch.object(runner._has_work, "set"):  # the server's thread is slow to wake
        response = send(address, CHAT, BRIEF | {"stream": True}).getresponse()
    while runner.scheduler.requests():
        runner.generator.step()
    runner._has_work.set()
    assert response.read().endswith(b"data: [DONE]\n\n")


@pytest.mark.parametrize("error", [MemoryError, ValueError])
def test_a_step_that_fails_is_an_error_and_the_server_goes_on(server, error):
    with mock.patch.object(Engine, "decode", side_effect=error):
        assert ask(server[0], CHAT, LONG)[0] == 500
        last = ask(server[0], CHAT, LONG | {"stream": True})[1].split("data: ")[-1]
    assert json.loads(last)["error"]["type"] == "server_error"
    assert ask(server[0], CHAT, BRIEF | {"tools": TOOLS})[0] == 200


@pytest.mark.slow
def test_without_the_extra_the_command_names_it():
    result = run("-c", f"{BLOCK.format(['uvicorn'])}\nimport keras_llm.__main__", "serve", "a")
    assert result.returncode == 1 and "keras-llm[serve]" in result.stderr


@pytest.mark.slow
@pytest.mark.only_on("jax", "torch")
@pytest.mark.further
def test_the_command_is_ready_when_it_says_so_and_drains(tmp_path):
    shared_model("llama").save_pretrained(tmp_path / "나의 model")
    command = [sys.executable, "-m", "keras_llm", "serve", tmp_path / "나의 model", "--port", "0"]
    command += ["--slots", "2", "--draft", "ngram"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ) as server:
        try:
            address = server.stdout.readline().strip()
            assert json.loads(ask(address, "/v1/models")[1])["data"][0]["id"] == "나의 model"
            taken = run(*command[1:6], address.split(":")[2].strip("/"))
            assert taken.returncode == 1 and "Give another --port" in taken.stderr
            response = send(address, CHAT, LONG | {"max_tokens": 200, "stream": True}).getresponse()
            server.send_signal(signal.SIGTERM)
            assert response.read().endswith(b'"length"}]}\n\ndata: [DONE]\n\n')
            assert server.wait(60) == 0
        finally:
            server.kill()
