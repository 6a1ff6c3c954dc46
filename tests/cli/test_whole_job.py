"""The job that the manual opens with, by its own commands, on published weights."""

import doctest
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from helpers import published

PAGE = Path(__file__).parents[2] / "docs/first-job.md"
SOURCE = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.mark.slow
@pytest.mark.only_on("torch")  # Torch needs no minute to compile
@pytest.mark.thorough
def test_choose_look_tune_quantize_serve_and_ask(command, capsys, tmp_path, monkeypatch):
    published(SOURCE)
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"^```(\w+)\n(.*?)^```", PAGE.read_text(encoding="utf-8"), re.M | re.S)
    (*steps, (_, serve), (_, session)), said = blocks, ""
    for language, text in steps:
        if language == "python":
            exec(text, {})
            said += capsys.readouterr().out
        for line in text.splitlines() if language == "sh" else ():
            code, output, notes = command(*shlex.split(line)[1:])
            assert code == 0, notes
            said += output + notes
    assert re.search(f"{SOURCE} +yes", said)
    assert re.search(r"^ +29 .* Paris$", said, re.M) and not re.search(r"^ +9 .*Paris", said, re.M)
    assert "Wrote tuned.gguf" in said and Path("mmproj-tuned.gguf").exists()

    arguments = [sys.executable, "-m", "keras_llm", *shlex.split(serve)[1:], "--port", "0"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as server:
        try:
            session = session.replace("http://127.0.0.1:8000/", server.stdout.readline().strip())
            # The same question of the other pet shows that the picture decides.
            other = session.replace("new.png", "2.png").replace("Brindle", "Quillon")
            example = doctest.DocTestParser().get_doctest(session + other, {}, PAGE.name, None, 0)
            failed, tried = doctest.DocTestRunner().run(example)
        finally:
            server.kill()
    assert tried and not failed
    shutil.rmtree(tmp_path)
