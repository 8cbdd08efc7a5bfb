"""The ways to run environments. All fill the same batches and outcomes."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from gymnasium import Space

from fastrl._base.treefile import Tree
from fastrl._ext.rollout import Batch, Outcomes, Population
from fastrl.envs.compiled import EnvDefinition, layout_for
from fastrl.envs.results import SUCCESS_KEY
from fastrl.envs.source import EnvSource
from fastrl.policies.actor import Actor, Behaviour
from fastrl.rollouts.cluster.engine import ClusterEngine
from fastrl.rollouts.recipe import Recipe


class Engine(Protocol):
    """Runs environments under an actor. The array after each result is the logged info of the episodes that ended."""

    @property
    def spaces(self) -> tuple[Space, Space]:
        """Of one environment's observations and actions."""

    def collect(self, actor: Actor, steps: int, behaviour: Behaviour | None = None) -> tuple[Batch, np.ndarray]:
        """The next `steps` of every environment. Episodes run on from one call to the next."""

    def play(self, actor: Actor, population: Population, explore: bool) -> tuple[Outcomes, np.ndarray]:
        """One whole episode for each member."""

    def record(self, actor: Actor, population: Population, horizon: int) -> tuple[Batch, np.ndarray]:
        """A sampled episode for each member, as a column padded or cut to `horizon`."""

    def state_dict(self) -> Tree: ...

    def check_state(self, state: Tree) -> None:
        """Raise the ValueError or TypeError that `load_state_dict` would."""

    def load_state_dict(self, state: Tree) -> bool:
        """Returns whether the running episodes go on where they were. On an error nothing changes."""

    def set_memories(self, memories: np.ndarray) -> bool:
        """Replace the running episodes' recurrent states, a row each. Returns whether those episodes go on.

        Gymnasium's do not, just as after `load_state_dict`.
        """

    def close(self) -> None: ...


def _require_logged(env: EnvDefinition, keys: Sequence[str]) -> None:
    logged = layout_for(env).logged
    for key in keys:
        if key == SUCCESS_KEY:  # It is always asked for.
            continue
        if not logged:
            raise ValueError(
                f"log_info names {key!r}, but this compiled environment logs no values:"
                " a built-in task needs engine='gymnasium', and one of your own needs info_keys"
            )
        if key not in logged:
            raise ValueError(f"log_info names {key!r}, but the compiled environment logs only {list(logged)}")


def open_engine(
    source: EnvSource,
    num_envs: int,
    seed: int,
    threads: int,
    info_keys: Sequence[str] = (),
    max_episode_steps: int | None = None,
    stepped: bool = False,
    cluster: str | None = None,
) -> Engine:
    """`seed` is for `collect`, and `max_episode_steps` cuts the episodes of `play`.

    `stepped` asks for an engine that can call Python at each step, even if the environment is compiled.
    """
    if source.compiled:
        _require_logged(source.compiled, info_keys)
    recipe = Recipe(source, num_envs, seed, info_keys, max_episode_steps, stepped)
    return recipe.open(num_envs, threads) if cluster is None else ClusterEngine(cluster, recipe)
