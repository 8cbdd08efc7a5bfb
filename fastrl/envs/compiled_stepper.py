"""A compiled environment one step at a time, for when Python must run between steps."""

from collections.abc import Sequence

import numpy as np

from fastrl._base import seeds
from fastrl._base.treefile import Tree
from fastrl.envs.compiled import EnvDefinition
from fastrl.envs.lockstep import Lockstep
from fastrl.envs.runtime import Runtime
from fastrl.envs.steppers import Step, Stepper


class CompiledStepper(Stepper):
    def __init__(self, env: EnvDefinition, num_envs: int, info_keys: Sequence[str] = ()) -> None:
        super().__init__(num_envs, (env.observation_space, env.action_space), info_keys, env.max_episode_steps)
        self.runtime = runtime = Runtime(env)
        self.episodes = runtime.new_episodes(np.zeros(num_envs, np.uint64))
        self._lockstep = Lockstep(runtime, self.episodes)

    def close(self) -> None:
        """There is nothing to release."""

    def _rows(self) -> np.ndarray:
        """Any parts that are left out come last."""
        return self.episodes.observations[:, : self._observations.size].copy()

    def _reset(self, reset_seeds: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        for env, seed in enumerate(reset_seeds):
            self.episodes.streams[env] = seeds.streams(np.random.default_rng(seed), 1)[0]
        self._lockstep.advance(np.ones(self.num_envs, bool))
        return self._rows(), self.allowed()

    def _step(self, actions: np.ndarray, active: np.ndarray | None, cut: bool) -> Step:
        valid = np.ones(self.num_envs, bool) if active is None else active.copy()
        rewards, terminated, truncated = self._lockstep.advance(~valid, actions)
        successors = self._rows()
        successor_masks = self.allowed()
        info = self.runtime.info(self.episodes.states[:, self.runtime.layout.logged_columns], self.info_keys)
        if (ended := terminated | truncated).any():
            self._lockstep.advance(ended)
        observations = self._rows()
        masks = self.allowed()
        ends = terminated, truncated
        return Step(successors, rewards, *ends, valid, observations, info, successor_masks, masks, self._blank_kept())

    def allowed(self) -> np.ndarray:
        """The present masks. An environment that is yet to be reset allows everything."""
        layout = self.runtime.layout
        if not layout.mask_size:
            return self._open_masks()
        masks = self.episodes.states[:, layout.allowed_columns] != 0
        masks[~masks.any(axis=1)] = True
        return masks

    def state_dict(self) -> Tree:
        return {name: array.copy() for name, array in self.episodes._asdict().items()}

    def checked(self, state: Tree) -> Tree:
        return self.runtime.checked_episodes(self.state_dict(), state, "the environments' state")

    def load_state_dict(self, state: Tree) -> None:
        for name, stored in self.checked(state).items():
            getattr(self.episodes, name)[:] = stored
