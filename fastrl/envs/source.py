"""Works out what the user passed as `env`, which engine runs it, and how to make copies of it."""

import contextlib
import copy
import dataclasses
import functools
import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, VectorEnv

from fastrl._base import checks
from fastrl._base.threads import thread_count
from fastrl.envs import atari, registry
from fastrl.envs.compiled import EnvDefinition, layout_for
from fastrl.envs.compiled_game import CompiledGame
from fastrl.envs.compiled_stepper import CompiledStepper
from fastrl.envs.compiled_vector import CompiledSingleEnv, CompiledVectorEnv
from fastrl.envs.gymnasium_vector import WorkerVectorEnv, local_vector
from fastrl.envs.mujoco.library import NoTwinError
from fastrl.envs.mujoco.models import with_usable_xml_file, xml_path
from fastrl.envs.mujoco.own_model import MujocoEnv
from fastrl.envs.mujoco.rendering import RenderedEnv
from fastrl.envs.mujoco.tasks import TASKS
from fastrl.envs.several_agents import PettingZooEnv, is_pettingzoo, refuse_several_agents
from fastrl.envs.spaces import Options, only_parts, ordered_like
from fastrl.envs.steppers import ListStepper, Stepper, WorkerStepper
from fastrl.envs.text_parts import warn_of_text, without_text
from fastrl.envs.time_limits import declared_limit
from fastrl.envs.vector_stepper import VectorStepper

_EnvObject = EnvDefinition | gymnasium.Env | VectorEnv
EnvLike = str | _EnvObject | PettingZooEnv | Callable[[], _EnvObject | PettingZooEnv]
ENGINES = ("auto", "compiled", "gymnasium", "atari")
_Wrap = Callable[[gymnasium.Env], gymnasium.Env]
MAX_ENVS = 2**24
MAX_WORKERS = 1024
_AUTORESET_MODES = {mode.name.lower(): mode for mode in AutoresetMode}


def _make_registered(spec: EnvSpec, kwargs: Options) -> gymnasium.Env:
    try:
        # Gymnasium's checker would reject, with bare assertions, what the steppers accept or explain.
        return gymnasium.make(spec, **{"disable_env_checker": True, **kwargs})
    except (gymnasium.error.Error, ImportError) as error:
        raise ValueError(f"cannot make the environment {spec.id}: {error}") from error
    except TypeError as error:
        if "unexpected keyword argument" not in str(error):
            raise
        raise TypeError(f"env_kwargs do not fit {spec.id}: {error.__cause__ or error}") from error


def _make_single(factory: Callable[[], object]) -> gymnasium.Env:
    env = factory()
    if is_pettingzoo(env):
        refuse_several_agents("the given environment")
    if not isinstance(env, gymnasium.Env):
        raise TypeError(f"env is a factory that must return a gymnasium.Env, got {env!r}")
    return env


def _as_it_is(env: gymnasium.Env) -> gymnasium.Env:
    return env


def _make_wrapped(make: Callable[[], gymnasium.Env], wrapper: _Wrap) -> gymnasium.Env:
    return wrapper(make())


class EnvSource:
    """An environment as the user gave it. It may be `compiled`, and `open` steps it from Python."""

    def __init__(
        self, env: EnvLike, env_kwargs: Mapping[str, Any] | None = None, engine: str = "auto", workers: int = 0
    ) -> None:
        checks.choice("engine", engine, ENGINES)
        self.workers = checks.integer("workers", workers, 0, MAX_WORKERS)
        if env_kwargs is not None and not isinstance(env_kwargs, Mapping):
            raise TypeError(f"env_kwargs must be a dict, got {env_kwargs!r}")
        if env_kwargs and not isinstance(env, str):
            raise ValueError("env_kwargs applies only to an environment id; pass them to the environment itself")
        self.kwargs = dict(env_kwargs or {})
        self.id: str | None = None  # as registered
        self.module = ""  # what the user named to import it
        self.compiled: EnvDefinition | None = None
        self._factory: Callable[[], gymnasium.Env] | None = None
        self._instance: Any = None  # the user's object, or the first one that their factory made
        self._owned = False
        self._robot: MujocoEnv | None = None  # which Python steps, and so can draw
        self._game: atari.Game | None = None
        self._part_order: gymnasium.Space | None = None
        self._kept_parts: Mapping[str, Sequence[str]] = {}
        self._read(env, engine)
        # The most steps in an episode. Where only the environment itself says so, it is None until `open`.
        self.time_limit = self._given_limit()
        if engine == "compiled" and self.compiled is None:
            raise ValueError(f"engine='compiled', but {self.name} has no compiled form with these arguments")
        if engine == "gymnasium" and self.compiled is not None:
            self._robot = self.compiled if isinstance(self.compiled, MujocoEnv) else None
            self._factory = self._factory or functools.partial(CompiledSingleEnv, self.compiled)
            self.compiled = None
        if self.compiled and self.workers:
            warnings.warn("workers does nothing for a compiled environment, which runs on threads", stacklevel=3)
        self.engine = "gymnasium" if self.compiled is None else "compiled"
        if engine == "atari":
            self._play_game(atari.game_of(gymnasium.spec(self.id) if self.id else None, self.kwargs))
        # What a file records of a user's own MuJoCo model.
        self.model: dict[str, str | None] | None = None
        if self.compiled and self.compiled.model_digest:
            is_named = "xml_file" in self.kwargs and not isinstance(self.compiled, MujocoEnv)
            file = str(xml_path(self.kwargs["xml_file"])) if is_named else None
            self.model = {"digest": self.compiled.model_digest, "file": file}

    @property
    def is_raw_atari(self) -> bool:
        return self.engine == "gymnasium" and self.id is not None and atari.is_atari(gymnasium.spec(self.id))

    def preprocess_atari(self, wanted: gymnasium.Space | None = None) -> None:
        """Moves a raw Atari game to the engine "atari". With a `wanted` space, only if that gives such observations."""
        if not (self.id and self.is_raw_atari) or self.kwargs.get("obs_type") == "ram":
            return
        if wanted is not None and not atari.is_preprocessed(wanted):
            return
        try:
            self._play_game(atari.game_of(gymnasium.spec(self.id), self.kwargs))
        except atari.NoPreprocessingError as reason:
            warnings.warn(f"{reason}, so it gives its raw frames; engine='gymnasium' asks for those", stacklevel=4)

    def _play_game(self, game: atari.Game) -> None:
        self.engine = "atari"
        self.time_limit = game.time_limit
        self._game = game
        self._factory = functools.partial(atari.SingleGame, game)

    @property
    def part_order(self) -> gymnasium.Space | None:
        """A space, such as a trained policy's, in whose order the parts of Dict observations are flattened."""
        return self._part_order

    @part_order.setter
    def part_order(self, space: gymnasium.Space | None) -> None:
        self._part_order = space
        if (
            space is not None
            and self.compiled
            and not isinstance(self.compiled.observation_space, gymnasium.spaces.Box)
        ):
            ordered = ordered_like(self.compiled.observation_space, space)
            self.compiled = dataclasses.replace(self.compiled, observation_space=ordered)

    def keep_parts(self, keys: Mapping[str, Sequence[str]]) -> None:
        """Leave out all other parts of Dict observations. The keys come by the name of the argument that gave them."""
        self._kept_parts = keys
        if self.compiled:  # It fills in all its parts, so those that are kept come first.
            space = self.compiled.observation_space
            self.part_order = gymnasium.spaces.Dict([*{**self.kept(space), **space}.items()])  # type: ignore[dict-item]

    def kept(self, space: gymnasium.Space) -> gymnasium.Space:
        """What is left of the environment's observation space."""
        for name, keys in self._kept_parts.items():
            only_parts(space, keys, name)
        return without_text(only_parts(space, self._named_parts or None), self._named_parts)

    def observed(self, space: gymnasium.Space) -> gymnasium.Space:
        """What is `kept`, in the order in which it is flattened."""
        kept = self.kept(space)
        if self.part_order is not None:  # A policy has been made, and its user has been told of any text.
            return ordered_like(kept, self.part_order)
        warn_of_text(only_parts(space, self._named_parts or None), self._named_parts)
        return kept

    @property
    def _named_parts(self) -> list[str]:
        return [*dict.fromkeys(itertools.chain(*self._kept_parts.values()))]

    def _given_limit(self) -> int | None:
        """What is known without making an environment."""
        if self.compiled:
            return self.compiled.max_episode_steps
        if isinstance(self._instance, gymnasium.Env):
            return declared_limit(self._instance)
        limit = self.kwargs.get("max_episode_steps")
        if limit is None:
            return gymnasium.spec(self.id).max_episode_steps if self.id else None
        return None if limit == -1 else checks.integer("max_episode_steps", limit, 1)  # -1 is Gymnasium's "none".

    def _read(self, env: object, engine: str) -> None:
        if isinstance(env, str):
            self._from_id(env, engine)
        elif isinstance(env, _EnvObject):
            self._from_object(env)
        elif callable(env):
            self._from_factory(env)
        elif not is_pettingzoo(env):
            raise TypeError(f"env must be an id, an Env, a VectorEnv, a CompiledEnv or a factory, got {env!r}")
        if is_pettingzoo(env) or isinstance(self.compiled, CompiledGame):
            refuse_several_agents(self.name)

    def _from_id(self, env_id: str, engine: str) -> None:
        spec = registry.find_spec(env_id)
        self.id = spec.id
        self.module = env_id.rpartition(":")[0]
        if isinstance(spec.entry_point, str) and spec.entry_point in TASKS:
            self.kwargs = with_usable_xml_file(self.kwargs)
        try:
            if engine != "gymnasium" or registry.is_registered_compiled(spec):
                self.compiled = registry.compiled_twin(spec, self.kwargs)
        except NoTwinError as reason:
            if engine == "compiled":
                raise ValueError(f"engine='compiled', but {reason}") from None
            warnings.warn(f"{spec.id} runs in Gymnasium's own environment, since {reason}", stacklevel=4)
        if not (self.compiled and registry.is_registered_compiled(spec)):
            self._factory = functools.partial(_make_registered, copy.copy(spec), self.kwargs)

    def _from_object(self, env: _EnvObject) -> None:
        if isinstance(env, EnvDefinition):
            self.compiled = env
        else:
            self._from_instance(env)

    def _from_instance(self, env: object) -> None:
        if self.workers:
            raise ValueError("workers needs an id or a factory; an environment object stays in this process")
        self._instance = env

    def _from_factory(self, factory: Callable[[], object]) -> None:
        made = None if self.workers else factory()
        if isinstance(made, EnvDefinition | VectorEnv):
            self._from_object(made)
        else:
            self._factory = functools.partial(_make_single, factory)
            self._instance = None if self.workers else _make_single(lambda: made)
        self._owned = True

    @property
    def instance(self) -> gymnasium.Env | VectorEnv | None:
        """The user's object, or the first one that their factory made, until a stepper takes that."""
        return self._instance

    @property
    def name(self) -> str:
        return self.id or "the given environment"

    @functools.cached_property
    def may_give_masks(self) -> bool:
        """Only a compiled environment says beforehand that it never will."""
        return self.compiled is None or layout_for(self.compiled).mask_size > 0

    @property
    def fixed_num_envs(self) -> int | None:
        """How many environments an object holds; None where any number can be made."""
        if self._factory or self.compiled:
            return None
        return self._instance.num_envs if isinstance(self._instance, VectorEnv) else 1

    def portable(self) -> "EnvSource":
        """What another process needs to make these environments."""
        source = copy.copy(self)
        source._instance = None
        return source

    def check_num_envs(self, num_envs: object) -> int:
        count = checks.integer("num_envs", num_envs, 1, MAX_ENVS)
        if self.fixed_num_envs not in (None, count):
            raise ValueError(
                f"num_envs is {count}, but the environment object holds {self.fixed_num_envs};"
                " for another number pass a factory, such as lambda: MyEnv()"
            )
        return count

    def _next_env(self) -> gymnasium.Env:
        if self._factory is None:
            return self._instance
        first = self._instance
        self._instance = None
        return self._factory() if first is None else first

    @contextlib.contextmanager
    def single(self, rendered: bool) -> Iterator[gymnasium.Env]:
        """One Gymnasium environment, closed afterwards unless it is the user's object."""
        if isinstance(self._instance, VectorEnv):
            raise TypeError("env must be a single environment here: an id, an Env, a CompiledEnv or a factory")
        if rendered and self._robot:
            env: gymnasium.Env = RenderedEnv(self._robot, "rgb_array")
        elif rendered and self._game:
            env = atari.SingleGame(self._game, "rgb_array")
        elif rendered and self.id and "render_mode" not in self.kwargs:
            spec = gymnasium.spec(self.id)
            if registry.is_registered_compiled(spec):
                raise ValueError(f"{self.id} is a compiled environment, which has no pictures to render")
            env = _make_registered(spec, {**self.kwargs, "render_mode": "rgb_array"})
        else:
            env = self._next_env()
        with contextlib.closing(env) if self._factory else contextlib.nullcontext():
            yield env

    def open(self, num_envs: int, info_keys: Sequence[str] = (), threads: int = 1) -> Stepper:
        stepper = self._new_stepper(num_envs, info_keys, threads)
        self.time_limit = self.time_limit or stepper.time_limit
        try:
            stepper.observe(self.observed(stepper.observation_space))
        except BaseException:
            stepper.close()
            raise
        self.part_order = stepper.observation_space  # Later ones, also in other processes, must agree with this.
        return stepper

    def _new_stepper(self, num_envs: int, info_keys: Sequence[str], threads: int) -> Stepper:
        if self._game:
            if self.workers:
                warnings.warn("workers does nothing for an Atari game, which runs on threads", stacklevel=3)
                self.workers = 0
            return atari.AtariStepper(self._game, num_envs, info_keys, threads)
        if self.compiled:
            return CompiledStepper(self.compiled, num_envs, info_keys)
        if isinstance(self._instance, VectorEnv):
            return VectorStepper(self._instance, info_keys, self._owned)
        if self._factory and self.workers:
            return WorkerStepper(self._factory, num_envs, info_keys, self.workers)
        envs = [self._next_env() for _ in range(num_envs)]
        return ListStepper(envs, info_keys, owned=self._factory is not None)

    def vector(self, num_envs: int, mode: AutoresetMode, threads: int, wrapper: _Wrap = _as_it_is) -> VectorEnv:
        """`wrapper` goes around each environment that is not compiled."""
        envs = self._new_vector(num_envs, mode, threads, wrapper)
        if self.id:  # From which `gymnasium.make_vec` makes the same task.
            spec = gymnasium.spec(self.id)
            resets = {"autoreset_mode": mode.value}
            shape = {"num_envs": num_envs, "vectorization_mode": "sync", "vector_kwargs": resets}
            kwargs = spec.kwargs | self.kwargs | shape
            envs.spec = dataclasses.replace(spec, kwargs=kwargs, max_episode_steps=self.time_limit)
        return envs

    def _new_vector(self, num_envs: int, mode: AutoresetMode, threads: int, wrapper: _Wrap) -> VectorEnv:
        if self.compiled:
            return CompiledVectorEnv(self.compiled, num_envs, mode, threads)
        if isinstance(self._instance, VectorEnv):
            raise TypeError("env is already a VectorEnv; make_vec takes an id, an Env, a CompiledEnv or a factory")
        if self._factory and self.workers:
            return WorkerVectorEnv(
                functools.partial(_make_wrapped, self._factory, wrapper), num_envs, mode, self.workers
            )
        return local_vector(functools.partial(_make_wrapped, self._next_env, wrapper), num_envs, mode)


def make_vec(
    env: EnvLike,
    num_envs: int = 1,
    *,
    env_kwargs: Mapping[str, Any] | None = None,
    engine: str = "auto",
    workers: int = 0,
    threads: int | None = None,
    autoreset_mode: str | AutoresetMode = "next_step",
) -> VectorEnv:
    """Make a Gymnasium VectorEnv of `num_envs` copies, which is compiled if the task has a compiled form.

    `env` may have any form that an agent takes, except a VectorEnv. Every call returns fresh arrays. For an id, the
    result's `spec` makes the same task in `gymnasium.make_vec`.

    `autoreset_mode` says what happens after an episode ends. It is Gymnasium's AutoresetMode or one of these:

    - "next_step": the next call ignores that environment's action, and returns a new first observation with reward 0.
    - "same_step": the call returns the new first observation, and puts the last one in `info["final_obs"]`.
    - "disabled": you must call `reset(options={"reset_mask": mask})` before the next step.

    `workers` spreads environments that are not compiled over that many processes. Compiled ones use up to `threads`
    threads, or every core if that is None. After a step on several threads, those spin for a few tenths of a
    millisecond in case another step follows.

    A compiled environment cannot render, and takes no reset option but "reset_mask". Its `info` has only its
    `info_keys`. Action masks are passed on, and it is up to you to follow them.

    An Atari game gives Gymnasium's raw frames. With `engine="atari"` it gives preprocessed ones, with raw rewards and
    whole games.
    """
    if autoreset_mode in [*AutoresetMode, *(mode.value for mode in AutoresetMode)]:
        mode = AutoresetMode(autoreset_mode)
    else:
        mode = _AUTORESET_MODES[checks.choice("autoreset_mode", autoreset_mode, _AUTORESET_MODES)]
    source = EnvSource(env, env_kwargs, engine, workers)
    return source.vector(source.check_num_envs(num_envs), mode, thread_count(threads))
