"""The public names, signatures, settings and flags are promises.

After adding one on purpose, run `python -m tests.product.test_api`. It only adds lines to public_api.txt;
where a signature has gained an optional argument, take out its old line by hand.
"""

import ast
import dataclasses
from importlib.util import find_spec
from pathlib import Path

import click
import pytest

import fastrl
from docs import make_reference
from fastrl.algorithms.catalog import ALGORITHMS
from fastrl.algorithms.core.settings import arguments_of
from fastrl.cli.commands import commands

PINNED = Path(__file__).with_name("public_api.txt")
pytestmark = pytest.mark.skipif(not find_spec("stable_baselines3"), reason="needs the sb3 extra")


def promises():
    for entry in make_reference.entries():
        yield entry.name + entry.signature
        yield from (f"{entry.name}.{member.name}{member.signature}" for member in entry.members)
    for kind in (fastrl.Evaluation, fastrl.Episode):
        yield from (f"fastrl.{kind.__name__}.{field.name}" for field in dataclasses.fields(kind))
    for name, algorithm in ALGORITHMS.items():
        yield from (f"{name} has {field.name}" for field in arguments_of(algorithm._settings_class))
    for name, command in commands.commands.items():
        if isinstance(command, click.Group):  # Its algorithms differ only in their settings, which come last.
            command = command.commands["es"]
        own = command.params[: -len(arguments_of(fastrl.ES._settings_class))] if name == "train" else command.params
        yield from (f"fastrl {name} {flag}" for each in own for flag in (*each.opts, *each.secondary_opts))
        yield f"fastrl {name}"


def pinned():
    return set(PINNED.read_text(encoding="utf-8").splitlines())


def test_no_promise_is_broken():
    assert sorted(pinned() - set(promises())) == []


def test_nothing_is_public_by_accident():
    assert sorted(set(promises()) - pinned()) == []


def test_type_checkers_see_the_lazy_names():
    stub = ast.parse(Path(fastrl.__file__).with_suffix(".pyi").read_text())
    imports = [node for node in stub.body if isinstance(node, ast.ImportFrom)]
    assert {name.asname: node.module for node in imports for name in node.names} == {
        name: f"fastrl.{home}" for name, home in fastrl._HOMES.items()
    }


@pytest.mark.parametrize("name", make_reference.PAGES)
def test_the_reference_is_up_to_date(name):
    written = Path(make_reference.__file__).with_name(name).read_text(encoding="utf-8")
    assert written == make_reference.PAGES[name](), "run python docs/make_reference.py"


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in sorted(pinned().union(promises()))), encoding="utf-8")
