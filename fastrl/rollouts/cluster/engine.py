"""An engine that deals its work out over a Ray cluster, with the results that one machine would give.

For ES, the weights go once to each machine, and each task gets noise offsets and seeds. Returns, lengths and
observation statistics come back. Each machine builds the noise table once, and its workers share it. A generation is
dealt in shrinking shares, four for each task that can run at once. From 64 cores on, the tasks of a compiled
environment get several threads each, which keeps their number low.

On-policy algorithms split their environments, or a batch of episodes, among the workers, and get whole batches back.

Evaluations stay in the user's process, except for the `noiseless_episodes` of ES. The results need one kind of CPU
throughout, because kernels round differently with other vector instructions.
"""

import dataclasses
import itertools
import math
import uuid
import warnings
from collections.abc import Sequence
from typing import Any

import cloudpickle
import numpy as np

from fastrl._base.errors import EnvError
from fastrl._base.treefile import Tree
from fastrl._ext.rollout import Batch, Outcomes, Population
from fastrl.policies.actor import Actor, Behaviour
from fastrl.rollouts.cluster import worker
from fastrl.rollouts.cluster.connection import connect
from fastrl.rollouts.populations import members_of
from fastrl.rollouts.recipe import Recipe
from fastrl.rollouts.records import joined, joined_info
from fastrl.rollouts.states import with_memories

RETRIES = 5
# Each task costs the coordinator time, so beyond this many at once they get more threads instead.
_ENOUGH_SEATS = 32


@dataclasses.dataclass
class Traffic:
    """Totals so far. A broadcast goes once to each machine."""

    tasks: int = 0
    broadcast_bytes: int = 0
    sent_bytes: int = 0
    received_bytes: int = 0


def seating(machines: Sequence[int], threaded: bool) -> tuple[int, int]:
    """How many tasks run at once on machines with these cores, and with how many threads each."""
    cores = max(sum(machines), 1)
    common = math.gcd(*machines) or 1
    most = max(cores // _ENOUGH_SEATS, 1) if threaded else 1
    threads = max(count for count in range(1, most + 1) if common % count == 0)
    return cores // threads, threads


def _even_shares(count: int, parts: int) -> list[slice]:
    parts = min(parts, count)
    return [slice(*ends) for ends in itertools.pairwise(count * part // parts for part in range(parts + 1))]


def _shrinking_shares(count: int, seats: int) -> list[slice]:
    """A half, a quarter and two eighths, each split over the seats: those who finish early even out the rest."""
    ends = [0, count // 2, count * 3 // 4, count * 7 // 8, count]
    rounds = [(first, last - first) for first, last in itertools.pairwise(ends) if last > first]
    return [
        slice(first + part.start, first + part.stop) for first, size in rounds for part in _even_shares(size, seats)
    ]


def _part_of(state: Any, envs: slice) -> Any:
    """Every array in an engine's state has a row for each environment."""
    if isinstance(state, dict):
        return {name: _part_of(value, envs) for name, value in state.items()}
    return state[envs] if isinstance(state, np.ndarray) else state


def _whole_of(parts: Sequence[Any]) -> Any:
    if isinstance(parts[0], dict):
        return {name: _whole_of([part[name] for part in parts]) for name in parts[0]}
    return np.concatenate(parts) if isinstance(parts[0], np.ndarray) else max(parts)


class ClusterEngine:
    """A share carries all that it needs, so Ray can run it again anywhere. Only Gymnasium's episodes stay put."""

    def __init__(self, cluster: str, recipe: Recipe) -> None:
        source = recipe.source
        if source.fixed_num_envs or source.workers:
            raise ValueError("cluster needs an id, a CompiledEnv or a factory of single environments, and no workers")
        try:
            pickled = cloudpickle.dumps(recipe._replace(source=source.portable()))
        except Exception as error:
            raise ValueError(f"env cannot be sent to a cluster: {error}") from None
        self._ray = ray = connect(cluster)
        self._identity = ray.put((worker.VERSIONS, uuid.uuid4().hex, pickled))
        self._task = ray.remote(max_retries=RETRIES)(worker.work)
        self._keepers: list[Any] = []
        self._recipe = recipe
        self._ledger = recipe.open(recipe.num_envs if source.compiled else 1)  # Holds the state, and never steps.
        self._kept_states: list[Tree] | None = None
        self.spaces = self._ledger.spaces
        self.traffic = Traffic()

    def _seating(self) -> tuple[int, int]:
        machines = [int(node["Resources"].get("CPU", 0)) for node in self._ray.nodes() if node["Alive"]]
        return seating(machines, self._recipe.runs_in_kernel)

    def _deal(
        self,
        method: str,
        actor: Actor,
        common: Sequence[object],
        shares: Sequence[tuple],
        threads: int,
        keepers: Sequence[Any] = (),
    ) -> list[tuple]:
        """The results of a Worker's method on the common arguments and each share's own."""
        ray = self._ray
        messages = [cloudpickle.dumps(share) for share in shares]
        broadcast = cloudpickle.dumps((dataclasses.replace(actor), *common))  # Without what the actor has cached.
        stored = ray.put(broadcast)
        runners = [keeper.work for keeper in keepers] or [self._task.options(num_cpus=threads)] * len(shares)
        pending = [
            run.remote(self._identity, threads, method, stored, own) for run, own in zip(runners, messages, strict=True)
        ]
        try:
            replies = ray.get(pending)
        except BaseException as error:
            for each in pending:
                ray.cancel(each)
            if isinstance(error, ray.exceptions.RayError):
                raise EnvError(
                    f"a share failed on the cluster, which gives each {RETRIES} more tries: {error}"
                ) from None
            raise
        self.traffic.tasks += len(shares)
        self.traffic.broadcast_bytes += len(broadcast)
        self.traffic.sent_bytes += sum(map(len, messages))
        self.traffic.received_bytes += sum(map(len, replies))
        results, failures, cautions = zip(*map(cloudpickle.loads, replies), strict=True)
        for message in dict.fromkeys(itertools.chain(*cautions)):
            warnings.warn(message, stacklevel=2)
        for failure in filter(None, failures):
            raise failure
        return list(results)

    def _deal_episodes(self, method: str, actor: Actor, population: Population, argument: int) -> list[tuple]:
        bare = population._replace(center=None, noise=None)  # type: ignore[arg-type]
        seats, threads = self._seating()
        shares = [(members_of(bare, rows),) for rows in _shrinking_shares(len(population.offsets), seats)]
        return self._deal(method, actor, (members_of(population, slice(0)), argument), shares, threads)

    def play(self, actor: Actor, population: Population, explore: bool) -> tuple[Outcomes, np.ndarray]:
        parts, infos = zip(*self._deal_episodes("play", actor, population, explore), strict=True)
        return Outcomes(*map(np.concatenate, zip(*parts, strict=True))), np.concatenate(infos)

    def record(self, actor: Actor, population: Population, horizon: int) -> tuple[Batch, np.ndarray]:
        batches, infos = zip(*self._deal_episodes("record", actor, population, horizon), strict=True)
        return joined(batches), joined_info(batches, infos)

    def collect(self, actor: Actor, steps: int, behaviour: Behaviour | None = None) -> tuple[Batch, np.ndarray]:
        assert behaviour is None, "only sampling policies run on a cluster"
        travels = self._recipe.source.compiled is not None
        seats, threads = self._seating()
        shares = _even_shares(self._recipe.num_envs, len(self._keepers) or seats)
        if not (travels or self._keepers):
            # Without a reserved core, so that a restart or a second agent never waits for one.
            options = {"num_cpus": 0, "scheduling_strategy": "SPREAD", "max_restarts": -1, "max_task_retries": RETRIES}
            keeper = self._ray.remote(**options)(worker.Keeper)
            self._keepers = [keeper.remote() for _ in shares]
        whole = self._ledger.state_dict()
        kept = self._kept_states
        self._kept_states = None
        # A state that no keeper has makes all of them start new episodes.
        fresh = whole if travels else whole | {"fresh": True}
        before = kept or [_part_of(fresh, envs) for envs in shares]
        arguments = [(envs.start, envs.stop - envs.start, state) for envs, state in zip(shares, before, strict=True)]
        results = self._deal("collect", actor, (steps,), arguments, threads, self._keepers)
        batches, infos, states, went_on = zip(*results, strict=True)
        if kept and not all(went_on):
            warnings.warn("a Ray worker was lost: its Gymnasium environments go on with new episodes", stacklevel=2)
        self._ledger.load_state_dict(_whole_of(states))
        self._kept_states = None if travels else list(states)
        return joined(batches), joined_info(batches, infos)

    def state_dict(self) -> Tree:
        return self._ledger.state_dict()

    def check_state(self, state: Tree) -> None:
        self._ledger.check_state(state)

    def load_state_dict(self, state: Tree) -> bool:
        went_on = self._ledger.load_state_dict(state)
        self._kept_states = None
        return went_on

    def set_memories(self, memories: np.ndarray) -> bool:
        return self.load_state_dict(with_memories(self.state_dict(), memories))

    def close(self) -> None:
        self._keepers = []  # Ray ends an actor with its last handle.
        self._kept_states = None
        self._ledger.close()
