"""The manual builds, and its examples work."""

import doctest
import inspect
import re
import shlex
import shutil
from pathlib import Path
from unittest import mock

import keras
import pytest
import typer

import keras_llm
from helpers import PROSE, run
from keras_llm.cli import app
from keras_llm.export.page import LIBRARIES
from keras_llm.families import FAMILIES
from llama_cpp import SIZES

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "converters/README.md", *sorted(ROOT.glob("docs/*.md"))]
LONG_PAGES = ("export", "first-job", "generation", "heads", "preferences", "saving")


def blocks(language, *pages):
    text = "\n".join(page.read_text(encoding="utf-8") for page in pages)
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def on_its_backend(page):
    backend = "jax" if page.name == "devices.md" else "torch"
    marks = [pytest.mark.only_on(backend), *[pytest.mark.thorough] * (page.stem in LONG_PAGES)]
    return pytest.param(page, id=page.name, marks=marks)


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
    names = keras_llm.__all__ + keras_llm.layers.__all__ + keras_llm.interpret.__all__
    assert [name for name in names if name not in built] == []


def public_functions():
    found = [getattr(keras_llm, name) for name in keras_llm.__all__]
    found += [getattr(keras_llm.interpret, name) for name in keras_llm.interpret.__all__]
    kinds = keras_llm.CausalLM, keras_llm.Classifier, keras_llm.Embedder, keras_llm.Tokenizer
    kinds += keras_llm.interpret.Heatmap, keras_llm.interpret.Steering
    found += [getattr(kind, name) for kind in kinds for name in dir(kind) if name[0] != "_"]
    ours = (f for f in found if inspect.isroutine(f) and "keras_llm" in str(f.__module__))
    of_keras = set(dir(keras.Model)) - {"quantize", "count_params", "save"}
    of_keras |= {"save_assets", "load_assets", "class_for", "current_edits", "follow_edits"}
    of_keras |= {"forget_compiled"}
    own = (f for f in ours if f.__name__ not in of_keras and f.__qualname__ != "DecoderModel.save")
    return {f.__qualname__: f for f in own if f.__qualname__ != "Task.count_params"}


@pytest.fixture(scope="module")
def examples_files(tmp_path_factory):
    folder, tokenizer = (
        tmp_path_factory.mktemp("examples"),
        keras_llm.train_tokenizer([PROSE], vocab_size=300),
    )
    model = keras_llm.Llama(**SIZES | {"vocab_size": 300}, tokenizer=tokenizer)
    model.save_pretrained(folder / "source")
    model.enable_lora(2)
    model.save_adapter(folder / "adapter")
    return folder


@pytest.mark.slow
@pytest.mark.only_on("torch")
@pytest.mark.parametrize("name", sorted(public_functions()))
def test_a_docstring_has_the_arguments_the_result_and_an_example_that_runs(
    name, tmp_path, monkeypatch, examples_files
):
    text, signature = inspect.getdoc(f := public_functions()[name]), inspect.signature(f)
    named = (p.name for p in signature.parameters.values() if p.kind != p.VAR_KEYWORD)
    assert [n for n in named if n != "self" and not re.search(rf"\b{n}[:`]", text)] == []
    assert ("Returns:" in text) == (signature.return_annotation not in (None, "None"))

    monkeypatch.chdir(tmp_path)
    shutil.copytree(examples_files, tmp_path, dirs_exist_ok=True)
    given = {"keras": keras, "keras_llm": keras_llm, "source": "source"}
    given["model"] = keras_llm.from_pretrained("source")
    example = doctest.DocTestParser().get_doctest(text, given, name, None, 0)
    with mock.patch.dict(FAMILIES):
        failed, tried = doctest.DocTestRunner().run(example)
    assert tried and not failed
