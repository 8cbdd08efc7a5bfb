"""Writes settings.md and api.md from the code: python docs/make_reference.py"""

import dataclasses
import functools
import importlib
import inspect
import re
import typing
from pathlib import Path

from fastrl import parts
from fastrl._base.overridable import overridable_property
from fastrl.algorithms.catalog import ALGORITHMS
from fastrl.training.agent import Agent
from fastrl.training.fields import fields_of
from fastrl.training.settings import RunSettings

PUBLIC_MODULES = (
    "fastrl",
    "fastrl.arrays",
    "fastrl.arrays.batching",
    "fastrl.arrays.integers",
    "fastrl.arrays.shapes",
    "fastrl.envs.wrappers",
    "fastrl.parts",
    "fastrl.rewards",
    "fastrl.integrations.sb3",
)
NOTICE = "<!-- Written by make_reference.py. Edit the docstrings and the settings' help instead. -->"
_SPECIAL = ("__call__", "__len__")
_HOOKS = ("build", "iterate", "tasks")  # An algorithm's own business, and no promise.
_MADE_BY_FASTRL = (parts.Batch, parts.Network)


class Entry(typing.NamedTuple):
    name: str
    signature: str
    about: str
    members: tuple = ()


def _signature(function):
    """Without annotations, whose spelling is no promise."""
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name not in ("self", "cls")]
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def _about(thing):
    text = inspect.cleandoc(thing.__doc__ or "")
    return "" if re.match(r"\w+\(.*\)$", text) else text  # A dataclass makes one up.


def _members(kind, skipped=()):
    found = {}
    for owner in reversed(kind.__mro__):
        if owner.__module__.startswith("fastrl") and owner not in skipped:
            found |= vars(owner)
    for name, member in found.items():
        member = getattr(member, "__func__", member)
        if (name.startswith("_") and name not in _SPECIAL) or any(name in vars(owner) for owner in skipped):
            continue
        if issubclass(kind, Agent) and name in _HOOKS:
            continue
        if isinstance(member, property | functools.cached_property | overridable_property):
            yield Entry(name, "", _about(member))
        elif inspect.isfunction(member):
            yield Entry(name, _signature(member), _about(member))


def _entry(name, thing):
    if not callable(thing):
        return Entry(name, "", _about(type(thing)))
    if inspect.isclass(thing) and issubclass(thing, RunSettings):  # settings.md has the fields.
        return Entry(name, "", _about(thing))
    if not inspect.isclass(thing):
        return Entry(name, _signature(thing), _about(thing))
    if issubclass(thing, Agent) and thing is not Agent:
        return Entry(name, "(env, ...)", _about(thing), tuple(_members(thing, [Agent])))
    has_arguments = inspect.isfunction(thing.__init__) and thing not in _MADE_BY_FASTRL
    return Entry(name, _signature(thing.__init__) if has_arguments else "", _about(thing), tuple(_members(thing)))


def entries():
    """Each public function and class once, under the shortest of its names."""
    seen = {Agent: "Every algorithm"}
    yield _entry("Agent", Agent)
    for module in map(importlib.import_module, PUBLIC_MODULES):
        for name in module.__all__:
            thing, path = getattr(module, name), f"{module.__name__}.{name}"
            if not inspect.ismodule(thing):
                first = seen.setdefault(thing, path)
                yield _entry(path, thing) if first == path else Entry(path, "", f"The same as `{first}`.")


def api_page():
    lines = ["# API reference", NOTICE, "These names are public, and later releases keep them working. No others are."]
    for entry in entries():
        title = "Every algorithm" if entry.name == "Agent" else entry.name
        call = f"`{entry.name.rpartition('.')[2]}{entry.signature}`".replace("`Agent(", "`ALGORITHM(")
        rows = [f"- `{each.name}{each.signature}` {' '.join(each.about.split())}".rstrip() for each in entry.members]
        lines += [f"## {title}", call if entry.signature else "", entry.about, "\n".join(rows)]
    return "\n\n".join(filter(None, lines)) + "\n"


def _settings_table(names):
    """One row for each meaning of a setting, with the algorithms that have each default."""
    meanings = {}
    for algorithm in ALGORITHMS.values():
        for field in fields_of(algorithm.settings_class):
            if field.name in names:
                defaults = meanings.setdefault((field.name, field.metadata["help"]), {})
                defaults.setdefault(repr(field.default), []).append(algorithm.__name__)
    rows = ["| Setting | Meaning | Default |", "|---|---|---|"]
    for (name, about), defaults in sorted(meanings.items()):
        usual, *others = sorted(defaults, key=lambda default: -len(defaults[default]))
        everyone = sum(map(len, defaults.values())) == len(ALGORITHMS)
        cells = [f"`{usual}`" + ("" if everyone else f" in {', '.join(defaults[usual])}")]
        cells += [f"`{default}` in {', '.join(defaults[default])}" for default in others]
        meaning = about.replace("|", r"\|")
        rows.append(f"| `{name}` | {meaning} | {'; '.join(cells)} |")
    return "\n".join(rows)


def settings_page():
    shared = {field.name for field in dataclasses.fields(RunSettings)}
    names = {field.name for each in ALGORITHMS.values() for field in fields_of(each.settings_class)}
    about = (
        "Each is a keyword argument of the agent, a flag of `fastrl train` (`--total-steps`) and a key of a config\n"
        "file. A [preset](training.md#settings) replaces some defaults. `fastrl train ALGORITHM --help` lists one\n"
        "algorithm's, and `vars(agent.settings)` gives those of an agent."
    )
    parts = ["## Common settings", _settings_table(shared), "## Further settings", _settings_table(names - shared)]
    return "\n\n".join(["# Settings reference", NOTICE, about, *parts]) + "\n"


PAGES = {"api.md": api_page, "settings.md": settings_page}

if __name__ == "__main__":
    for file, page in PAGES.items():
        Path(__file__).with_name(file).write_text(page(), encoding="utf-8")
