"""The ways to run environments. All fill the same batches and outcomes."""

from collections.abc import Sequence

from fastrl.envs.source import EnvSource
from fastrl.rollouts.cluster.engine import ClusterEngine
from fastrl.rollouts.compiled_engine import CompiledEngine
from fastrl.rollouts.recipe import Recipe
from fastrl.rollouts.stepped_engine import SteppedEngine

Engine = CompiledEngine | SteppedEngine | ClusterEngine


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
    if source.compiled and info_keys:
        raise ValueError("log_info needs engine='gymnasium': compiled environments have no info")
    recipe = Recipe(source, num_envs, seed, info_keys, max_episode_steps, stepped)
    return recipe.open(num_envs, threads) if cluster is None else ClusterEngine(cluster, recipe)
