"""The setting `reward_sources`: built-in sources as data, and users' own as objects."""

import dataclasses
import json
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

from fastrl._base import checks
from fastrl._base.treefile import Tree
from fastrl.rewards.novelty import RND, Autoencoder
from fastrl.rewards.source import RewardSource, name_of

KINDS: dict[str, Any] = {"rnd": RND, "autoencoder": Autoencoder}
# What a file holds in place of a user's object. Its class is only ever shown, never looked up.
OWN = "own"
# How files spell None, which TOML lacks.
_NONE = "none"

Entry = Tree | RewardSource


def _listed(name: str, value: Any) -> Sequence[Any]:
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            example = '[{"kind": "rnd", "scale": 0.5}]'
            raise ValueError(f"{name} must be names or JSON such as {example}, got {reprlib.repr(value)}") from None
    elif isinstance(value, str):
        return [] if value.lower() == _NONE else [kind.strip() for kind in value.split(",") if kind.strip()]
    return () if value is None else value if isinstance(value, list | tuple) else [value]


def _built_in(entry: Mapping[str, Any]) -> RewardSource:
    kind = KINDS[checks.choice("kind of reward source", entry.get("kind"), KINDS)]
    known = [field.name for field in dataclasses.fields(kind)]
    options = {key: None if isinstance(value, str) and value == _NONE else value for key, value in entry.items()}
    del options["kind"]
    for key in options:
        if key not in known:
            raise TypeError(f"the reward source {entry['kind']} has no option {key!r}; {checks.suggestion(key, known)}")
    return kind(**options)


def _entry(name: str, value: Any) -> Entry:
    if isinstance(value, Mapping) and value.get("kind") == OWN:
        return {"kind": OWN, "name": str(value.get("name")), "class": str(value.get("class"))}
    if isinstance(value, str | Mapping):
        value = _built_in({"kind": value} if isinstance(value, str) else value)
    if not isinstance(value, RewardSource):
        raise TypeError(
            f"each of {name} must be an instance of fastrl.rewards.RewardSource, or the name or dict of a built-in one;"
            f" got {reprlib.repr(value)}"
        )
    kind = next((kind for kind, built_in in KINDS.items() if type(value) is built_in), None)
    return {"kind": kind, **dataclasses.asdict(value)} if kind else value  # type: ignore[call-overload]


def check_sources(name: str, value: Any) -> tuple[Entry, ...]:
    """Built-in sources become dicts of all their options, from which each agent builds its own."""
    return tuple(_entry(name, each) for each in _listed(name, value))


def as_stored(entries: Sequence[Entry]) -> tuple[Tree, ...]:
    return tuple(
        {key: _NONE if value is None else value for key, value in each.items()}
        if isinstance(each, dict)
        else {"kind": OWN, "name": name_of(each), "class": type(each).__name__}
        for each in entries
    )


def sources_of(entries: Sequence[Entry]) -> list[RewardSource]:
    if missing := [each for each in entries if isinstance(each, dict) and each["kind"] == OWN]:
        names, calls = (", ".join(form.format_map(each) for each in missing) for form in ("{name!r}", "{class}(...)"))
        raise ValueError(
            f"a file cannot hold the code of your own reward source {names};"
            f" pass it again, as in fastrl.load(path, reward_sources=[{calls}])"
        )
    return [_built_in(each) if isinstance(each, dict) else each for each in entries]


def with_given(stored: Sequence[Entry], given: Any) -> tuple[Entry, ...]:
    """The stored entries, with the objects that were passed again in their places."""
    entries = list(stored)
    described = as_stored(stored)
    passed = check_sources("reward_sources", given)
    for source, about in zip(passed, as_stored(passed), strict=True):
        at = next((i for i, each in enumerate(described) if each["name"] == about["name"]), None)
        if at is None:
            had = ", ".join(repr(each["name"]) for each in described) or "none"
            raise ValueError(f"the run had no reward source named {about['name']!r}; it had {had}")
        if about != described[at] and not about["kind"] == described[at]["kind"] == OWN:
            raise ValueError(f"the reward source {about['name']!r} cannot be changed: the run had {described[at]}")
        entries[at] = source
    return tuple(entries)
