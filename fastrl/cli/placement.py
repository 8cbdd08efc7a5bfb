"""Decides where seeds and trials train: one after another, side by side on the cores, or on a cluster."""

import dataclasses
import os
import warnings
from collections.abc import Sequence
from pathlib import Path

from fastrl._base.paths import full_path
from fastrl._base.threads import core_count, thread_count
from fastrl.cli.cluster_seats import Cluster, RemoteSeat
from fastrl.cli.options import Arguments
from fastrl.runs.seats import Job, Seat, deal_cores
from fastrl.training.agent import AnyAgent


@dataclasses.dataclass(frozen=True)
class InTurn:
    """In this process. Each seed has the whole machine, or spreads its environments over the whole cluster."""

    cluster: str | None = None


@dataclasses.dataclass(frozen=True)
class SideBySide:
    seats: int
    cores_each: int
    cluster: Cluster | None = None

    def new_seat(self, pickled_training: bytes) -> Seat | RemoteSeat:
        job = Job(pickled_training, os.getcwd(), self.cores_each, core_count())
        return RemoteSeat(self.cluster, job) if self.cluster else Seat(job)


def _files_among(arguments: Arguments) -> list[Path]:
    """Such as demonstrations, or a policy to start from."""
    values = [*arguments.values(), *(arguments.get("env_kwargs") or {}).values()]
    paths = [full_path(value) for value in values if isinstance(value, str) and value]
    return [path for path in paths if os.path.exists(path)]


def _cores_needed(arguments: Arguments) -> int:
    threads = arguments.get("threads")
    return max(thread_count(1 if threads is None else threads), arguments.get("workers") or 0)


def _on_this_machine(wanted: int, cores_needed: int) -> InTurn | SideBySide:
    seats, cores_each = deal_cores([core_count()], wanted, cores_needed)
    return SideBySide(seats, cores_each) if seats > 1 else InTurn()


def plan_trials(arguments: Arguments, wanted: int, out: Path, address: str | None) -> InTurn | SideBySide:
    """For up to `wanted` at once. On a cluster, each keeps its environments on its own machine."""
    cores_needed = _cores_needed(arguments)
    if address is None:
        return _on_this_machine(wanted, cores_needed)
    cluster = Cluster(address)
    seats, cores_each = deal_cores(cluster.cores, wanted, cores_needed)
    if not seats:
        raise ValueError(f"no machine of the cluster has the {cores_needed} cores that a trial needs")
    if obstacle := cluster.obstacle(out, _files_among(arguments)):
        raise ValueError(f"the trials cannot train on the cluster, since {obstacle}")
    return SideBySide(seats, cores_each, cluster)


def plan_seeds(
    algorithm: type[AnyAgent],
    arguments: Arguments,
    seeds: Sequence[int],
    out: Path,
    jobs: int | None,
    address: str | None,
) -> InTurn | SideBySide:
    wanted = min(len(seeds), jobs or len(seeds))
    cores_needed = _cores_needed(arguments)
    if address is None:
        return _on_this_machine(wanted, cores_needed)

    cluster = Cluster(address)
    seats, cores_each = deal_cores(cluster.cores, wanted, cores_needed)
    if not seats:
        obstacle: str | None = f"no machine has the {cores_needed} cores that a seed needs"
    # Few seeds would leave most of the cluster idle, where one seed's environments could fill it.
    elif algorithm.uses_clusters and (wanted == 1 or (jobs is None and wanted < sum(cluster.cores) // cores_needed)):
        return InTurn(address)
    elif (obstacle := cluster.obstacle(out, _files_among(arguments))) is None:
        return SideBySide(seats, cores_each, cluster)
    if not algorithm.uses_clusters:
        raise ValueError(f"the seeds cannot train on the cluster, since {obstacle}")
    warnings.warn(f"the seeds train in turn, with their environments on the cluster, since {obstacle}", stacklevel=2)
    return InTurn(address)
