"""The public names, signatures, settings and flags are promises.

After adding one on purpose, run `python -m tests.promises.test_api`. It adds lines to public_api.txt, and none is
ever taken out: a signature that has only gained optional arguments still keeps its older lines' promise.
"""

import contextlib
import dataclasses
import re
import sys
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest

import fastrl
from docs import make_reference
from fastrl import parts
from fastrl.cli import tune
from fastrl.cli.commands import commands
from tests.promises.algorithms import COMMANDS, TRAIN_COMMANDS, default_agent, flags_of
from tests.promises.signatures import extends

PINNED = Path(__file__).with_name("public_api.txt")


@contextlib.contextmanager
def importable_integration():
    """Only our own signatures are read, so empty base classes serve where Stable-Baselines3 is not installed."""
    if find_spec("stable_baselines3"):
        yield
        return
    library = mock.MagicMock(VecEnv=type("VecEnv", (), {}))
    library.buffers.ReplayBuffer = type("ReplayBuffer", (), {})
    files = list(Path(fastrl.integrations.__file__).parent.glob("sb3*.py"))
    sources = "".join(file.read_text(encoding="utf-8") for file in files)
    with pytest.MonkeyPatch.context() as patch:
        for name in ("torch", *re.findall(r"from (stable_baselines3[\w.]*) import", sources)):
            patch.setitem(sys.modules, name, library)
        try:
            yield
        finally:
            for file in files:
                sys.modules.pop(f"fastrl.integrations.{file.stem}", None)
                vars(fastrl.integrations).pop(file.stem, None)


def python_promises():
    with importable_integration():
        entries = list(make_reference.entries())
    for entry in entries:
        yield entry.name + entry.signature
        yield from (f"{entry.name}.{member.name}{member.signature}" for member in entry.members)
    for kind in (fastrl.Evaluation, fastrl.TeamEvaluation, fastrl.MatchEvaluation, fastrl.Episode, fastrl.LossTerm):
        yield from (f"fastrl.{kind.__name__}.{field.name}" for field in dataclasses.fields(kind))
    for kind in (parts.ContinuousSettings, parts.DiscreteSettings):
        yield from (f"fastrl.parts.{kind.__name__}.{field.name}" for field in dataclasses.fields(kind))


def command_promises():
    """The options of `fastrl train ALGORITHM` are some that all algorithms share, and one for each setting."""
    with default_agent("PPO") as agent:
        settings = vars(agent.settings)
    shared = [each for each in TRAIN_COMMANDS["ppo"].params if each.name not in settings]
    shared_names = {each.name for each in shared}
    for name, command in TRAIN_COMMANDS.items():
        yield from (f"{name} has {each.name}" for each in command.params if each.name not in shared_names)
    tuning = tune._command_of(fastrl.PPO).params
    yield from (f"fastrl tune {flag}" for flag in flags_of(each for each in tuning if each.name not in settings))
    yield from (f"fastrl {flag}" for flag in flags_of(commands.params))
    for name, command in COMMANDS.items():
        yield f"fastrl {name}"
        own = shared if name == "train" else [each for each in command.params if not getattr(each, "hidden", False)]
        yield from (f"fastrl {name} {flag}" for flag in flags_of(own))


def promises():
    return {*python_promises(), *command_promises()}


def pinned():
    return set(PINNED.read_text(encoding="utf-8").splitlines())


def name_and_signature(line):
    name, bracket, rest = line.partition("(")
    return name, bracket + rest


def broken(lines, current):
    signatures = dict(map(name_and_signature, current))
    # The reference lists what every algorithm has only once.
    algorithms = [name for name, signature in signatures.items() if signature == "(env, ...)"]
    for name, signature in list(signatures.items()):
        if name.startswith("Agent."):
            for algorithm in algorithms:
                signatures.setdefault(algorithm + name.removeprefix("Agent"), signature)

    def is_kept(name, signature):
        return name in signatures and extends(signatures[name], signature)

    return sorted(line for line in lines if not is_kept(*name_and_signature(line)))


def test_no_promise_is_broken():
    assert broken(pinned(), promises()) == []


def test_nothing_is_public_by_accident():
    assert sorted(promises() - pinned()) == []


@pytest.mark.parametrize(
    ("now", "kept"),
    [
        ("f(a, b=1, *, c=2, **rest)", True),
        ("f(a, b=1, d=0, *, e=None, c=2, **others)", True),
        ("f(a=0, b=1, c=2, **rest)", True),
        ("g(a, b=1, *, c=2, **rest)", False),
        ("f", False),
        ("f(x, b=1, *, c=2, **rest)", False),
        ("f(a, /, b=1, *, c=2, **rest)", False),
        ("f(a, d=0, b=1, *, c=2, **rest)", False),
        ("f(a, *, b=1, c=2, **rest)", False),
        ("f(a, b, *, c=2, **rest)", False),
        ("f(a, b=1, *, c=3, **rest)", False),
        ("f(a, b=1, *, c=2, d, **rest)", False),
        ("f(a, b=1, **rest)", False),
        ("f(a, b=1, *, c=2)", False),
    ],
)
def test_a_signature_may_gain_only_optional_arguments(now, kept):
    assert (broken(["f(a, b=1, *, c=2, **rest)"], [now]) == []) == kept


@pytest.mark.parametrize("name", make_reference.PAGES)
def test_the_reference_is_up_to_date(name):
    written = Path(make_reference.__file__).with_name(name).read_text(encoding="utf-8")
    with importable_integration():
        assert written == make_reference.PAGES[name](), "run python docs/make_reference.py"


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in sorted(pinned() | promises())), encoding="utf-8")
