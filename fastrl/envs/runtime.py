"""Gives an environment its code and memory, and turns its faults into exceptions."""

from collections.abc import Sequence

import numpy as np

from fastrl._base import checks
from fastrl._base.buffers import aligned_zeros, frozen
from fastrl._base.errors import NonFiniteError
from fastrl._base.states import checked_like
from fastrl._base.treefile import Tree
from fastrl._ext import env_calls
from fastrl._ext.env_calls import Episodes, Slot, Task
from fastrl.envs.compiled import CompiledEnv, EnvDefinition, layout_for, program_of
from fastrl.envs.layout import blank_observation
from fastrl.envs.spaces import ActionCodec, ObservationCodec
from fastrl.envs.user_functions import defined_at


class Runtime:
    """An environment made ready for kernels."""

    def __init__(self, env: EnvDefinition, max_episode_steps: int | None = None) -> None:
        self.env = env
        self._program = program_of(env)
        self.step_cost = self._program.step_cost
        self.layout = layout_for(env)
        initial_state = self.layout.whole_state(env.initial_state)
        observation = blank_observation(env.observation_space)
        self.state_size = len(initial_state)
        self.action_size = ActionCodec(env.action_space).size
        self.observation_size = len(observation)
        self.task = Task(
            self._program.address,
            frozen([self.state_size, self.action_size, self.observation_size], np.int64),
            frozen(initial_state, np.float64),
            frozen(observation, np.float32),
            int(min(env.max_episode_steps, max_episode_steps or env.max_episode_steps)),
            self.layout.logged_columns.start,
            self.layout.mask_size,
        )

    def __reduce__(self) -> tuple[object, ...]:
        return Runtime, (self.env, self.task.max_episode_steps)  # An address means nothing elsewhere.

    def new_slot(self) -> Slot:
        state = aligned_zeros((self.state_size,), np.float64)
        slot = Slot(
            state,
            aligned_zeros((self.action_size,), np.float64),
            aligned_zeros((self.observation_size,), np.float32),
            aligned_zeros((1,), np.uint64),
            aligned_zeros((self.state_size + 1,), np.float64),
            state[self.layout.allowed_columns],
        )
        self._program.equip(slot)
        return slot

    def new_episodes(self, streams: np.ndarray) -> Episodes:
        """Room for one environment per stream. They are yet to be reset."""
        count = len(streams)
        checks.fits_in_memory(f"num_envs={count}", 8 * count * (self.state_size + self.observation_size))
        states = np.zeros((count, self.state_size))
        observations = np.zeros((count, self.observation_size), "f")
        return Episodes(states, observations, streams, np.zeros(count, np.int64))

    def checked_episodes(self, live: Tree, stored: object, name: str) -> Tree:
        """As `checked_like`, for a tree with the arrays of Episodes. Logged values may be NaN."""
        states = stored.get("states") if isinstance(stored, dict) else None
        if not (isinstance(stored, dict) and isinstance(states, np.ndarray) and states.shape == live["states"].shape):
            return checked_like(live, stored, name)
        logged = self.layout.logged_columns
        others = states.copy()
        others[:, logged] = 0
        checked = checked_like(live, stored | {"states": others}, name)
        checked["states"][:, logged] = states[:, logged]
        return checked

    def info(self, logged: np.ndarray, keys: Sequence[str]) -> np.ndarray:
        """From rows of logged values, a column for each key. It is NaN for those that the environment lacks."""
        info = np.full((len(logged), len(keys)), np.nan)
        for column, key in enumerate(keys):
            if key in self.layout.logged:
                info[:, column] = logged[:, self.layout.logged.index(key)]
        return info

    def report(self, slot: Slot) -> None:
        self._program.report(slot)

    def _origin(self) -> str:
        env = self.env
        return (
            f"; see reset {defined_at(env.reset)} and step {defined_at(env.step)}"
            if isinstance(env, CompiledEnv)
            else ""
        )

    def _shown(self, slot: Slot) -> str:
        """The parts of the observation that are not finite."""
        if not self.layout.observation:
            return f"{slot.observation}{self._origin()}"
        parts = {
            leaf.name: slot.observation[leaf.columns] for leaf in ObservationCodec(self.env.observation_space).leaves
        }
        wrong = ", ".join(f"{name} = {values}" for name, values in parts.items() if not np.isfinite(values).all())
        return f"{wrong}{self._origin()}"

    def raise_fault(self, status: int, where: str, slot: Slot) -> None:
        self.report(slot)
        if status <= env_calls.TERMINATED:
            return
        if status == env_calls.BAD_OBSERVATION:
            raise NonFiniteError(f"{where} returned a NaN or infinite observation: {self._shown(slot)}")
        if status == env_calls.BAD_REWARD:
            raise NonFiniteError(f"{where} returned a NaN or infinite reward: {slot.scratch[0]}{self._origin()}")
        if status == env_calls.BAD_OUTPUT:
            raise NonFiniteError(f"the policy's output is NaN or infinite in {where}: its weights are too large")
        raise self._program.failure("reset" if status == env_calls.RESET_RAISED else "step", where, slot)
