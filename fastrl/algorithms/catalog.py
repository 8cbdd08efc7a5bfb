"""The algorithms by name, and loading whichever one a checkpoint holds."""

import collections
import dataclasses
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fastrl._base import checks
from fastrl._base.paths import FilePath
from fastrl._base.treefile import Tree, read_tree
from fastrl.algorithms.bc import BC
from fastrl.algorithms.ddpg import DDPG
from fastrl.algorithms.diverse import Diverse
from fastrl.algorithms.dqn import DQN
from fastrl.algorithms.es import ES
from fastrl.algorithms.gail import GAIL
from fastrl.algorithms.hapg import HAPG
from fastrl.algorithms.hgail import HGAIL
from fastrl.algorithms.infogail import InfoGAIL
from fastrl.algorithms.ippo import IPPO
from fastrl.algorithms.mappo import MAPPO
from fastrl.algorithms.npo import NPO
from fastrl.algorithms.ppo import PPO
from fastrl.algorithms.pqn import PQN
from fastrl.algorithms.reps import REPS
from fastrl.algorithms.sac import SAC
from fastrl.algorithms.selfplay import SelfPlay
from fastrl.algorithms.td3 import TD3
from fastrl.algorithms.td7 import TD7
from fastrl.algorithms.tenpo import TENPO
from fastrl.algorithms.tnpg import TNPG
from fastrl.algorithms.tqc import TQC
from fastrl.algorithms.trpo import TRPO
from fastrl.algorithms.vpg import VPG
from fastrl.envs.source import EnvLike
from fastrl.networks.own import NetworkFunction
from fastrl.networks.torso import Torso
from fastrl.policies.policy import actor_of, check_fits
from fastrl.policies.serialization import policy_from_tree
from fastrl.policies.variants import widened
from fastrl.storage.changes import Changes
from fastrl.storage.checkpoints import checkpoint_file, folder_of, interpreting
from fastrl.storage.environments import describe_env, env_arguments, env_facts, is_same_task, warned_of_other_model
from fastrl.training import own_code
from fastrl.training.agent import STORED_POLICY, Agent, AnyAgent, description_of
from fastrl.training.arguments import StoredCount, require_changeable, require_known, warn_of_idle
from fastrl.training.fields import Change, as_data, names
from fastrl.training.resizing import with_logged_keys, with_new_environments
from fastrl.training.settings import GradientSettings, RunSettings
from fastrl.updates.loss_terms import LossTerm

_CLASSES: tuple[type[AnyAgent], ...] = (
    *(ES, NPO, VPG, TRPO, TNPG, PPO, REPS, HAPG, TENPO, Diverse),
    *(DQN, PQN, DDPG, TD3, TD7, SAC, TQC),
    *(BC, GAIL, InfoGAIL, HGAIL),
    *(IPPO, MAPPO, SelfPlay),
)
ALGORITHMS = {algorithm.name: algorithm for algorithm in _CLASSES}
# Users' own, which `parts.register` adds.
REGISTERED: dict[str, type[AnyAgent]] = {}
KNOWN = collections.ChainMap(REGISTERED, ALGORITHMS)


def _algorithm_of(path: FilePath, checkpoint: Tree) -> type[AnyAgent]:
    with interpreting(path):
        name = checkpoint["algorithm"]
        subclass = checkpoint.get("subclass")
        if subclass is None:
            return ALGORITHMS[checks.choice("algorithm", name, ALGORITHMS)]
        if not (isinstance(name, str) and isinstance(subclass, str)):
            raise TypeError("algorithm and subclass must be text")
    remedy = f"pass that class as fastrl.load(path, algorithm={subclass:.80})"
    if name not in KNOWN:
        raise ValueError(
            f"the run was trained by {name!r:.80}, an algorithm of its user's own; import the module that registers it"
            f" (fastrl --import MODULE ...), or {remedy}"
        )
    parent = KNOWN[name].__name__
    if name in ALGORITHMS or subclass != parent:
        warnings.warn(f"the run was trained by a subclass of {parent}, but goes on as {parent}; {remedy}", stacklevel=3)
    return KNOWN[name]


def _changed(algorithm: type[AnyAgent], stored: RunSettings, changes: Tree) -> RunSettings:
    if "runner" in changes and not isinstance(stored, GradientSettings):
        raise ValueError(f"runner does not apply to {algorithm.__name__}, which takes no gradients")
    require_known(algorithm.__name__, algorithm.settings_class, changes)
    require_changeable(stored, changes, Change.ON_LOAD)
    return dataclasses.replace(stored, **changes)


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
    network: NetworkFunction | None = None,
    value_network: NetworkFunction | None = None,
    loss_terms: LossTerm | Sequence[LossTerm] | None = None,
    algorithm: type[AnyAgent] | None = None,
    **changes: object,
) -> AnyAgent:
    """The agent in a checkpoint or run folder, ready to go on.

    Arguments replace what was stored, except `env_kwargs`, which join the stored ones. The `changes` are further
    settings, such as `learning_rate` or `num_envs`. With another number of environments, new episodes begin.

    Loading imports nothing: pass `env` unless the run used an id that is registered by now, and pass again
    any code of your own that was its `network`, `value_network`, `feedback` or `expert`, or among its `loss_terms` or
    `reward_sources`, or its class as `algorithm`.
    It also connects to nothing: without `cluster`, the run goes on locally.
    """
    if algorithm is not None and not (isinstance(algorithm, type) and issubclass(algorithm, Agent)):
        raise TypeError(f"algorithm must be a subclass of one of fastrl's, got {algorithm!r:.80}")
    tree = read_tree(checkpoint_file(path), ["agent"])
    if algorithm is not None and algorithm.name != tree.get("algorithm"):
        raise ValueError(f"algorithm is a kind of {algorithm.name}, but the run is of {tree.get('algorithm')!r:.80}")
    algorithm = algorithm or _algorithm_of(path, tree)
    with interpreting(path):
        # A run that names no runner began in TensorFlow, and goes on exactly only there.
        older = {"runner": "tensorflow"} if issubclass(algorithm.settings_class, GradientSettings) else {}
        stored = algorithm.settings_class(**older | tree["settings"])
        policy = policy_from_tree(tree["policy"])
        steps = checks.integer("steps", tree["counters"]["steps"])
        stored_env = tree["environment"]
        facts = env_facts(stored_env) if stored_env else {}
        recorded = Changes.from_array(tree.get("changes"))
        value_torso = Torso.from_tree(tree["value_network"]) if tree.get("value_network") else None
        tree["not_stored"] = names("not_stored", tree.get("not_stored", ()))
        preset = tree["preset"] and str(tree["preset"])
    named = {"total_steps": total_steps, "threads": threads, "runner": runner}
    changes |= {name: value for name, value in named.items() if value is not None}
    settings = _changed(algorithm, stored, changes)
    if settings.total_steps < min(steps, stored.total_steps):
        raise ValueError(f"total_steps is {settings.total_steps:,}, but the run has already taken {steps:,} steps")

    arguments = env_arguments(path, stored_env, env, env_kwargs, engine, workers)
    arguments |= as_data(settings) | {"preset": False, "cluster": cluster, "initial_policy": None}
    if "num_envs" not in changes:
        arguments["num_envs"] = StoredCount(stored.num_envs)
    given = {"feedback": feedback, "expert": expert, "reward_sources": reward_sources}
    for name, restore in algorithm.restored_arguments.items():
        arguments |= restore(tree, policy, given.pop(name, None))
    for name, value in given.items():
        if value is not None:
            raise ValueError(f"{name} does not apply to {algorithm.__name__}")
    torso = actor_of(policy).spec.torso
    code = {"network": network, "value_network": value_network, "loss_terms": loss_terms}
    arguments |= own_code.restored_code(tree, stored, torso, code)
    arguments[STORED_POLICY] = policy

    agent = algorithm(**arguments)
    run = agent.run
    num_envs = run.settings.num_envs
    try:
        check_fits(widened(policy, run.observation_space, run.images), *run.envs.spaces)
        if network:
            own_code.require_same_network("network", network, torso, run.actor.spec.torso)
        own_code.require_same_network("value_network", value_network, value_torso, run.value_torso)
        other_model = warned_of_other_model(path, stored_env, run.source, "; training goes on with new episodes")
        with interpreting(path):
            tree = with_logged_keys(tree, stored.log_info, settings.log_info)
            if num_envs == stored.num_envs and not other_model:
                agent.load_state_dict(tree)
            else:
                agent.load_state_dict(with_new_environments(tree, agent.state_dict(), stored.num_envs, num_envs))
                run.end_episodes()
    except BaseException:
        agent.close()
        raise
    # The settings show what the file holds, except for code that had to be passed again.
    restored = {name for name in algorithm.restored_arguments if getattr(settings, name, None) is None}
    restored.update(own_code.CODE_SETTINGS)
    shown = {name: value for name, value in vars(settings).items() if name not in restored}
    run.change_settings(**shown | {"num_envs": num_envs})
    run.preset = preset
    run.episodes.folder = folder_of(path)
    run.changes = recorded
    run.follow_changes({name: getattr(stored, name) for name in [*changes, "num_envs"]})
    if facts and (described := description_of(agent)["environment"]):
        recorded.note(steps, facts, env_facts(described))
    if run.best and (other_model or not is_same_task(stored_env, describe_env(run.source))):
        run.best = None  # Its score belongs to another task.
    run.horizon_is_open &= total_steps is None
    warn_of_idle(run.settings, changes, stacklevel=2)
    return agent
