"""`keras-llm doctor` passes a sound device, and names what is wrong with another."""

import json
from unittest import mock

import pytest
from typer.testing import CliRunner

from helpers import T4, pretending
from keras_llm.backends import backend
from keras_llm.cli import app


def doctor(*arguments):
    with mock.patch.dict("os.environ"):
        result = CliRunner().invoke(app, ["doctor", "--family", "qwen3", "--json", *arguments])
    return result.exit_code, json.loads(result.stdout)


def test_a_cpu_passes():
    code, report = doctor()
    assert (code, report["passed"], report["device"]["kind"]) == (0, True, "cpu")
    assert [each["check"] for each in report["checks"]] == ["generation", "quantized", "training"]
    assert report["versions"].keys() >= {"keras", "keras_llm", "python"}


@pytest.mark.only_on("torch")
@pytest.mark.slow
@pytest.mark.thorough
def test_another_device_is_held_to_the_cpu():
    with pretending(T4):
        code, report = doctor()
    checks = {each["check"] for each in report["checks"]}
    assert code == 0 and {"logits", "training", "16-bit training"} < checks


@pytest.mark.only_on("torch")
@pytest.mark.parametrize(
    ("method", "fault", "failing"),
    [
        # An unwritten pool may hold anything, even an earlier run's right values.
        ("put", lambda array, indices, new: array.zero_(), {"generation", "quantized"}),
        ("multiply_quantized", lambda *_: 1 / 0, {"quantized"}),
    ],
)
def test_a_fault_is_named(method, fault, failing):
    with mock.patch.object(backend, method, fault):
        code, report = doctor()
    assert (code, report["passed"]) == (1, False)
    assert {each["check"] for each in report["checks"] if not each["passed"]} == failing
