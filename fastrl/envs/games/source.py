"""Works out what the user passed as an environment with several agents, and how to make copies of it."""

import contextlib
import functools
import reprlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import gymnasium

from fastrl._base import checks
from fastrl.envs import registry
from fastrl.envs.compiled import EnvDefinition
from fastrl.envs.compiled_game import CompiledGame
from fastrl.envs.games.compiled_stepper import CompiledGames
from fastrl.envs.games.steppers import GameStepper, ListGames, WorkerGames
from fastrl.envs.several_agents import installed_games, is_pettingzoo, pettingzoo_spec
from fastrl.envs.source import EnvSource
from fastrl.envs.spaces import Options

_EXPECTED = "a PettingZoo environment or a CompiledGame, or an id or a factory of one"


def _not_a_game(env: object) -> TypeError:
    if isinstance(env, str | gymnasium.Env | gymnasium.vector.VectorEnv | EnvDefinition):
        name = env if isinstance(env, str) else type(env).__name__
        return TypeError(
            f"env must be {_EXPECTED}, but {name:.80} has a single agent;"
            " PPO trains that, and a team's policy_for(agent) can play it"
        )
    return TypeError(f"env must be {_EXPECTED}, got {reprlib.repr(env)}")


def _make_registered(spec: Any, kwargs: Options) -> Any:
    try:
        return spec.make(**kwargs)
    except ImportError as error:
        raise ValueError(f"cannot make the environment {spec.id}: {error}") from error
    except TypeError as error:
        if "unexpected keyword argument" not in str(error):
            raise
        raise TypeError(f"env_kwargs do not fit {spec.id}: {error}") from error


def _make_pettingzoo(factory: Callable[[], object]) -> object:
    if not is_pettingzoo(env := factory()):
        raise _not_a_game(env)
    return env


class GameSource(EnvSource):
    """An id that PettingZoo has in both interfaces stands for the parallel one."""

    prefers_turns: ClassVar[bool] = False
    _game_definition: CompiledGame | None = None  # also where engine="gymnasium" has Python step it
    _make: Callable[..., object] | None = None

    def _read(self, env: object, engine: str) -> None:
        if engine == "atari":
            raise ValueError("engine='atari' is for games with a single agent")
        if isinstance(env, str):
            self._from_game_id(env)
        elif isinstance(env, CompiledGame):
            self.compiled = self._game_definition = env
        elif is_pettingzoo(env):
            self._from_instance(env)
        elif callable(env):
            made = None if self.workers else env()
            if isinstance(made, CompiledGame):
                self.compiled = self._game_definition = made
            else:
                self._make = functools.partial(_make_pettingzoo, env)
                self._instance = None if self.workers else _make_pettingzoo(lambda: made)
        else:
            raise _not_a_game(env)

    def _from_game_id(self, env_id: str) -> None:
        self.module, name = registry.after_import(env_id)
        if spec := pettingzoo_spec(name, self.prefers_turns):
            self.id = spec.id
            self._spec = spec
            self._make = functools.partial(_make_registered, spec, self.kwargs)
            return
        try:
            gymnasium_spec = registry.find_spec(name)
        except ValueError:
            known = installed_games()
            like = [each for each in known if each.partition("/")[2].rpartition("-v")[0] in name]
            hint = checks.suggestion(max(like, key=len, default=name), [*known, *registry.compiled_ids()])
            raise ValueError(f"unknown environment {name!r:.80}; {hint}") from None
        is_compiled = registry.is_registered_compiled(gymnasium_spec)
        game = registry.compiled_twin(gymnasium_spec, self.kwargs) if is_compiled else None
        if not isinstance(game, CompiledGame):
            raise _not_a_game(name)
        self.id = gymnasium_spec.id
        self.compiled = self._game_definition = game

    def _given_limit(self) -> int | None:
        return self._game_definition.max_episode_steps if self._game_definition else None

    @property
    def is_raw_atari(self) -> bool:
        """PettingZoo's Atari games come as they are."""
        return False

    @property
    def fixed_num_envs(self) -> int | None:
        return None if self._make or self._game_definition else 1

    def _next_game(self) -> object:
        if self._make is None:
            return self._instance
        first = self._instance
        self._instance = None
        return self._make() if first is None else first

    def open_games(self, num_envs: int, info_keys: Sequence[str] = ()) -> GameStepper:
        if game := self.compiled or self._game_definition:
            assert isinstance(game, CompiledGame)
            return CompiledGames(game, num_envs, info_keys)
        if self._make and self.workers:
            return WorkerGames(self._make, num_envs, info_keys, self.workers)
        return ListGames([self._next_game() for _ in range(num_envs)], info_keys, owned=self._make is not None)

    @contextlib.contextmanager
    def single(self, rendered: bool) -> Iterator[Any]:
        """A new environment of the id, which is closed afterwards."""
        if self._game_definition:
            raise ValueError(f"{self.name} is a compiled game, which has no pictures to render")
        kwargs = self.kwargs | ({"render_mode": "rgb_array"} if rendered else {})
        with contextlib.closing(_make_registered(self._spec, kwargs)) as env:
            yield env


class TurnBasedSource(GameSource):
    """Such an id stands for the turn-based one."""

    prefers_turns = True
