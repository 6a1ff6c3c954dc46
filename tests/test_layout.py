"""The order of the packages, as pyproject.toml has it, and what they may read of each other."""

import ast
from collections import defaultdict
from pathlib import Path

import pytest

from helpers import run

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.once


def test_imports_keep_their_order_and_form_no_circle():
    script = "from importlinter.cli import lint_imports; exit(lint_imports(no_cache=True))"
    result = run("-c", script, cwd=ROOT)
    assert result.returncode == 0, result.stdout + result.stderr


def test_no_package_reads_anothers_private_names():
    defined, read = defaultdict(set), []
    for file in (ROOT / "keras_llm").rglob("*.py"):
        package = file.relative_to(ROOT).parts[1]
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                defined[node.name].add(package)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                defined[node.id].add(package)
            elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                defined[node.attr].add(package)
            elif isinstance(node, ast.Attribute | ast.alias):
                read.append((getattr(node, "attr", None) or node.name, package))
    private = {(name, package) for name, package in read if name[0] == "_" != name[1:2]}
    assert {
        (n, package) for n, package in private if defined[n] and package not in defined[n]
    } == set()
