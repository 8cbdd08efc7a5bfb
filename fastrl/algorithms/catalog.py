"""The algorithms by name, and loading whichever one a checkpoint holds."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from fastrl._base import checks
from fastrl._base.paths import FilePath
from fastrl._base.treefile import read_tree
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
from fastrl.algorithms.tnpg import TNPG
from fastrl.algorithms.trpo import TRPO
from fastrl.algorithms.vpg import VPG
from fastrl.envs.source import EnvLike
from fastrl.policies.policy import check_fits
from fastrl.policies.serialization import policy_from_tree
from fastrl.storage.checkpoints import checkpoint_file, interpreting
from fastrl.storage.environments import describe_env, env_arguments, is_same_task
from fastrl.training.agent import STORED_SPACE, AnyAgent
from fastrl.training.fields import as_data
from fastrl.training.settings import GradientSettings

_CLASSES: tuple[type[AnyAgent], ...] = (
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
    runner: str | None = None,
    feedback: Callable[..., object] | None = None,
    expert: object = None,
    reward_sources: object = None,
) -> AnyAgent:
    """The agent in a checkpoint or run folder, ready to go on.

    Arguments replace what was stored, except `env_kwargs`, which join the stored ones.

    Loading imports nothing: pass `env` unless the run used an id that is registered by now, and pass again
    any code of your own that was its `feedback`, `expert` or among its `reward_sources`. It also connects to
    nothing: without `cluster`, the run goes on locally.
    """
    tree = read_tree(checkpoint_file(path), ["agent"])
    with interpreting(path):
        algorithm = ALGORITHMS[checks.choice("algorithm", tree["algorithm"], ALGORITHMS)]
        has_runner = issubclass(algorithm.settings_class, GradientSettings)
        # A run that names no runner began in TensorFlow, and goes on exactly only there.
        stored = algorithm.settings_class(**({"runner": "tensorflow"} if has_runner else {}) | tree["settings"])
        policy = policy_from_tree(tree["policy"])
        steps = checks.integer("steps", tree["counters"]["steps"])
        stored_env = tree["environment"]
        preset = tree["preset"] and str(tree["preset"])
    if runner is not None and not has_runner:
        raise ValueError(f"runner does not apply to {algorithm.__name__}, which takes no gradients")
    changes = {"total_steps": total_steps, "threads": threads, "runner": runner}
    settings = dataclasses.replace(stored, **{key: value for key, value in changes.items() if value is not None})  # type: ignore[arg-type]
    if settings.total_steps < min(steps, stored.total_steps):
        raise ValueError(f"total_steps is {total_steps:,}, but the run has already taken {steps:,} steps")

    arguments = env_arguments(path, stored_env, env, env_kwargs, engine, workers)
    arguments |= as_data(settings) | {"preset": False, "cluster": cluster, "initial_policy": None}
    given = {"feedback": feedback, "expert": expert, "reward_sources": reward_sources}
    for name, restore in algorithm.restored_arguments.items():
        arguments |= restore(tree, policy, given.pop(name, None))
    for name, value in given.items():
        if value is not None:
            raise ValueError(f"{name} does not apply to {algorithm.__name__}")

    arguments[STORED_SPACE] = policy.observation_space
    agent = algorithm(**arguments)
    run = agent.run
    try:
        check_fits(policy, *run.envs.spaces)
        with interpreting(path):
            agent.load_state_dict(tree)
    except BaseException:
        agent.close()
        raise
    run.change_settings(**vars(settings))
    run.preset = preset
    if run.best and not is_same_task(stored_env, describe_env(run.source)):
        run.best = None  # Its score belongs to another task.
    run.horizon_is_open &= total_steps is None
    return agent
