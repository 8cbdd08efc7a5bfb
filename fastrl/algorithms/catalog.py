"""The algorithms by name, and loading whichever one a checkpoint holds."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from fastrl._base import checks
from fastrl._base.treefile import FilePath, read_tree
from fastrl.algorithms.core.agent import Agent
from fastrl.algorithms.core.settings import as_data
from fastrl.algorithms.ddpg import DDPG
from fastrl.algorithms.diverse import Diverse
from fastrl.algorithms.dqn import DQN
from fastrl.algorithms.es import ES
from fastrl.algorithms.gail import GAIL
from fastrl.algorithms.hapg import HAPG
from fastrl.algorithms.hgail import HGAIL
from fastrl.algorithms.infogail import InfoGAIL
from fastrl.algorithms.npo import NPO
from fastrl.algorithms.ppo import PPO
from fastrl.algorithms.reps import REPS
from fastrl.algorithms.sac import SAC
from fastrl.algorithms.td3 import TD3
from fastrl.algorithms.tenpo import TENPO
from fastrl.algorithms.trpo import TNPG, TRPO
from fastrl.algorithms.vpg import VPG
from fastrl.envs.source import EnvLike
from fastrl.policies.policy import check_fits
from fastrl.policies.serialization import policy_from_tree
from fastrl.storage.checkpoints import checkpoint_file, interpreting
from fastrl.storage.environments import describe_env, env_arguments, is_same_task

_CLASSES: tuple[type[Agent[Any]], ...] = (
    *(ES, NPO, VPG, TRPO, TNPG, PPO, REPS, HAPG, TENPO, Diverse),
    *(DQN, DDPG, TD3, SAC),
    *(GAIL, InfoGAIL, HGAIL),
)
ALGORITHMS = {algorithm.name: algorithm for algorithm in _CLASSES}


def load(
    path: FilePath,
    *,
    env: EnvLike | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    engine: str | None = None,
    workers: int | None = None,
    cluster: str | None = None,
    total_steps: int | None = None,
    threads: int | None = None,
    feedback: Callable[..., Any] | None = None,
    expert: Any = None,
    reward_sources: Any = None,
) -> Agent[Any]:
    """The agent in a checkpoint or run folder, ready to go on.

    Arguments replace what was stored, except `env_kwargs`, which join the stored ones.

    Loading imports nothing: pass `env` unless the run used an id that is registered by now, and pass again
    any code of your own that was its `feedback`, `expert` or among its `reward_sources`. It also connects to
    nothing: without `cluster`, the run goes on locally.
    """
    tree = read_tree(checkpoint_file(path), ["agent"])
    with interpreting(path):
        algorithm = ALGORITHMS[checks.choice("algorithm", tree["algorithm"], ALGORITHMS)]
        settings, policy = algorithm._settings_class(**tree["settings"]), policy_from_tree(tree["policy"])
        steps, planned = checks.integer("steps", tree["counters"]["steps"]), settings.total_steps
        stored_env, preset = tree["environment"], tree["preset"] and str(tree["preset"])
    changes = {"total_steps": total_steps, "threads": threads}
    settings = dataclasses.replace(settings, **{key: value for key, value in changes.items() if value is not None})
    if settings.total_steps < min(steps, planned):
        raise ValueError(f"total_steps is {total_steps:,}, but the run has already taken {steps:,} steps")
    arguments = env_arguments(path, stored_env, env, env_kwargs, engine, workers)
    arguments |= as_data(settings) | {"preset": False, "cluster": cluster}
    code = {"feedback": feedback, "expert": expert, "reward_sources": reward_sources}
    given = {name: value for name, value in code.items() if value is not None}
    arguments |= algorithm._arguments_to_restore(tree, policy, given)
    agent = algorithm(**arguments)
    try:
        check_fits(policy, *agent._engine.spaces)
        with interpreting(path):
            agent.load_state_dict(tree)
    except BaseException:
        agent.close()
        raise
    agent._settings, agent._preset = settings, preset
    if agent._best and not is_same_task(stored_env, describe_env(agent._source)):
        agent._best = None  # Its score belongs to another task.
    agent._horizon_is_open &= total_steps is None
    return agent
