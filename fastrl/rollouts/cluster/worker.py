"""What a Ray worker does with its share of a call.

Messages are pickled here, since arrays from Ray's store are read-only, which Numba would compile for anew.
"""

import functools
import traceback
import warnings

import cloudpickle
import numpy as np

import fastrl
from fastrl._base.treefile import Tree
from fastrl._ext.rollout import Batch, Outcomes, Population
from fastrl.policies.actor import Actor
from fastrl.rollouts.recipe import LocalEngine, Recipe

# The noise table and the kernels' results depend on these.
VERSIONS = f"fastrl {fastrl.__version__} with NumPy {np.__version__}"


class Worker:
    def __init__(self, recipe: Recipe, threads: int) -> None:
        self._recipe = recipe
        self._threads = threads
        self._engines: dict[tuple[int, int], LocalEngine] = {}
        self._noise: object = None

    def _engine(self, count: int, first_env: int = 0) -> LocalEngine:
        if (count, first_env) not in self._engines:
            self._engines[count, first_env] = self._recipe.open(count, self._threads, first_env)
        return self._engines[count, first_env]

    def _whole(self, common: Population, own: Population) -> Population:
        self._noise = common.noise  # Holding a table keeps it in the machine's shared memory.
        return own._replace(center=common.center, noise=common.noise)

    def play(self, actor: Actor, common: Population, explore: bool, own: Population) -> tuple[Outcomes, np.ndarray]:
        return self._engine(self._recipe.num_envs).play(actor, self._whole(common, own), explore)

    def record(self, actor: Actor, common: Population, horizon: int, own: Population) -> tuple[Batch, np.ndarray]:
        return self._engine(self._recipe.num_envs).record(actor, self._whole(common, own), horizon)

    def collect(
        self, actor: Actor, steps: int, first_env: int, count: int, state: Tree
    ) -> tuple[Batch, np.ndarray, Tree, bool]:
        """The batch, its info, the state after it, and whether the episodes went on from `state`."""
        engine = self._engine(count, first_env)
        # A Gymnasium environment's episodes exist only in the worker that has stepped them so far.
        holds_them = not self._recipe.source.compiled and engine.state_dict() == state
        stored = {name: value for name, value in state.items() if name != "fresh"}
        went_on = holds_them or engine.load_state_dict(stored)
        return *engine.collect(actor, steps), engine.state_dict(), went_on


@functools.lru_cache(maxsize=16)
def _worker_for(versions: str, run: str, recipe: bytes, threads: int) -> Worker:
    if versions != VERSIONS:
        raise ValueError(f"a worker has {VERSIONS}, but the coordinator has {versions}; install the same on all")
    return Worker(cloudpickle.loads(recipe), threads)


def work(identity: tuple[str, str, bytes], threads: int, method: str, common: bytes, own: bytes) -> bytes:
    """(result, error, warnings) of a Worker's method."""
    result = failure = None
    with warnings.catch_warnings(record=True) as caught:
        try:
            result = getattr(_worker_for(*identity, threads), method)(
                *cloudpickle.loads(common), *cloudpickle.loads(own)
            )
        except Exception as error:
            error.add_note(f"On a Ray worker:\n{traceback.format_exc()}")
            failure = error
    return cloudpickle.dumps((result, failure, [str(each.message) for each in caught if each.category is UserWarning]))


class Keeper:
    """A process of its own, for environments whose state cannot travel."""

    def work(self, identity: tuple[str, str, bytes], threads: int, method: str, common: bytes, own: bytes) -> bytes:
        return work(identity, threads, method, common, own)
