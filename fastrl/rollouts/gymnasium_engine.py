"""Steps any Gymnasium environment in Python, with the compiled forward pass."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence

import numpy as np

from fastrl._base import checks, seeds
from fastrl._base.treefile import Tree
from fastrl._ext.rollout import Batch, Outcomes, Population
from fastrl.envs.source import EnvSource
from fastrl.envs.steppers import Stepper
from fastrl.policies.actor import Actor
from fastrl.rollouts.records import new_batch, new_outcomes

# Where an environment has no time limit, a deterministic policy can go round in circles for ever.
ENDLESS_EPISODE_STEPS = 100_000


def _reset_seeds(streams: np.ndarray) -> list[int]:
    return (streams >> np.uint64(34)).tolist()  # Some environments take only an int32.


class GymnasiumEngine:
    def __init__(
        self, source: EnvSource, num_envs: int, seed: int, info_keys: Sequence[str], max_episode_steps: int | None
    ) -> None:
        self._source, self._num_envs, self._seed, self._info_keys = source, num_envs, seed, info_keys
        self._max_episode_steps = max_episode_steps
        self._stepper: Stepper | None = None
        self._observations: np.ndarray | None = None
        self._starts = 0
        with self._open() as stepper:
            self.spaces = stepper.observation_space, stepper.action_space

    @contextlib.contextmanager
    def _open(self) -> Iterator[Stepper]:
        self._stepper = self._stepper or self._source.open(self._num_envs, self._info_keys)
        try:
            yield self._stepper
        except BaseException:
            self._observations = None  # The episodes are in an unknown state, and any workers are gone.
            if self._source.workers:
                self.close()
            raise

    def _start_episodes(self, stepper: Stepper) -> np.ndarray:
        count = self._num_envs
        env_streams = seeds.streams(seeds.generator(self._seed, "envs", self._starts), count)
        self._policy_streams = seeds.streams(seeds.generator(self._seed, "actions", self._starts), count)
        self._ages, self._returns = np.zeros(count, np.int64), np.zeros(count)
        self._starts += 1
        return stepper.reset(_reset_seeds(env_streams))

    def collect(self, actor: Actor, steps: int) -> tuple[Batch, np.ndarray]:
        """The next `steps` of every environment, and the logged info of the episodes that ended."""
        with self._open() as stepper:
            observations = self._start_episodes(stepper) if self._observations is None else self._observations
            batch = new_batch(actor, steps, self._num_envs, observations.dtype)
            work, info = actor.spec.new_work(), [np.zeros((0, len(self._info_keys)))]
            for t in range(steps):
                batch.samples[t], actions, batch.log_probs[t] = actor.act(observations, self._policy_streams, work)
                step = stepper.step(actions)
                self._returns += step.rewards
                batch.observations[t], batch.next_observations[t] = observations, step.successors
                batch.rewards[t], batch.valid[t] = step.rewards, step.valid
                batch.terminated[t], batch.truncated[t] = step.terminated, step.truncated
                batch.episode_steps[t], batch.episode_returns[t] = self._ages, self._returns
                self._ages += step.valid
                if (ended := step.terminated | step.truncated).any():
                    self._ages[ended], self._returns[ended] = 0, 0.0
                    info.append(step.info[ended])
                observations = step.observations
            self._observations = observations
        return batch, np.concatenate(info)

    def play(self, actor: Actor, population: Population, explore: bool) -> tuple[Outcomes, np.ndarray]:
        """One whole episode for each member, and their logged info.

        Every environment plays one episode per wave. Taking the first to finish would favour short ones.
        """
        outcomes = new_outcomes(actor, population)
        info = np.full((len(outcomes.returns), len(self._info_keys)), np.nan)
        self._observations = None
        with self._open() as stepper:
            for first in range(0, len(info), self._num_envs):
                members = np.arange(first, min(first + self._num_envs, len(info)))
                self._play_wave(stepper, actor, population, explore, members, outcomes, info)
        return outcomes, info

    def _play_wave(
        self,
        stepper: Stepper,
        actor: Actor,
        population: Population,
        explore: bool,
        members: np.ndarray,
        outcomes: Outcomes,
        info: np.ndarray,
    ) -> None:
        seated = np.resize(members, self._num_envs)
        packed = None
        if population.sigmas.any():
            packed = actor.spec.new_packed(self._num_envs)
            for row, member in zip(packed, members, strict=False):
                noise = population.noise[population.offsets[member] :]
                actor.spec.pack(population.center, row, noise, population.sigmas[member])
        streams = population.streams[seated, 1] if explore else None
        observations = stepper.reset(_reset_seeds(population.streams[members, 0]))
        active, work = np.arange(self._num_envs) < len(members), actor.spec.new_work()
        for age in range(1, (self._max_episode_steps or ENDLESS_EPISODE_STEPS) + 1):
            if (watched := active & population.observed[seated]).any():
                rows, seen = seated[watched], observations[watched]
                deviation = seen - outcomes.means[rows]
                outcomes.means[rows] += deviation / age
                outcomes.squared_deviations[rows] += deviation * (seen - outcomes.means[rows])
            step = stepper.step(actor.act(observations, streams, work, packed)[1], active)
            playing = seated[active]
            outcomes.returns[playing] += step.rewards[active]
            outcomes.lengths[playing], info[playing] = age, step.info[active]
            active &= ~(step.terminated | step.truncated)
            if not active.any():
                return
            observations = step.observations
        if self._max_episode_steps is None:
            message = f"an episode was cut after {ENDLESS_EPISODE_STEPS:,} steps; set max_episode_steps"
            warnings.warn(message, stacklevel=2)

    def state_dict(self) -> Tree:
        return {"started": self._starts > 0, "starts": self._starts}

    def load_state_dict(self, state: Tree) -> bool:
        """Returns whether the running episodes go on where they were."""
        self._starts = checks.integer("starts", state.get("starts", int(state["started"])))
        self._observations = None
        return not state["started"]

    def close(self) -> None:
        stepper, self._stepper, self._observations = self._stepper, None, None
        if stepper:
            stepper.close()
