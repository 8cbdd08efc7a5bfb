"""How to open an engine, here or in another process."""

from collections.abc import Sequence
from typing import NamedTuple

from fastrl.envs.source import EnvSource
from fastrl.rollouts.compiled_engine import CompiledEngine
from fastrl.rollouts.stepped_engine import SteppedEngine

LocalEngine = CompiledEngine | SteppedEngine


class Recipe(NamedTuple):
    source: EnvSource
    num_envs: int
    seed: int
    info_keys: Sequence[str]
    max_episode_steps: int | None
    stepped: bool

    @property
    def runs_in_kernel(self) -> bool:
        return self.source.compiled is not None and not self.stepped

    def open(self, count: int, threads: int = 1, first_env: int = 0) -> LocalEngine:
        """For `count` of the environments. A compiled engine's part comes with its state, not from `first_env`."""
        if self.source.compiled and self.runs_in_kernel:
            env = self.source.compiled
            kept = self.source.kept(env.observation_space)
            return CompiledEngine(env, count, self.seed, threads, self.max_episode_steps, self.info_keys, kept)
        return SteppedEngine(self.source, count, self.seed, self.info_keys, self.max_episode_steps, first_env, threads)
