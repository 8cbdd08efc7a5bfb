"""The policies in a file that can be played, each with its environment."""

from pathlib import Path
from typing import Any, TypeVar

import click

from fastrl._base import checks
from fastrl._base.treefile import Tree
from fastrl.cli.options import Arguments
from fastrl.cli.paths import shown
from fastrl.envs.source import EnvSource
from fastrl.envs.spaces import Options
from fastrl.policies.coded import CodedPolicy
from fastrl.policies.policy import Policy
from fastrl.policies.serialization import policy_from_tree
from fastrl.runs.seed_folders import seed_folders
from fastrl.storage.checkpoints import CHECKPOINT_NAME, interpreting, read_checkpoint
from fastrl.storage.environments import env_arguments, warned_of_other_model

ItemT = TypeVar("ItemT")
# The options that say which policy is played, and where.
CHOICES = ("task", "code", "env", "env_kwargs", "engine", "workers")
task_option = click.option("--task", type=int, help="One of the run's tasks, policies or codes, counted from 0.")
code_option = click.option("--code", metavar="N|X,Y", help="Hold the code of an InfoGAIL or HGAIL policy at this.")
opponent_option = click.option(
    "--opponent",
    metavar="random|self|PATH",
    help="Who plays the other agents of a game.  [default: random after SelfPlay, and else self]",
)


def _with_code(policy: Policy, code: str) -> Policy:
    if not isinstance(policy, CodedPolicy):
        raise ValueError("--code is for the policies of InfoGAIL and HGAIL")
    try:
        values = [float(part) for part in code.split(",")]
    except ValueError:
        raise ValueError(f"--code must be a number, or numbers such as 0.5,-1; got {code!r}") from None
    return policy.with_code(values[0] if len(values) == 1 and not policy.code_space.shape else values)


def seeds_in(path: Path) -> dict[int, Path]:
    """The runs in a folder of several seeds. Empty for anything else."""
    if not path.is_dir() or (path / CHECKPOINT_NAME).exists():
        return {}
    return {seed: folder for seed, folder in seed_folders(path).items() if (folder / CHECKPOINT_NAME).exists()}


def _arguments(
    path: Path,
    stored: Tree | None,
    env: str | None,
    env_kwargs: Options | None,
    engine: str | None,
    workers: int | None,
) -> Arguments:
    arguments = env_arguments(path, stored, env, env_kwargs, engine, workers)
    if stored and "model" in stored and env_kwargs is None and arguments["env"].rpartition(":")[2] == stored["id"]:
        warned_of_other_model(path, stored, EnvSource(arguments["env"], arguments["env_kwargs"]))
    return arguments


def stored_policies(path: Path, task: int | None, code: str | None) -> dict[int | None, tuple[Policy, Tree | None]]:
    """By task, or under None in a file without tasks: the policy, and what the file says of its environment."""
    if seeds := seeds_in(path):
        raise ValueError(f"{path} holds several seeds; choose one, such as {shown(next(iter(seeds.values())))}")
    if task is not None and code is not None:
        raise ValueError("give either --task or --code")
    tree = read_checkpoint(path, ["policy", "environment", *(["tasks"] if code is None else [])])
    with interpreting(path):
        entries: dict[int | None, Tree] = dict(enumerate(tree.get("tasks") or ())) or {None: tree}
        stored = {key: (policy_from_tree(each["policy"]), each.get("environment")) for key, each in entries.items()}
    if task is not None and None in stored:
        raise ValueError(f"--task is for a run with several tasks, and {path} has none")
    if task is not None:
        stored = {task: stored[checks.integer("--task", task, 0, len(stored) - 1)]}
    if code is None:
        return stored
    return {key: (_with_code(policy, code), environment) for key, (policy, environment) in stored.items()}


def only_one(path: Path, policies: dict[int | None, ItemT]) -> ItemT:
    only, *others = policies.values()
    if others:
        raise ValueError(f"{path} holds {len(others) + 1} policies; choose one with --task, counted from 0")
    return only


def saved_policies(
    path: Path,
    task: int | None = None,
    code: str | None = None,
    env: str | None = None,
    env_kwargs: Options | None = None,
    engine: str | None = None,
    workers: int | None = None,
) -> dict[int | None, tuple[Policy, Arguments]]:
    """By task, or under None in a file without tasks: the policy, and its environment as arguments of `evaluate`."""
    stored = stored_policies(path, task, code)
    if env_kwargs is not None and len(stored) > 1:
        raise ValueError("--env-kwargs would replace what tells the tasks apart; choose one with --task")
    return {
        key: (policy, _arguments(path, environment, env, env_kwargs, engine, workers))
        for key, (policy, environment) in stored.items()
    }


def saved_policy(path: Path, **choices: Any) -> tuple[Policy, Arguments]:
    """For a command that plays only one."""
    return only_one(path, saved_policies(path, **choices))
