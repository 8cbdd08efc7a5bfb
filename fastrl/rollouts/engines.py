"""The two ways to run environments. Both fill the same batches and outcomes."""

from collections.abc import Sequence

from fastrl.envs.source import EnvSource
from fastrl.rollouts.compiled_engine import CompiledEngine
from fastrl.rollouts.gymnasium_engine import GymnasiumEngine

Engine = CompiledEngine | GymnasiumEngine


def open_engine(
    source: EnvSource,
    num_envs: int,
    seed: int,
    threads: int,
    info_keys: Sequence[str] = (),
    max_episode_steps: int | None = None,
) -> Engine:
    """`seed` is for `collect`, and `max_episode_steps` cuts the episodes of `play`."""
    if source.compiled is None:
        return GymnasiumEngine(source, num_envs, seed, info_keys, max_episode_steps)
    if info_keys:
        raise ValueError("log_info needs engine='gymnasium': compiled environments have no info")
    return CompiledEngine(source.compiled, num_envs, seed, threads, max_episode_steps)
