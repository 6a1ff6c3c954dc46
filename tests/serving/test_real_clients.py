"""Agents and frameworks, each through a turn of a scripted model. `make clients` runs these."""

import contextlib
import json
import os
import subprocess
from pathlib import Path
from unittest import mock

import pytest
from scripted import FAITHFUL, saying, serving, speaking_model

import keras_llm
from keras_llm.serving.runner import Job
from keras_llm.serving.served import Served

FOLDER = Path(os.environ.get("CLIENTS", "")).absolute()
pytestmark = [
    pytest.mark.only_on("torch"),
    pytest.mark.skipif("CLIENTS" not in os.environ, reason="Run `make clients`."),
]
ANSWER, CONTEXT = "It rains in Seoul.", 65536
CODEX = """
model = "tiny"
model_provider = "local"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false

[model_providers.local]
name = "keras_llm"
base_url = "ADDRESS/v1"
env_key = "KERAS_LLM_API_KEY"
"""


@contextlib.contextmanager
def server(script, context=CONTEXT):
    """Yields its address, and each request that the model was given."""
    model, requests, made = speaking_model(CONTEXT), [], Job.__init__
    model.tokenizer.chat_template = FAITHFUL
    ranker = Served(keras_llm.Classifier(model.backbone, 1), "ranker")

    def noting(job, *given):
        made(job, *given)
        requests.extend(job.requests)

    with (
        mock.patch.object(Job, "__init__", noting),
        serving(model, context, others=[ranker], api_key="key") as (address, _),
        saying(script),
    ):
        yield address, requests


def calling(name, **arguments):
    call = json.dumps({"name": name, "arguments": arguments})
    said = f"<think>\nHm.\n</think>\n\nLet me see.\n<tool_call>\n{call}\n</tool_call>"
    return lambda prompt: ANSWER if "RAIN-IN-Seoul" in prompt else said


def run(home, *command, **environment):
    """With an empty home, and nothing of this process's environment."""
    (home / "work").mkdir(exist_ok=True)
    (home / "work/sky.txt").write_text("RAIN-IN-Seoul")
    environment |= {"HOME": str(home), "PATH": os.defpath, "LANGSMITH_TRACING": "false"}
    options = {
        "env": environment,
        "cwd": home / "work",
        "stdin": subprocess.DEVNULL,
        "timeout": 200,
    }
    result = subprocess.run(command, capture_output=True, text=True, **options)
    print(result.stdout, result.stderr)
    return result.stdout.strip()


def framework(home, client, address, question="Is it wet?"):
    script = Path(__file__).with_name("clients") / "agent.py"
    return run(home, FOLDER / "python/bin/python", script, client, address, question)


def codex(home, address, *arguments):
    (home / ".codex").mkdir(exist_ok=True)
    (home / ".codex/config.toml").write_text(CODEX.replace("ADDRESS", address))
    options = "--skip-git-repo-check", "--dangerously-bypass-approvals-and-sandbox"
    program = FOLDER / "node_modules/.bin/codex"
    return run(home, program, "exec", *options, *arguments, KERAS_LLM_API_KEY="key")


def claude_code(home, address, *arguments):
    (program,) = FOLDER.glob("node_modules/@anthropic-ai/claude-code-*/claude")
    own = {"ANTHROPIC_BASE_URL": address, "ANTHROPIC_API_KEY": "key", "ANTHROPIC_MODEL": "tiny"}
    own |= {"ANTHROPIC_DEFAULT_HAIKU_MODEL": "tiny", "DISABLE_AUTOUPDATER": "1"}
    return run(home, program, "-p", *arguments, CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC="1", **own)


def assert_read_once(first, second):
    assert second.reused >= len(first.text) - 1


@pytest.mark.parametrize("way", ["", "streamed"])
@pytest.mark.parametrize(
    "client",
    [
        "agents responses",
        "agents chat",
        "langchain chat",
        "langchain responses",
        "langchain messages",
    ],
)
def test_a_framework(client, way, tmp_path):
    with server(calling("weather", city="Seoul")) as (address, requests):
        assert framework(tmp_path, f"{client} {way}", address) == ANSWER
    first, second = requests
    if "chat" in client:  # there they send no reasoning back
        assert second.reused >= len(first.params.prompt)
    else:
        assert_read_once(first, second)


def test_anthropics_tool_runner_and_coheres_clients(tmp_path):
    with server(calling("weather", city="Seoul")) as (address, requests):
        assert framework(tmp_path, "anthropic", address) == ANSWER
        assert {framework(tmp_path, f"cohere {v}", address) for v in ("v1", "v2")} == {"[True]"}
    assert_read_once(*requests)


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
def test_langchain_knows_an_overflow(api, tmp_path):
    with server(ANSWER, context=100) as (address, _):
        said = framework(tmp_path, f"langchain {api} streamed", address, "a" * 200)
    assert said == "It knew the overflow."


def test_codex(tmp_path):
    with server(calling("exec_command", cmd="cat sky.txt")) as (address, requests):
        assert codex(tmp_path, address, "Is it wet?") == ANSWER
    assert_read_once(*requests)


def test_claude_code(tmp_path):
    with server(calling("Read", file_path=str(tmp_path / "work/sky.txt"))) as (address, requests):
        assert claude_code(tmp_path, address, "Is it wet?") == ANSWER
    assert_read_once(*requests)


@pytest.mark.parametrize("agent", [codex, claude_code])
def test_a_coding_agent_compacts_after_an_overflow_and_goes_on(agent, tmp_path):
    """The first reply is so long that the next question has no room."""
    again = ("resume", "--last") if agent is codex else ("--continue",)
    with server("x" * 3000) as (address, requests):
        agent(tmp_path, address, "Is it wet? " * 200)
        agent(tmp_path, address, *again, "And now?")
    context = len(requests[-1].text) - 1000
    again = ("-c", f"model_context_window={context}", *again) if agent is codex else again
    with server(ANSWER, context) as (address, requests):
        said = agent(tmp_path, address, *again, "And tomorrow?")
        assert ANSWER in (said, agent(tmp_path, address, *again, "Go on."))
