"""Runs a compiled environment inside the fused kernels, on threads."""

from collections.abc import Callable, Sequence

import numpy as np
from gymnasium import Space

from fastrl._base import seeds
from fastrl._base.buffers import aligned_zeros
from fastrl._base.threads import run_on_threads, worthwhile_threads
from fastrl._base.treefile import Tree
from fastrl._ext import side_by_side
from fastrl._ext.env_calls import TERMINATED, Episodes, Slot
from fastrl._ext.rollout import Batch, Outcomes, Population, Workspace
from fastrl.envs.compiled import EnvDefinition
from fastrl.envs.lockstep import Lockstep
from fastrl.envs.runtime import Runtime
from fastrl.policies.actor import Actor, Behaviour
from fastrl.rollouts.populations import new_outcomes, only_observed, with_noise_array
from fastrl.rollouts.records import new_batch, resumed_memories, stored_memories
from fastrl.rollouts.seating import Station, group_size, neighbours_per_claim, new_station
from fastrl.rollouts.states import NAME, checked_starts, with_memories

Kernel = Callable[..., tuple[int, int]]


class CompiledEngine:
    def __init__(
        self,
        env: EnvDefinition,
        num_envs: int,
        seed: int,
        threads: int,
        max_episode_steps: int | None,
        info_keys: Sequence[str] = (),
        kept: Space | None = None,
    ) -> None:
        """`kept` has the leading parts of the environment's observations, if actors are to see only those."""
        self.spaces = kept or env.observation_space, env.action_space
        self._runtime = Runtime(env, max_episode_steps)
        self._threads = threads
        self._info_keys = info_keys
        self._episodes = self._runtime.new_episodes(seeds.streams(seeds.generator(seed, "envs"), num_envs))
        self._policy_streams = seeds.streams(seeds.generator(seed, "actions"), num_envs)
        self._returns = np.zeros(num_envs)
        self._memories = stored_memories({}, num_envs)
        self._started = False
        self._stations: list[Station] = []
        self._single_stations: list[tuple[Slot, Workspace]] = []

    def collect(self, actor: Actor, steps: int, behaviour: Behaviour | None = None) -> tuple[Batch, np.ndarray]:
        """The next `steps` of every environment, and the logged info of the episodes that ended."""
        behaviour = behaviour or actor.sampling
        num_envs = len(self._returns)
        batch = new_batch(actor, steps, num_envs, np.float32, self._runtime.layout.mask_size)
        logged = self._new_logged(steps, num_envs)
        batch.memories[0] = resumed_memories(self._memories, actor)
        # On copies, so that a fault leaves the environments as they were.
        episodes = Episodes(*(array.copy() for array in self._episodes))
        streams = self._policy_streams.copy()
        returns = self._returns.copy()
        if not self._started:
            Lockstep(self._runtime, episodes).advance(np.ones(num_envs, bool))
        arguments = (actor.head, behaviour.argument, episodes, streams, returns, batch, logged)
        threads = 1 if behaviour.single_threaded else self.threads_for(actor, num_envs, steps)
        if behaviour.grouped:
            share = neighbours_per_claim(self._runtime, num_envs, threads)
            stations = self._stations_for(actor, threads)
            self._run_groups(behaviour.kernel, (*arguments, share), stations, True, num_envs, "env")
        else:
            self._run_singly(behaviour.kernel, arguments, actor, threads)
        self._episodes = episodes
        self._policy_streams = streams
        self._returns = returns
        self._started = True
        if actor.spec.recurrent:
            self._memories = batch.next_memories[-1] * ~(batch.terminated[-1] | batch.truncated[-1])[:, None]
        endings = np.flatnonzero(batch.terminated | batch.truncated)  # Far quicker than a mask over two axes.
        rows = logged.reshape(steps * num_envs, logged.shape[2])
        return batch, self._runtime.info(rows.take(endings, axis=0), self._info_keys)

    def _new_logged(self, *shape: int) -> np.ndarray:
        return np.empty((*shape, len(self._runtime.layout.logged)))

    def play(self, actor: Actor, population: Population, explore: bool) -> tuple[Outcomes, np.ndarray]:
        """One whole episode for each member, and their logged info."""
        return self._play(actor, population, explore, new_batch(actor, 0, 0, np.float32))

    def record(self, actor: Actor, population: Population, horizon: int) -> tuple[Batch, np.ndarray]:
        """A sampled episode for each member, as a column padded or cut to `horizon`, and their logged info."""
        mask_size = self._runtime.layout.mask_size
        batch = new_batch(actor, horizon, len(population.offsets), np.float32, mask_size, padded=True)
        outcomes, info = self._play(actor, population, True, batch)
        batch.valid[:] = np.arange(horizon)[:, None] < outcomes.lengths
        return batch, info[np.argsort(outcomes.lengths, kind="stable")]  # In the order of the endings.

    def _play(self, actor: Actor, population: Population, explore: bool, batch: Batch) -> tuple[Outcomes, np.ndarray]:
        outcomes = new_outcomes(actor, population)
        shared = population.rank > 0 or not population.sigmas.any()
        episodes = len(outcomes.returns)
        steps = min(self._runtime.task.max_episode_steps, population.max_steps)
        threads = self.threads_for(actor, episodes, steps)
        stations = self._stations_for(actor, threads)
        if shared:
            for station in stations:
                actor.spec.pack(population.center, station.group.packed[0])
        members = with_noise_array(population)
        logged = self._new_logged(episodes)
        arguments = (actor.network, actor.head, members, shared, explore, threads, outcomes, batch, logged)
        self._run_groups(side_by_side.play, arguments, stations, shared, episodes, "the env of episode")
        return only_observed(outcomes, population), self._runtime.info(logged, self._info_keys)

    def threads_for(self, actor: Actor, jobs: int, steps: int) -> int:
        step_cost = actor.spec.multiplications + self._runtime.step_cost
        return worthwhile_threads(self._threads, jobs, jobs * steps * step_cost)

    def _stations_for(self, actor: Actor, threads: int) -> list[Station]:
        while len(self._stations) < threads:
            self._stations.append(new_station(self._runtime, actor))
        return self._stations[:threads]

    def _run_groups(
        self, kernel: Kernel, arguments: tuple, stations: list[Station], shared: bool, jobs: int, unit: str
    ) -> None:
        size = group_size(self._runtime, stations[0].group, shared, jobs, len(stations))
        common = (self._runtime.task, *arguments, aligned_zeros((1,), np.int64))
        results = run_on_threads(lambda thread: kernel(*common, stations[thread].group, size), len(stations))
        for (status, job), (group, slots) in sorted(zip(results, stations, strict=True), key=lambda pair: pair[0][1]):
            seat = np.argmax(group.jobs == job) if status > TERMINATED else 0
            self._runtime.raise_fault(status, f"{unit} {job}", slots[seat])

    def _run_singly(self, kernel: Kernel, arguments: tuple, actor: Actor, threads: int) -> None:
        stations = self._single_stations
        while len(stations) < threads:
            stations.append((self._runtime.new_slot(), actor.new_workspace()))
        common = (self._runtime.task, *arguments, aligned_zeros((1,), np.int64))
        results = run_on_threads(lambda thread: kernel(*common, *stations[thread]), threads)
        for thread, (status, env) in sorted(enumerate(results), key=lambda pair: pair[1][1]):
            self._runtime.raise_fault(status, f"env {env}", stations[thread][0])

    def state_dict(self) -> Tree:
        arrays = {**self._episodes._asdict(), "policy_streams": self._policy_streams, "returns": self._returns}
        arrays |= {"memories": self._memories} if self._memories.size else {}
        return {"started": self._started, **{name: array.copy() for name, array in arrays.items()}}

    def check_state(self, state: Tree) -> None:
        self._checked(state)

    def _checked(self, state: Tree) -> Tree | None:
        """A copy, or None for the state of the other engine."""
        checked_starts(state)
        if "states" not in state:
            return None
        memories = stored_memories(state, len(self._returns))
        live = self.state_dict() | {"memories": memories}
        return self._runtime.checked_episodes(live, state | {"memories": memories}, NAME)

    def load_state_dict(self, state: Tree) -> bool:
        own = self._checked(state)
        if own is None:
            return not state["started"]
        self._episodes = Episodes(*(own[name] for name in Episodes._fields))
        self._policy_streams = own["policy_streams"]
        self._returns = own["returns"]
        self._memories = own["memories"]
        self._started = own["started"]
        return True

    def set_memories(self, memories: np.ndarray) -> bool:
        return self.load_state_dict(with_memories(self.state_dict(), memories))

    def close(self) -> None:
        self._stations.clear()
        self._single_stations.clear()
