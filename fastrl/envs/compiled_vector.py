"""Compiled environments behind Gymnasium's interfaces."""

import copy

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from fastrl._base import seeds
from fastrl.envs.compiled import EnvDefinition
from fastrl.envs.compiled_goals import CompiledGoalFunction
from fastrl.envs.goals import FUNCTIONS
from fastrl.envs.layout import decoded, row_of
from fastrl.envs.lockstep import Lockstep
from fastrl.envs.masks import MASK_KEY
from fastrl.envs.results import info_of
from fastrl.envs.runtime import Runtime
from fastrl.envs.spaces import Action, ActionCodec, Info, Observation, Options, nested, unnested
from fastrl.envs.vector_arguments import Seeds, split_reset_mask, spread_seeds


def _offer_goal_functions(owner: gymnasium.Env | VectorEnv, env: EnvDefinition) -> None:
    """Only those that it has, since other libraries look for them by name."""
    for name in FUNCTIONS:
        if function := getattr(env, name):
            setattr(owner, name, CompiledGoalFunction(name, function, env.observation_space).as_in_gymnasium)


class CompiledVectorEnv(VectorEnv):
    """Copies of a compiled environment, all stepped by one kernel call on each thread."""

    def __init__(
        self, env: EnvDefinition, num_envs: int, autoreset_mode: AutoresetMode, threads: int = 1, wrapped: bool = False
    ) -> None:
        """If it is `wrapped`, a time limit around it may end an episode at any step."""
        runtime = Runtime(env)
        self._layout = runtime.layout
        self._episodes = runtime.new_episodes(seeds.streams(np.random.default_rng(), num_envs))
        self._lockstep = Lockstep(runtime, self._episodes, threads, any_may_be_last=wrapped)
        self._actions = ActionCodec(env.action_space)
        self._batch_shape = (num_envs, *(env.observation_space.shape or ()))
        self._ended = np.zeros(num_envs, bool)
        self._started = np.zeros(num_envs, bool)
        self.num_envs = num_envs
        self.autoreset_mode = autoreset_mode
        self.max_episode_steps = env.max_episode_steps
        self.metadata = {"autoreset_mode": autoreset_mode, "render_modes": []}
        self.single_observation_space = copy.deepcopy(env.observation_space)
        self.single_action_space = copy.deepcopy(env.action_space)
        self.observation_space = batch_space(env.observation_space, num_envs)
        self.action_space = batch_space(env.action_space, num_envs)
        _offer_goal_functions(self, env)

    @property
    def states(self) -> np.ndarray:
        """A row for each environment."""
        return self._episodes.states

    def reset(self, *, seed: Seeds = None, options: Options | None = None) -> tuple[Observation, Info]:
        mask, others = split_reset_mask(options, len(self._ended))
        if others:
            raise ValueError(f"a compiled environment has no reset option {min(others)!r}; use engine='gymnasium'")
        for env, own_seed in enumerate(spread_seeds(seed, len(mask))):
            if mask[env] and own_seed is not None:
                self._episodes.streams[env] = seeds.streams(np.random.default_rng(own_seed), 1)[0]
        self._lockstep.advance(mask)
        self._ended &= ~mask
        self._started |= mask
        return self._observations(), self._info(mask)

    def step(self, actions: Action) -> tuple[Observation, np.ndarray, np.ndarray, np.ndarray, Info]:
        # count_nonzero is far cheaper to call than all() and any(), which shows with few environments.
        if np.count_nonzero(self._started) < self.num_envs:
            raise gymnasium.error.ResetNeeded("call reset() before step()")
        if self.autoreset_mode == AutoresetMode.DISABLED and np.count_nonzero(self._ended):
            raise gymnasium.error.ResetNeeded(
                f"env {self._ended.argmax()} has ended; call reset(options={{'reset_mask': mask}}) before step()"
            )
        rows = self._actions.encode(actions, self._ended.shape, used=~self._ended)
        rewards, terminated, truncated = self._lockstep.advance(self._ended, rows)
        ended = terminated | truncated
        info: Info = {}
        if self.autoreset_mode != AutoresetMode.SAME_STEP:
            self._ended = ended
        elif np.count_nonzero(ended):
            last = self._observations()
            finals = np.empty(len(ended), object)
            for env in ended.nonzero()[0]:
                finals[env] = row_of(last, env)
            info = {
                "final_obs": finals,
                "_final_obs": ended,
                "final_info": self._info(ended),
                "_final_info": ended.copy(),
            }
            self._lockstep.advance(ended)
        if self._layout.info:
            info |= self._info(self._started)
        return self._observations(), rewards, terminated, truncated, info

    def _info(self, given: np.ndarray) -> Info:
        """Gymnasium's columns, for the environments that are `given`. A logged NaN counts as not given."""
        layout = self._layout
        states = self._episodes.states
        info = {}
        for key, values in zip(layout.logged, states[:, layout.logged_columns].T, strict=True):
            info[f"_{key}"] = known = given & ~np.isnan(values)
            info[key] = np.where(known, values, 0.0)
        if layout.gives_mask:
            info[f"_{MASK_KEY}"] = given.copy()
            info[MASK_KEY] = states[:, layout.given_mask_columns].astype(np.int8)
        return info

    def _observations(self) -> Observation:
        if self._layout.observation:
            return decoded(self.single_observation_space, self._episodes.observations)
        return self._episodes.observations.astype(self.observation_space.dtype).reshape(self._batch_shape)


class CompiledSingleEnv(gymnasium.Env):
    """One compiled environment, as `gymnasium.make` returns it for a registered id."""

    def __init__(self, env: EnvDefinition) -> None:
        self._vector = CompiledVectorEnv(env, 1, AutoresetMode.DISABLED, wrapped=True)
        self._info_keys = env.info_keys
        self.observation_space = self._vector.single_observation_space
        self.action_space = self._vector.single_action_space
        _offer_goal_functions(self, env)

    def reset(self, *, seed: int | None = None, options: Options | None = None) -> tuple[Observation, Info]:
        super().reset(seed=seed)
        observations, infos = self._vector.reset(seed=seed, options=options)
        return row_of(observations, 0), info_of(infos, 0, self._info_keys)

    def step(self, action: Action) -> tuple[Observation, float, bool, bool, Info]:
        space = self.action_space
        batch = nested(space, {keys: [part] for keys, part in unnested("action", space, action).items()})
        observations, rewards, terminated, truncated, infos = self._vector.step(batch)
        info = info_of(infos, 0, self._info_keys)
        return row_of(observations, 0), float(rewards[0]), bool(terminated[0]), bool(truncated[0]), info
