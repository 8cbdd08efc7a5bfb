"""Settings are frozen dataclasses. Each field carries its check and its help text."""

import dataclasses
import functools
import os
import tomllib
from collections.abc import Callable, Iterable
from importlib import resources
from typing import Any, TypeVar

from fastrl._base import checks
from fastrl._base.threads import MAX_THREADS
from fastrl.algorithms.core.schedules import Schedule, check_schedule
from fastrl.envs.source import MAX_ENVS
from fastrl.networks.spec import ACTIVATIONS, check_hidden
from fastrl.policies.heads import is_binned
from fastrl.policies.policy import Policy

Class = TypeVar("Class", bound=type)
Check = Callable[[str, Any], Any]
flag: Check = checks.boolean
positive = functools.partial(checks.real, positive=True)
non_negative: Check = functools.partial(checks.real, minimum=0)
fraction: Check = functools.partial(checks.real, minimum=0, maximum=1)
count = functools.partial(checks.integer, minimum=1)
positive_schedule: Check = functools.partial(check_schedule, positive=True)


def optional(check: Check) -> Check:
    return lambda name, value: None if value is None else check(name, value)


def one_of(names: Iterable[str]) -> Check:
    return functools.partial(checks.choice, valid=names)


def setting(default: Any, check: Check, about: str) -> Any:
    return dataclasses.field(default=default, metadata={"check": check, "help": about})


def inherited(owner: Any, name: str, default: Any, *, fixed: bool = False) -> Any:
    """A parent's setting with another default. A `fixed` one is no longer an argument."""
    metadata = owner.__dataclass_fields__[name].metadata
    return dataclasses.field(default=default, init=not fixed, repr=not fixed, metadata=metadata)


def without(*names: str) -> Callable[[Class], Class]:
    """Takes inherited settings that a variant does not have out of its arguments. Goes below @dataclass."""

    def hide(settings: Any) -> Any:
        for name in names:
            owner = next(base for base in settings.__bases__ if name in base.__dataclass_fields__)
            field = owner.__dataclass_fields__[name]
            settings.__annotations__[name] = field.type
            setattr(settings, name, inherited(owner, name, field.default, fixed=True))
        return settings

    return hide


def check_names(name: str, value: Any) -> tuple[str, ...]:
    names = (value,) if isinstance(value, str) else value
    if not isinstance(names, list | tuple) or not all(isinstance(each, str) for each in names):
        raise TypeError(f"{name} must be a list of names, got {value!r}")
    return tuple(dict.fromkeys(names))


def _policy_or_path(name: str, value: Any) -> Policy | str:
    if not isinstance(value, Policy | str | os.PathLike):
        raise TypeError(f"{name} must be a fastrl.Policy or the path of one, got {value!r}")
    return value if isinstance(value, Policy) else os.fspath(value)


def check_action_head(_: str, value: Any) -> str:
    is_binned(value)
    return value


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """What every algorithm has."""

    seed: int = setting(0, checks.integer, "Source of all randomness in the run.")
    total_steps: int = setting(1_000_000, count, "Environment steps to train for; schedules follow it.")
    num_envs: int = setting(
        8, functools.partial(count, maximum=MAX_ENVS), "Environments that are stepped side by side."
    )
    threads: int | None = setting(
        None, optional(functools.partial(count, maximum=MAX_THREADS)), "Threads to use; none means every core."
    )
    hidden: tuple[int, ...] = setting((64, 64), check_hidden, "Sizes of the policy's hidden layers.")
    activation: str = setting("tanh", one_of(ACTIVATIONS), "tanh, relu, elu or lrelu.")
    learning_rate: Schedule = setting(3e-4, positive_schedule, "Step size: a number or linear:START,END[,FRACTION].")
    normalize_observations: bool = setting(True, flag, "Standardise observations by running statistics.")
    observation_clip: float = setting(10.0, positive, "Limit on standardised observations.")
    min_observation_std: float = setting(1e-4, positive, "Floor on the deviation that standardises them.")
    initial_policy: Policy | str | None = setting(None, optional(_policy_or_path), "A saved policy to start from.")
    grow_policy: bool = setting(False, flag, "Let initial_policy be smaller, and fill a corner of each layer.")
    log_info: tuple[str, ...] = setting((), check_names, "Keys of the info at an episode's end to log, as info/KEY.")
    checkpoint_seconds: float = setting(60.0, non_negative, "Time between checkpoints in a run folder.")
    checkpoint_every: int | None = setting(None, optional(count), "Steps between numbered checkpoints, which are kept.")
    keep_checkpoints: int | None = setting(None, optional(count), "Keep only this many numbered ones, the latest.")
    eval_every: int | None = setting(None, optional(count), "Steps between evaluations, which keep the best policy.")
    eval_episodes: int = setting(20, checks.integer, "Episodes in each evaluation, and in the one that ends a command.")
    tensorboard: bool = setting(False, flag, "Also log to TensorBoard, in the run folder.")

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, field.metadata["check"](field.name, getattr(self, field.name)))
        if self.eval_every and not self.eval_episodes:
            raise ValueError("eval_episodes must be at least 1 when eval_every is set, got 0")


def arguments_of(settings: Any) -> list[dataclasses.Field[Any]]:
    return [field for field in dataclasses.fields(settings) if field.init]


def _is_data(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_data(item) for key, item in value.items())
    return all(map(_is_data, value)) if isinstance(value, tuple | list) else isinstance(value, int | float | str | None)


def holding_objects(settings: Settings) -> set[str]:
    """The arguments that are, or contain, an object or a function."""
    return {field.name for field in arguments_of(settings) if not _is_data(getattr(settings, field.name))}


def as_data(settings: Settings) -> dict[str, Any]:
    """The arguments, with None for objects and functions."""
    values = {field.name: getattr(settings, field.name) for field in arguments_of(settings)}
    return {name: value if isinstance(value, int | float | str | tuple) else None for name, value in values.items()}


def presets_of(algorithm: str) -> dict[str, dict[str, Any]]:
    """Tuned settings by environment id."""
    file = resources.files("fastrl.algorithms") / "presets" / f"{algorithm}.toml"
    return tomllib.loads(file.read_text(encoding="utf-8")) if file.is_file() else {}
