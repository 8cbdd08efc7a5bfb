"""The settings of a user's algorithm. They are simpler to declare than fastrl's own, and then become like those."""

import dataclasses
import functools
import inspect
import math
import re
import reprlib
from typing import Any, NamedTuple

import numpy as np

from fastrl._base import checks, user_lines
from fastrl._base.schedules import Schedule, check_schedule, values_at
from fastrl.algorithms.ddpg import DDPGSettings
from fastrl.algorithms.dqn import DQNSettings
from fastrl.training import fields as f
from fastrl.training.actor_critic import ActorCriticSettings
from fastrl.training.agent import Agent
from fastrl.training.fields import same_as
from fastrl.training.own_code import ValueNetworkSettings
from fastrl.training.replay_settings import OffPolicySettings
from fastrl.training.settings import ValueKeySettings

# Those of fastrl's own settings that do nothing unless the user's step reads them.
FOR_THE_STEP = ("learning_rate", "max_grad_norm", "tau")
# The arguments of an agent, of `load` and of the commands, and the keys of a config file, that are not settings.
_ARGUMENTS = {"env", "env_kwargs", "engine", "workers", "cluster", "preset", "preset_name", "path", "algorithm"}
_ARGUMENTS |= {"config", "out", "seeds", "jobs", "quiet", "help", "run", "context", "settings", "not_stored"}
_ARGUMENTS |= {
    "format_version",
    "subclass",
    "feedback",
    "expert",
    "reward_sources",
    "demonstrations",
    "recurrent",
    "value_network",
    "value_keys",
}


class _Declared(NamedTuple):
    default: object
    about: str
    minimum: float
    maximum: float
    place: str


def setting(default: float | str, about: str, *, minimum: float = -math.inf, maximum: float = math.inf) -> Any:
    """Declare a setting, which is then also a flag and a config key. Annotate it as float, int, bool or str.

    A float may be given as a schedule, can be changed by `agent.set`, and reaches the step in its argument `settings`.
    The other types are fixed for the run.
    """
    place = user_lines.place_of_caller()
    if not isinstance(about, str):
        raise TypeError(f"a setting's second argument is a sentence about it, got {reprlib.repr(about)}{place}")
    return _Declared(default, about, minimum, maximum, place)


def _check_number(name: str, value: object, minimum: float, maximum: float) -> Schedule:
    if not isinstance(value, str):
        return checks.real(name, value, minimum, maximum)
    schedule = check_schedule(name, value, maximum)
    checks.real(f"each value of {name}", values_at(schedule, np.linspace(0, 1, 1001)).min(), minimum)
    return schedule


def _check_text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be text, got {reprlib.repr(value)}")
    return value


def _field_of(name: str, kind: object, declared: _Declared) -> f.Field:
    default, about, minimum, maximum, _ = declared
    if not re.fullmatch(r"[a-z][a-z0-9_]*", name) or name.startswith("no_"):
        raise ValueError("its name is also a flag, so it must be in lower case, and not begin with _ or no_")
    if name in _ARGUMENTS or hasattr(Agent, name) or name in inspect.get_annotations(Agent):
        raise ValueError("fastrl uses that name for something else; choose another")
    check_by_kind: dict[object, f.Check] = {
        float: functools.partial(_check_number, minimum=minimum, maximum=maximum),
        int: functools.partial(checks.integer, minimum=max(minimum, -(2**62)), maximum=min(maximum, 2**62)),  # type: ignore[arg-type]
        bool: f.flag,
        str: _check_text,
    }
    if kind not in check_by_kind:
        raise TypeError(f"it must be annotated as float, int, bool or str, as in `{name}: float = setting(...)`")
    check = check_by_kind[kind]
    return f.setting(
        check("its default", default), check, about, change=f.ANY_TIME if kind is float else f.Change.NEVER
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class OwnSettings(OffPolicySettings):
    def __init_subclass__(cls) -> None:
        """It runs before the dataclass decorator, which then finds fields with checks, as in fastrl's own classes."""
        super().__init_subclass__()
        if cls.__module__ == __name__:
            return
        inherited = f.declared(cls)
        kinds = inspect.get_annotations(cls, eval_str=True)
        where = user_lines.place_of_caller()
        for name in [*kinds, *(name for name in vars(cls) if name not in kinds)]:
            value = vars(cls).get(name, dataclasses.MISSING)
            try:
                if name in inherited:
                    if isinstance(value, _Declared) or value is dataclasses.MISSING:
                        raise ValueError(f"it exists already; for another default, write only `{name} = ...`")
                    setattr(cls, name, same_as(cls, name, inherited[name].metadata["check"](name, value)))
                    kinds[name] = inherited[name].type
                elif isinstance(value, _Declared):
                    setattr(cls, name, _field_of(name, kinds.get(name), value))
                    kinds[name] = Schedule if kinds[name] is float else kinds[name]
                elif name in kinds or not (name.startswith("_") or hasattr(value, "__get__")):
                    hint = checks.suggestion(name, inherited)
                    raise TypeError(f"it is new, so declare it with parts.setting(default, about), or else {hint}")
            except (TypeError, ValueError) as error:
                place = value.place if isinstance(value, _Declared) else where
                raise type(error)(f"the setting {name}{place}: {error}") from None
        cls.__annotations__ = kinds


@dataclasses.dataclass(frozen=True, kw_only=True)
class DiscreteSettings(OwnSettings):
    """The base class for the settings of an algorithm with Discrete actions, which may have masks.

    The policy takes the action with the highest output, and explores by `epsilon`. The other settings are those that
    all algorithms with a replay buffer have. A subclass may assign other defaults to them.
    """

    epsilon: Schedule = same_as(DQNSettings, "epsilon")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ContinuousSettings(ValueKeySettings, ValueNetworkSettings, OwnSettings):
    """The base class for the settings of an algorithm with Box actions that have finite bounds.

    The policy takes the tanh of its outputs, and explores by `action_noise_std`. Beside the settings that all
    algorithms with a replay buffer have, there are `value_hidden`, `value_network` and `value_keys` for critics.
    """

    action_noise_std: Schedule = same_as(DDPGSettings, "action_noise_std")
    value_hidden: tuple[int, ...] | None = same_as(ActorCriticSettings, "value_hidden")


def step_settings_of(settings: OwnSettings) -> list[str]:
    """The names of those that a step gets."""
    base = f.declared(DiscreteSettings if isinstance(settings, DiscreteSettings) else ContinuousSettings)
    own = [name for name, field in f.declared(settings).items() if name not in base and field.type == Schedule]
    return [*FOR_THE_STEP, "gamma", *own]
