"""The two ways to run environments. Both fill the same batches and outcomes."""

from collections.abc import Sequence

from fastrl.envs.source import EnvSource
from fastrl.rollouts.compiled_engine import CompiledEngine
from fastrl.rollouts.stepped_engine import SteppedEngine

Engine = CompiledEngine | SteppedEngine


def open_engine(
    source: EnvSource,
    num_envs: int,
    seed: int,
    threads: int,
    info_keys: Sequence[str] = (),
    max_episode_steps: int | None = None,
    stepped: bool = False,
) -> Engine:
    """`seed` is for `collect`, and `max_episode_steps` cuts the episodes of `play`.

    `stepped` asks for an engine that can call Python at each step, even if the environment is compiled.
    """
    if source.compiled and info_keys:
        raise ValueError("log_info needs engine='gymnasium': compiled environments have no info")
    if source.compiled is None or stepped:
        return SteppedEngine(source, num_envs, seed, info_keys, max_episode_steps)
    return CompiledEngine(source.compiled, num_envs, seed, threads, max_episode_steps)
