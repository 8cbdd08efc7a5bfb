"""Seats on the machines of a Ray cluster."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from fastrl.rollouts.cluster.connection import connect
from fastrl.rollouts.cluster.worker import VERSIONS
from fastrl.runs.seats import Job, News, Seat


def _lack(versions: str, paths: Sequence[Path]) -> str | None:
    """Runs on a machine of the cluster."""
    if versions != VERSIONS:
        return f"has {VERSIONS}, not {versions}"
    return next((f"cannot see {path}" for path in paths if not path.exists()), None)


class Cluster:
    def __init__(self, address: str) -> None:
        self.ray = connect(address)
        self._nodes = [node for node in self.ray.nodes() if node["Alive"] and node["Resources"].get("CPU", 0) >= 1]
        self.cores = [int(node["Resources"]["CPU"]) for node in self._nodes]

    def obstacle(self, out: Path, files: Sequence[Path]) -> str | None:
        """Why some machine could not train a seed that writes to `out` and reads those files."""
        out = out.absolute()
        existing = next(folder for folder in (out, *out.parents) if folder.is_dir())
        place_on = self.ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy
        probe = self.ray.remote(_lack)
        # Another machine may have a folder of the same name, but not this file in it.
        with tempfile.NamedTemporaryFile(dir=existing, prefix=".fastrl-") as token:
            paths = [Path(token.name), Path(os.getcwd()), *(file.absolute() for file in files)]
            probes = [
                probe.options(num_cpus=0, scheduling_strategy=place_on(node["NodeID"], soft=False)).remote(
                    VERSIONS, paths
                )
                for node in self._nodes
            ]
            for node, answer in zip(self._nodes, probes, strict=True):
                try:
                    lack = self.ray.get(answer)
                except self.ray.exceptions.RayError as error:
                    lack = f"does not answer ({type(error).__name__})"
                if lack:
                    return f"the machine {node['NodeManagerAddress']} {lack}"
        return None


class RemoteSeat:
    """A Seat held by a Ray actor."""

    def __init__(self, cluster: Cluster, job: Job) -> None:
        self._ray = cluster.ray
        self._actor = self._ray.remote(num_cpus=job.own_cores)(Seat).remote(job)
        self._coming_news = self._actor.news.remote()
        self._has_answered = False
        self._is_stopped = False

    def begin(self, task: object) -> None:
        self._actor.begin.remote(task)

    def news(self) -> News:
        ready, _ = self._ray.wait([self._coming_news], timeout=0)
        if not ready:  # On a busy cluster, it may wait for its cores for any length of time.
            return News([], "it never began" if self._is_stopped and not self._has_answered else None)
        try:
            news = self._ray.get(self._coming_news)
        except self._ray.exceptions.RayError as error:
            return News([], f"its Ray actor was lost: {' '.join(str(error).split())}")
        self._has_answered = True
        self._coming_news = self._actor.news.remote()
        return news

    def stop(self) -> None:
        self._is_stopped = True
        self._actor.stop.remote()

    def kill(self) -> None:
        self._ray.wait([self._actor.kill.remote()], timeout=1)
        self._ray.kill(self._actor)
