"""Steps environments from Python, with the compiled forward pass."""

import contextlib
import copy
import warnings
from collections.abc import Iterator, Sequence
from types import EllipsisType

import numpy as np

from fastrl._base import seeds
from fastrl._base.states import checked_like
from fastrl._base.treefile import Tree
from fastrl._ext.heads import shake_rows
from fastrl._ext.rollout import Batch, Outcomes, Population, Workspace
from fastrl.arrays.replay.hindsight import Verdict
from fastrl.envs.compiled_stepper import CompiledStepper
from fastrl.envs.masks import MaskCodec
from fastrl.envs.source import EnvSource
from fastrl.envs.spaces import ObservationCodec
from fastrl.envs.steppers import Step, Stepper
from fastrl.policies.actor import Actor, Acts, Behaviour
from fastrl.rollouts.acting import SharedActing
from fastrl.rollouts.populations import new_outcomes, only_observed, perturbation_of, with_noise_array
from fastrl.rollouts.records import new_batch, resumed_memories, stored_memories
from fastrl.rollouts.states import checked_starts, checked_tree, with_memories

# Where an environment has no time limit, a deterministic policy can go round in circles for ever.
ENDLESS_EPISODE_STEPS = 100_000


def reset_seeds(streams: np.ndarray) -> list[int]:
    return (streams >> np.uint64(34)).tolist()  # Some environments take only an int32.


def _first_inputs(observations: np.ndarray, actor: Actor) -> np.ndarray:
    if actor.frames:
        return actor.frames.first(observations)
    return actor.extend(observations) if actor.extend else observations


def _extended(step: Step, actor: Actor, before: np.ndarray) -> Step:
    """The step with the network's inputs for observations. `before` are those that it was taken on."""
    if actor.frames:
        successors = actor.frames.following(before, step.successors)
        observations = successors.copy()
        restarted = step.terminated | step.truncated | ~step.valid
        observations[restarted] = actor.frames.first(step.observations[restarted])
        return step._replace(successors=successors, observations=observations)
    if actor.extend is None:
        return step
    successors = actor.extend(step.successors)
    observations = successors.copy()
    restarted = (step.observations != step.successors).any(axis=1)
    if restarted.any():
        observations[restarted] = actor.extend(step.observations[restarted])
    return step._replace(successors=successors, observations=observations)


def _record(
    batch: Batch,
    at: int | tuple[int, np.ndarray],
    envs: np.ndarray | EllipsisType,
    acts: Acts,
    step: Step,
    **others: np.ndarray,
) -> None:
    """Write the rows `envs` of one step to batch[at]."""
    batch.samples[at] = acts.samples[envs]
    batch.log_probs[at] = acts.log_probs[envs]
    batch.next_observations[at] = step.successors[envs]
    batch.next_masks[at] = step.successor_masks[envs]
    batch.rewards[at] = step.rewards[envs]
    batch.valid[at] = step.valid[envs]
    batch.terminated[at] = step.terminated[envs]
    batch.truncated[at] = step.truncated[envs]
    for name, rows in others.items():
        if rows.size:
            getattr(batch, name)[at] = rows[envs]


class SteppedEngine:
    def __init__(
        self,
        source: EnvSource,
        num_envs: int,
        seed: int,
        info_keys: Sequence[str],
        max_episode_steps: int | None,
        first_env: int = 0,
        threads: int = 1,
    ) -> None:
        """With `first_env`, it runs a later part of a larger set of environments."""
        self._source = source
        self._num_envs = num_envs
        self._seed = seed
        self._info_keys = info_keys
        self._max_episode_steps = max_episode_steps
        self._first_env = first_env
        self._threads = threads
        self._stepper: Stepper | None = None
        self._running: Tree | None = None
        self._starts = 0
        self._goal_keys: Sequence[str] | None = None
        # Of each step in the latest batch from `collect`, for the keys given to `follow_goals`.
        self.kept_info = np.zeros((0, num_envs, 0))
        with self._open() as stepper:
            self.spaces = stepper.observation_space, stepper.action_space

    @contextlib.contextmanager
    def _open(self) -> Iterator[Stepper]:
        if self._stepper is None:
            count = self._num_envs
            keys = self._info_keys
            self._stepper = self._source.open(count, keys, self._threads)
            if self._goal_keys is not None:
                self._stepper.follow_goals(self._goal_keys)
        try:
            yield self._stepper
        except BaseException:
            self._running = None  # The episodes are in an unknown state, and any workers are gone.
            if self._source.workers:
                self.close()
            raise

    def follow_goals(self, info_keys: Sequence[str]) -> None:
        """As a Stepper's."""
        with self._open() as stepper:
            stepper.follow_goals(info_keys)
        self._goal_keys = info_keys

    def judge(self, achieved: np.ndarray, desired: np.ndarray, info: np.ndarray) -> Verdict:
        with self._open() as stepper:
            return stepper.judge(achieved, desired, info)

    def _start_episodes(self, stepper: Stepper, actor: Actor) -> Tree:
        first = self._first_env
        count = self._num_envs
        env_streams, streams = (
            seeds.streams(seeds.generator(self._seed, purpose, self._starts), first + count)[first:]
            for purpose in ("envs", "actions")
        )
        self._starts += 1
        observations, masks = stepper.reset(reset_seeds(env_streams))
        return {
            "observations": _first_inputs(observations, actor),
            "masks": masks,
            "streams": streams,
            "ages": np.zeros(count, np.int64),
            "returns": np.zeros(count),
            "memories": stored_memories({}, count),
        }

    def collect(self, actor: Actor, steps: int, behaviour: Behaviour | None = None) -> tuple[Batch, np.ndarray]:
        """The next `steps` of every environment, and the logged info of the episodes that ended."""
        behaviour = behaviour or actor.sampling
        with self._open() as stepper:
            running = self._running or self._start_episodes(stepper, actor)
            observations, masks, ages, returns = (running[key] for key in ("observations", "masks", "ages", "returns"))
            if observations.shape[1] != actor.spec.inputs:
                raise ValueError(f"the stored observations have {observations.shape[1]} of {actor.spec.inputs} inputs")
            batch = new_batch(actor, steps, self._num_envs, observations.dtype, masks.shape[1])
            acting = SharedActing(actor, self._num_envs, self._threads)
            info = [np.zeros((0, len(self._info_keys)))]
            self.kept_info = np.zeros((steps, self._num_envs, len(self._goal_keys or ())))
            memories = acting.workspace.memories
            remembers = actor.spec.recurrent is not None
            memories[:] = resumed_memories(running["memories"], actor)
            for t in range(steps):
                if remembers:
                    batch.memories[t] = memories
                acts = acting.act(behaviour.act, observations, masks, ages, running["streams"])
                step = _extended(stepper.step(acts.actions), actor, observations)
                if behaviour.watch:
                    behaviour.watch(observations, acts, step.valid)
                returns += step.rewards
                batch.observations[t] = observations
                batch.masks[t] = masks
                self.kept_info[t] = step.kept_info
                lesson = stepper.for_training(step)
                _record(batch, t, ..., acts, lesson, episode_steps=ages, episode_returns=returns)
                if lesson is not step:  # A lost life ends no episode.
                    batch.episode_returns[t, lesson.terminated & ~step.terminated] = np.nan
                ages += step.valid
                if (ended := step.terminated | step.truncated).any():
                    ages[ended] = 0
                    returns[ended] = 0.0
                    info.append(step.info[ended])
                if remembers:
                    batch.next_memories[t] = memories
                    memories[ages == 0] = 0
                observations = step.observations
                masks = step.masks
            self._running = {**running, "observations": observations, "masks": masks, "memories": memories}
        return batch, np.concatenate(info)

    def play(self, actor: Actor, population: Population, explore: bool) -> tuple[Outcomes, np.ndarray]:
        """One whole episode for each member, and their logged info.

        Every environment plays one episode per wave. Taking the first to finish would favour short ones.
        """
        return self._play(actor, population, explore, None)

    def record(self, actor: Actor, population: Population, horizon: int) -> tuple[Batch, np.ndarray]:
        """A sampled episode for each member, as a column padded or cut to `horizon`, and their logged info."""
        dtype = np.float32 if self._source.compiled else ObservationCodec(self.spaces[0]).dtype
        batch = new_batch(actor, horizon, len(population.offsets), dtype, MaskCodec(self.spaces[1]).size, padded=True)
        _, info = self._play(actor, population, True, batch)
        cut = batch.valid[-1] & ~(batch.terminated[-1] | batch.truncated[-1])
        if cut.any() and self._max_episode_steps is None:
            warnings.warn(f"an episode was cut after {horizon:,} steps; set max_episode_steps", stacklevel=2)
        batch.truncated[-1] |= cut
        return batch, info[np.nonzero(batch.terminated | batch.truncated)[1]]  # In the order of the endings.

    def _play(
        self, actor: Actor, population: Population, explore: bool, batch: Batch | None
    ) -> tuple[Outcomes, np.ndarray]:
        outcomes = new_outcomes(actor, population)
        population = with_noise_array(population)
        info = np.full((len(outcomes.returns), len(self._info_keys)), np.nan)
        self._running = None
        with self._open() as stepper:
            for first in range(0, len(info), self._num_envs):
                members = np.arange(first, min(first + self._num_envs, len(info)))
                self._play_wave(stepper, actor, population, explore, members, outcomes, info, batch)
        return only_observed(outcomes, population), info

    def _play_wave(
        self,
        stepper: Stepper,
        actor: Actor,
        population: Population,
        explore: bool,
        members: np.ndarray,
        outcomes: Outcomes,
        info: np.ndarray,
        batch: Batch | None,
    ) -> None:
        seated = np.resize(members, self._num_envs)
        packed = None
        if population.sigmas.any():
            packed = actor.spec.new_packed(self._num_envs)
            for row, member in zip(packed, members, strict=False):
                noise = perturbation_of(actor, population, member)
                actor.spec.pack(population.center, row, noise, population.sigmas[member])
        streams = population.streams[seated, 1]
        observations, masks = stepper.reset(reset_seeds(population.streams[members, 0]))
        if actor.needs_python:
            observations = _first_inputs(np.resize(observations[: len(members)], observations.shape), actor)
        active = np.arange(self._num_envs) < len(members)
        acting = SharedActing(actor, self._num_envs, self._threads)
        workspace = acting.workspace

        def act(envs: slice, space: Workspace) -> Acts:
            weights = None if packed is None else packed[envs]
            return actor.act(observations[envs], masks[envs], streams[envs] if explore else None, space, weights)

        limit = self._max_episode_steps if batch is None else len(batch.valid)
        last = min(limit or ENDLESS_EPISODE_STEPS, population.max_steps)
        for age in range(1, last + 1):
            if (watched := active & population.observed[seated]).any():
                rows = seated[watched]
                seen = observations[watched]
                deviation = seen - outcomes.means[rows]
                outcomes.means[rows] += deviation / age
                outcomes.squared_deviations[rows] += deviation * (seen - outcomes.means[rows])
            memories = workspace.memories.copy()
            acts = acting.run(act)
            if population.action_noise:
                shake_rows(actor.head, population.action_noise, streams, acts.actions)
            step = stepper.step(acts.actions, active, cut=age == last)
            playing = seated[active]
            if actor.frames:
                step = _extended(step, actor, observations)
            outcomes.returns[playing] += step.rewards[active]
            outcomes.signs[playing] += np.sign(step.rewards[active] - population.survival_bonus).astype(np.int64)
            outcomes.lengths[playing] = age
            info[playing] = step.info[active]
            if batch is not None:
                at = (age - 1, playing)
                before = {"observations": observations, "masks": masks, "memories": memories}
                _record(batch, at, active, acts, step, next_memories=workspace.memories, **before)
                batch.episode_steps[at] = age - 1
                batch.episode_returns[at] = outcomes.returns[playing]
            active &= ~(step.terminated | step.truncated)
            if not active.any():
                return
            masks = step.masks
            if actor.extend:
                observations[active] = actor.extend(step.observations[active])
            else:
                observations = step.observations
        if limit is None and population.max_steps > ENDLESS_EPISODE_STEPS:
            message = f"an episode was cut after {ENDLESS_EPISODE_STEPS:,} steps; set max_episode_steps"
            warnings.warn(message, stacklevel=2)

    def state_dict(self) -> Tree:
        state: Tree = {"started": self._starts > 0, "starts": self._starts}
        if self._running and isinstance(self._stepper, CompiledStepper):
            state |= {"stepper": self._stepper.state_dict(), "running": copy.deepcopy(self._running)}
        return state

    def check_state(self, state: Tree) -> None:
        checked_starts(state)
        self._checked_episodes(state)

    def _checked_episodes(self, state: Tree) -> Tree | None:
        """A copy of the running episodes, if `state` has any that can go on here."""
        if "running" not in state or not isinstance(self._stepper, CompiledStepper):
            return None
        self._stepper.checked(state["stepper"])
        stored = checked_tree("the running episodes", state["running"])
        count = self._num_envs
        inputs = np.shape(stored.get("observations", []))[-1:]
        memories = stored_memories(stored, count)
        masks = np.ones((count, MaskCodec(self.spaces[1]).size), bool)
        expected = {
            "observations": np.zeros((count, *inputs), np.float32),
            "masks": masks,
            "streams": np.zeros(count, np.uint64),
            "ages": np.zeros(count, np.int64),
            "returns": np.zeros(count),
            "memories": memories,
        }
        if np.shape(stored.get("masks", [])) == (count, 0):  # As the first release stored them for MultiBinary actions.
            stored = stored | {"masks": masks}
        return checked_like(expected, stored | {"memories": memories}, "the running episodes")

    def load_state_dict(self, state: Tree) -> bool:
        starts = checked_starts(state)
        running = self._checked_episodes(state)
        if running and isinstance(self._stepper, CompiledStepper):
            self._stepper.load_state_dict(state["stepper"])
            running["masks"] = self._stepper.allowed()
        self._starts = starts
        self._running = running
        return running is not None or not state["started"]

    def set_memories(self, memories: np.ndarray) -> bool:
        return self.load_state_dict(with_memories(self.state_dict(), memories))

    def close(self) -> None:
        if self._stepper and not self._source.compiled:  # A compiled one holds only its state, which stays.
            stepper = self._stepper
            self._stepper = None
            self._running = None
            stepper.close()
