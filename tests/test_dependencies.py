"""What the source imports against what pyproject.toml declares."""

import ast
import re
import sys
import tomllib
from pathlib import Path

import fastrl

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
EXTRAS = [line for name, lines in PROJECT["optional-dependencies"].items() for line in lines if name != "dev"]
DECLARED = {re.match(r"[\w-]+", line)[0].replace("-", "_"): line for line in PROJECT["dependencies"] + EXTRAS}


def imported():
    for file in Path(fastrl.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module.partition(".")[0]


def test_every_import_is_declared():
    # IPython is imported only where it is already running.
    assert set(imported()) - sys.stdlib_module_names - DECLARED.keys() - {"fastrl"} == {"IPython"}


def test_libraries_whose_internals_we_use_have_an_upper_bound():
    assert [name for name in ("numba", "llvmlite", "ray", "mujoco") if "<" not in DECLARED[name]] == []
