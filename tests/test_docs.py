"""The manual builds, and its examples work."""

import re
import shlex
import shutil
from pathlib import Path
from unittest import mock

import pytest
import typer

import keras_llm
from helpers import run
from keras_llm.cli import app
from keras_llm.export.page import LIBRARIES
from keras_llm.families import FAMILIES

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "converters/README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language, *pages):
    text = "\n".join(page.read_text(encoding="utf-8") for page in pages)
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def on_its_backend(page):
    backend = "jax" if page.name == "devices.md" else "torch"
    return pytest.param(page, id=page.name, marks=pytest.mark.only_on(backend))


@pytest.mark.slow
@pytest.mark.parametrize("page", [on_its_backend(p) for p in PAGES if blocks("python", p)])
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(FAMILIES):  # one page adds a family
        exec(compile("\n".join(blocks("python", page)), page.name, "exec"), {})
    shutil.rmtree(tmp_path)  # some save whole models


@pytest.mark.once
def test_the_commands_parse():
    commands = typer.main.get_command(app).commands
    lines = re.findall(r"(?:^keras-llm|-m keras_llm) (.*)", "".join(blocks("sh", *PAGES)), re.M)
    for name, *arguments in (shlex.split(line, comments=True) for line in lines):
        commands[name].make_context(name, arguments)
    assert {line.split()[0] for line in lines} == set(commands)


@pytest.mark.once
def test_excerpts_and_versions_match_the_source():
    files = [*ROOT.glob("keras_llm/**/*.py"), ROOT / "tests/outside_families.py"]
    source = "".join(file.read_text(encoding="utf-8") for file in files)
    assert [excerpt for excerpt in blocks("py", *PAGES) if excerpt not in source] == []
    for package, (version, _) in LIBRARIES.items():
        assert f"{package}@{version}" in "".join(blocks("sh", *PAGES))


@pytest.mark.once
@pytest.mark.slow
def test_the_manual_builds_and_has_every_public_name(tmp_path):
    result = run("-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path, cwd=ROOT)
    assert result.returncode == 0, result.stderr
    built = "".join((tmp_path / page / "index.html").read_text() for page in ("api", "models"))
    assert [
        name for name in keras_llm.__all__ + keras_llm.layers.__all__ if name not in built
    ] == []
