"""Settings are flat frozen dataclasses, made of groups. Each field carries its check and its help text."""

import dataclasses
import enum
import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

from fastrl._base import checks
from fastrl._base.schedules import check_schedule

Check = Callable[[str, Any], object]
Field = dataclasses.Field[object]
GroupT = TypeVar("GroupT")

flag: Check = checks.boolean
positive = functools.partial(checks.real, positive=True)
non_negative: Check = functools.partial(checks.real, minimum=0)
fraction: Check = functools.partial(checks.real, minimum=0, maximum=1)
count = functools.partial(checks.integer, minimum=1)
iterations: Check = functools.partial(count, maximum=10_000)
repeats: Check = functools.partial(count, maximum=1_000_000)
repeats_or_0: Check = functools.partial(checks.integer, maximum=1_000_000)
schedule: Check = check_schedule
positive_schedule: Check = functools.partial(check_schedule, positive=True)
share_schedule: Check = functools.partial(check_schedule, maximum=1)


def optional(check: Check) -> Check:
    return lambda name, value: None if value is None else check(name, value)


def one_of(names: Iterable[str]) -> Check:
    return functools.partial(checks.choice, valid=names)


def names(name: str, value: object) -> tuple[str, ...]:
    listed = (value,) if isinstance(value, str) else value
    if not isinstance(listed, list | tuple) or not all(isinstance(each, str) for each in listed):
        raise TypeError(f"{name} must be a list of names, got {value!r}")
    return tuple(dict.fromkeys(listed))


class Change(enum.IntEnum):
    """How soon a setting can take a new value."""

    NEVER = 0
    ON_LOAD = 1
    ANY_TIME = 2


ON_LOAD = Change.ON_LOAD
ANY_TIME = Change.ANY_TIME


class Need(NamedTuple):
    """What a setting does nothing without: in words, and as a question to all the settings."""

    what: str
    is_met: Callable[[Any], object]


def when(name: str, *values: object) -> Need:
    """That another setting has one of the `values` or, without any, is set. An algorithm without that one passes."""
    if not values:
        return Need(name, lambda settings: getattr(settings, name, True))
    what = f"{name}={' or '.join(map(repr, values))}"
    return Need(what, lambda settings: getattr(settings, name, values[0]) in values)


def setting(
    default: object,
    check: Check,
    about: str,
    *,
    needs: Need | None = None,
    change: Change = Change.NEVER,
    is_step: bool = False,
    store: Callable[..., object] | None = None,
) -> Any:
    """`is_step` says that nothing comes of it unless the run reaches that many steps.

    `store` turns a value that may hold objects into what a file can hold.
    """
    metadata = {"check": check, "help": about, "needs": needs, "change": change, "is_step": is_step, "store": store}
    return dataclasses.field(default=default, metadata=metadata)


def same_as(owner: type, name: str, default: object = dataclasses.MISSING) -> Any:
    """The setting that another class declares, perhaps with another default."""
    field = next(field for field in dataclasses.fields(owner) if field.name == name)
    return dataclasses.field(
        default=field.default if default is dataclasses.MISSING else default, metadata=field.metadata
    )


def fields_of(settings: Any) -> tuple[Field, ...]:
    """Of a settings class or object."""
    return dataclasses.fields(settings)


def declared(settings: object) -> dict[str, Field]:
    """The fields of a settings class or object, by name."""
    return {field.name: field for field in fields_of(settings)}


def group_of(settings: object, group: type[GroupT]) -> GroupT:
    """That group of the settings. An algorithm that lacks it has its defaults."""
    return settings if isinstance(settings, group) else group()


def validate(settings: object) -> None:
    """Checks each field, and then calls the `check_together` of every class that the settings are made of."""
    for field in fields_of(settings):
        object.__setattr__(settings, field.name, field.metadata["check"](field.name, getattr(settings, field.name)))
    for group in reversed(type(settings).__mro__):
        if check_together := vars(group).get("check_together"):
            check_together(settings)


def _is_data(value: object) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_data(item) for key, item in value.items())
    return all(map(_is_data, value)) if isinstance(value, tuple | list) else isinstance(value, int | float | str | None)


def holding_objects(settings: object) -> set[str]:
    """The settings that are, or contain, an object or a function."""
    return {name for name, value in vars(settings).items() if not _is_data(value)}


def as_data(settings: object) -> dict[str, Any]:
    """With None for objects and functions."""
    values = {}
    for field in fields_of(settings):
        value = getattr(settings, field.name)
        if store := field.metadata["store"]:
            value = store(value)
        values[field.name] = value if isinstance(value, int | float | str | tuple) else None
    return values
