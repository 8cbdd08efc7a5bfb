"""One step's forward passes, shared among threads where the network is large enough to pay for them."""

from collections.abc import Callable

import numpy as np

from fastrl._base.threads import run_on_threads, worthwhile_threads
from fastrl._ext.rollout import Workspace
from fastrl.envs.workers import shares
from fastrl.policies.actor import Actor, Acts, RowByRow


class SharedActing:
    """For `count` environments. The result is the same on any number of threads."""

    def __init__(self, actor: Actor, count: int, threads: int) -> None:
        self.workspace = actor.new_workspace(rows=count)
        parts = worthwhile_threads(threads, count, count * actor.spec.multiplications)
        self._shares = shares(count, parts) if parts > 1 else []
        memories = self.workspace.memories
        self._workspaces = [actor.new_workspace()._replace(memories=memories[envs]) for envs in self._shares]

    def run(self, job: Callable[[slice, Workspace], Acts]) -> Acts:
        """`job` acts for some of the environments."""
        if not self._shares:
            return job(slice(None), self.workspace)
        parts = run_on_threads(lambda i: job(self._shares[i], self._workspaces[i]), len(self._shares))
        return Acts(*map(np.concatenate, zip(*parts, strict=True)))

    def act(self, act: Callable[..., Acts], *arrays: np.ndarray) -> Acts:
        """A Behaviour's `act`, on its rows, masks, ages and streams."""
        if not (self._shares and isinstance(act, RowByRow)):
            return act(*arrays, self.workspace)
        return self.run(lambda envs, workspace: act.for_envs(envs, *(array[envs] for array in arrays), workspace))
