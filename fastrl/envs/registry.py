"""From an id to Gymnasium's spec, and to the compiled environment that is the same task."""

import dataclasses
import importlib
import inspect
import re
import sys
from collections.abc import Callable
from types import FrameType

import gymnasium
from gymnasium.envs.registration import EnvSpec, find_highest_version, get_env_id, parse_env_id
from gymnasium.wrappers import TimeLimit

from fastrl._base import checks
from fastrl._base.extras import import_extra
from fastrl.envs.bit_flip import bit_flip
from fastrl.envs.classic import TWINS
from fastrl.envs.compiled import EnvDefinition
from fastrl.envs.compiled_vector import CompiledSingleEnv
from fastrl.envs.mujoco.own_model import MujocoEnv
from fastrl.envs.mujoco.rendering import RenderedEnv
from fastrl.envs.mujoco.tasks import TASKS
from fastrl.envs.mujoco.twin import mujoco_twin
from fastrl.envs.multi_goal import multi_goal
from fastrl.envs.point_reach import point_reach
from fastrl.envs.several_agents import pettingzoo_spec, refuse_several_agents
from fastrl.envs.spaces import Options

# A compiled environment always counts its steps. This many leave the cut to Gymnasium's TimeLimit.
_ENDLESS = 2**62
# For the ids that match a pattern: the package that registers them, and the extra that installs it.
_PACKAGES = {
    r"(atari|butterfly|classic|sisl)/.+": ("pettingzoo", "pettingzoo"),
    r"mpe/.+": ("mpe2", "pettingzoo"),
    r"ALE/.+|\w+NoFrameskip(-v\d)?": ("ale_py", "atari"),
    r"(MiniGrid|BabyAI)-.+": ("minigrid", "minigrid"),
}


class _CannotRenderError(TypeError, ValueError):
    """Other libraries ask for a render_mode, and take a TypeError to mean that there is none."""


def _limit_asked_of(caller: FrameType | None) -> int | None:
    """The max_episode_steps that a running `gymnasium.make` will apply. It does not tell the entry point."""
    if caller is None or caller.f_code is not gymnasium.make.__code__:
        return None
    given = caller.f_locals["max_episode_steps"]
    spec = caller.f_locals["id"]
    return spec.max_episode_steps if given is None and isinstance(spec, EnvSpec) else given


@dataclasses.dataclass(frozen=True)
class _CompiledEntry:
    factory: Callable[..., EnvDefinition]
    limit_is_registered: bool  # Otherwise it is known only once the factory has run.

    def __call__(self, render_mode: str | None = None, **kwargs: object) -> gymnasium.Env:
        compiled = self.made(kwargs)
        endless = dataclasses.replace(compiled, max_episode_steps=_ENDLESS)
        if render_mode is None:
            env = CompiledSingleEnv(endless)
        elif isinstance(endless, MujocoEnv):
            env = RenderedEnv(endless, render_mode)
        else:
            raise _CannotRenderError(f"a compiled environment cannot render, got render_mode={render_mode!r}")
        if self.limit_is_registered or _limit_asked_of(sys._getframe().f_back) is not None:
            return env
        return TimeLimit(env, int(compiled.max_episode_steps))

    def made(self, kwargs: Options) -> EnvDefinition:
        env = self.factory(**kwargs)
        if not isinstance(env, EnvDefinition):
            raise TypeError(
                f"a function given to fastrl.register must return a CompiledEnv or a MujocoEnv, got {env!r}"
            )
        return env


def register(env_id: str, env: EnvDefinition | Callable[..., EnvDefinition]) -> None:
    """Give an id to a CompiledEnv or a MujocoEnv, or to a function that makes one from keyword arguments.

    The id then works in fastrl, in its saved files and in `gymnasium.make`. As for any id, the argument
    `max_episode_steps` replaces the time limit, and -1 removes it. Without a time limit, the environment runs on the
    gymnasium engine. A CompiledEnv cannot render, so giving it a `render_mode` raises TypeError.
    """
    if not isinstance(env_id, str):
        raise TypeError(f"env_id must be text such as 'Maze-v0', got {env_id!r}")
    if not (isinstance(env, EnvDefinition) or callable(env)):
        raise TypeError(f"env must be a CompiledEnv, a MujocoEnv or a function that returns one, got {env!r}")
    if isinstance(env, EnvDefinition):
        gymnasium.register(env_id, _CompiledEntry(lambda: env, True), max_episode_steps=int(env.max_episode_steps))
    else:
        gymnasium.register(env_id, _CompiledEntry(env, False))


def import_package_of(env_id: str) -> None:
    """Registers the id, if it belongs to one of the few packages that fastrl knows. No other is ever imported."""
    for pattern, (package, extra) in _PACKAGES.items():
        if env_id not in gymnasium.registry and re.fullmatch(pattern, env_id):
            import_extra(package, extra, f"the environment {env_id!r:.80}")


def after_import(env_id: str) -> tuple[str, str]:
    """The module and the id in 'module:Id-v0', once that module or any package known for the id has been imported."""
    module, _, name = env_id.rpartition(":")
    if module.startswith("."):
        raise ValueError(f"cannot import {module!r} for the environment {env_id!r}: expected a name like my.module")
    if module:
        try:
            importlib.import_module(module)
        except ModuleNotFoundError as error:
            raise ValueError(f"cannot import {module!r} for the environment {env_id!r}: {error}") from error
    import_package_of(name)
    return module, name


def is_minigrid(env_id: str | None) -> bool:
    """Whether that package makes the environment of a registered id."""
    spec = gymnasium.registry.get(env_id or "")
    return spec is not None and isinstance(spec.entry_point, str) and spec.entry_point.startswith("minigrid.")


def find_spec(env_id: str) -> EnvSpec:
    """The spec of 'Id-v0', of 'Id' in its latest version, or of 'module:Id-v0' after importing the module."""
    _, name = after_import(env_id)
    if name not in gymnasium.registry:
        try:
            namespace, base, version = parse_env_id(name)
            if version is None:
                name = get_env_id(namespace, base, find_highest_version(namespace, base))
        except gymnasium.error.Error:
            pass  # Reported below, as an unknown id.
    if name not in gymnasium.registry and pettingzoo_spec(env_id.rpartition(":")[2]):
        refuse_several_agents(env_id)
    return gymnasium.registry[checks.choice("environment", name, gymnasium.registry)]


def is_registered_compiled(spec: EnvSpec) -> bool:
    return isinstance(spec.entry_point, _CompiledEntry)


def compiled_twin(spec: EnvSpec, env_kwargs: Options) -> EnvDefinition | None:
    """The compiled form of `gymnasium.make(spec, **env_kwargs)`, if there is one. May raise NoTwinError.

    It must be the same task: the same entry point, no extra wrappers, no `render_mode`, and no arguments but
    `max_episode_steps` and those that the compiled form takes.
    """
    kwargs = {**spec.kwargs, **env_kwargs}
    kwargs.pop("disable_env_checker", None)
    limit = kwargs.pop("max_episode_steps", None)
    limit = spec.max_episode_steps if limit is None else limit
    if kwargs.pop("render_mode", None) is not None or spec.additional_wrappers or limit == -1:
        return None
    if isinstance(spec.entry_point, _CompiledEntry):
        env = spec.entry_point.made(kwargs)
    elif isinstance(spec.entry_point, str) and spec.entry_point in TASKS and limit is not None:
        return mujoco_twin(spec.entry_point, kwargs, limit)
    else:
        twin = TWINS.get(spec.entry_point) if isinstance(spec.entry_point, str) else None
        if twin is None or limit is None or kwargs.keys() - inspect.signature(twin).parameters.keys():
            return None
        env = twin(**kwargs)
    return env if limit is None else dataclasses.replace(env, max_episode_steps=limit)


def compiled_ids() -> list[str]:
    """The registered ids that run on the compiled engine."""
    return sorted(
        name
        for name, spec in gymnasium.registry.items()
        if is_registered_compiled(spec) or (isinstance(spec.entry_point, str) and spec.entry_point in TWINS | TASKS)
    )


gymnasium.register("MultiGoal-v0", _CompiledEntry(multi_goal, True), max_episode_steps=multi_goal().max_episode_steps)
gymnasium.register("BitFlip-v0", _CompiledEntry(bit_flip, False))
gymnasium.register("PointReach-v0", _CompiledEntry(point_reach, False))
