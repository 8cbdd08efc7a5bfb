"""How a file describes the environment of its run."""

import json
import os
import warnings
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np

from fastrl._base import checks
from fastrl._base.paths import FilePath
from fastrl._base.treefile import Tree
from fastrl.envs.mujoco.models import xml_path
from fastrl.envs.registry import find_spec, import_package_of
from fastrl.envs.several_agents import is_pettingzoo, pettingzoo_ids
from fastrl.envs.source import ENGINES, MAX_WORKERS, EnvLike, EnvSource
from fastrl.envs.spaces import Options
from fastrl.policies.policy import Policy
from fastrl.policies.serialization import policy_to_tree
from fastrl.storage.checkpoints import interpreting


def _tagged(value: object) -> object:
    """Plain data in a form that keeps tuples apart from lists."""
    if type(value) is list or type(value) is tuple:
        return [type(value).__name__, [_tagged(item) for item in value]]
    if type(value) is dict:
        return ["dict", [[_tagged(key), _tagged(item)] for key, item in value.items()]]
    is_numpy = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf"
    if is_numpy or type(value) in (type(None), bool, int, float, str):
        return value
    raise TypeError(f"{value!r} is not plain data")


def _untagged(value: object) -> Any:
    if not isinstance(value, list):
        return value
    kind, items = value
    if kind == "dict":
        return {_untagged(key): _untagged(item) for key, item in items}
    return {"list": list, "tuple": tuple}[kind](_untagged(item) for item in items)


def _described(source: EnvSource, env_id: str | None, module: str, kwargs: Options) -> Tree:
    try:
        tagged = _tagged(kwargs)
    except TypeError:
        tagged = None
    return {"id": env_id, "module": module, "kwargs": tagged, "engine": source.engine, "workers": source.workers}


def describe_env(source: EnvSource) -> Tree:
    described = _described(source, source.id, source.module, source.kwargs)
    return described | ({"model": source.model} if source.model else {})


def warned_of_other_model(path: FilePath, stored: Tree | None, source: EnvSource, consequence: str = "") -> bool:
    """Whether the user's own MuJoCo model differs from the one that the file was written with."""
    with interpreting(path):
        before = stored["model"]["digest"] if stored and "model" in stored else None
    if before is None or source.model is None or before == source.model["digest"]:
        return False
    what = f"the model in {source.model['file']}" if source.model["file"] else "the model, or what its episodes store,"
    warnings.warn(f"{what} has changed since {path} was written{consequence}", stacklevel=3)
    return True


def _with_model_found(path: FilePath, kwargs: Options, file: object) -> Options:
    """A relative xml_file was meant from the folder that the run began in, unless it has moved along with the run."""
    for candidate in (kwargs["xml_file"], file):
        if isinstance(candidate, str) and os.path.isfile(xml_path(candidate)):
            return {**kwargs, "xml_file": candidate}
    raise ValueError(
        f"{path} was trained on the model in {file}, which is gone; say where it is now, with"
        """ env_kwargs={"xml_file": ...} (or --env-kwargs)"""
    )


def describe_task(policy: Policy, env: EnvLike, kwargs: Options, run: EnvSource) -> Tree:
    """One task's policy, with its environment if an id names it."""
    named = _described(run, find_spec(env).id, env.rpartition(":")[0], kwargs) if isinstance(env, str) else None
    return {"policy": policy_to_tree(policy), "environment": named}


def stored_env_kwargs(stored: Tree) -> Options | None:
    """None if they were not plain data."""
    return _untagged(stored["kwargs"])


def env_facts(stored: Tree) -> Tree:
    """By the names of the arguments that give them."""
    named = {"env": stored["id"], "env_kwargs": stored_env_kwargs(stored)}
    return named | {"engine": stored["engine"], "workers": stored["workers"]}


def merged(stored: Options | None, given: Mapping[str, object] | None) -> Mapping[str, object] | None:
    """Arguments that are given join the stored ones, so that a video's size does not change the task."""
    if stored and isinstance(given, Mapping):
        return {**stored, **given}
    return stored if given is None else given


def is_same_task(first: Tree | None, second: Tree | None) -> bool:
    """As far as the files can tell: arguments that were not plain data are not stored, nor is a list of tasks."""
    if first is None or second is None:
        return True
    kwargs = [each["kwargs"] for each in (first, second)]
    if "model" in first and "model" in second and first["model"]["digest"] == second["model"]["digest"]:
        kwargs = [each and _tagged(_untagged(each) | {"xml_file": None}) for each in kwargs]  # It may have moved.
    texts = {json.dumps(each, default=lambda numbers: numbers.tolist()) for each in kwargs}
    return first["id"] == second["id"] and (None in kwargs or len(texts) == 1)


def env_arguments(
    path: FilePath,
    stored: Tree | None,
    env: EnvLike | None,
    env_kwargs: Mapping[str, object] | None,
    engine: str | None,
    workers: int | None,
) -> dict[str, Any]:
    """The stored environment, with what the caller passed in its place. Imports nothing that it names."""
    with interpreting(path):
        stored = stored or {"id": None, "module": "", "kwargs": None, "engine": "auto", "workers": 0}
        env_id = stored["id"]
        kwargs = stored_env_kwargs(stored)
        if not (
            isinstance(env_id, str | None) and isinstance(stored["module"], str) and isinstance(kwargs, dict | None)
        ):
            raise TypeError("the environment's id and module must be text, and its arguments a dict")
        full_id = f"{stored['module']}:{env_id}" if stored["module"] else env_id
        stored_engine = checks.choice("engine", stored["engine"], ENGINES)
        stored_workers = checks.integer("workers", stored["workers"], 0, MAX_WORKERS)
        model_file = stored["model"]["file"] if "model" in stored else None
    if env is None and not env_id:
        raise ValueError(f"{path} does not name its environment; pass it again as env= (or --env)")
    if env is None:
        import_package_of(str(env_id))
    if env is None and (":" in str(env_id) or not (env_id in gymnasium.registry or env_id in pettingzoo_ids())):
        raise ValueError(
            f"{path} was trained on {env_id!r}, which is not registered; register it first,"
            f" or pass it again as env={full_id!r} (or --env)"
        )
    same_id = env is None or (isinstance(env, str) and env.rpartition(":")[2] == env_id)
    if same_id and env_kwargs is None and kwargs is None:
        raise ValueError(f"{path} could not store its env_kwargs, which were not plain data; pass them again")
    if same_id and model_file and kwargs and "xml_file" in kwargs and "xml_file" not in (env_kwargs or {}):
        kwargs = _with_model_found(path, kwargs, model_file)
    is_object = isinstance(env, gymnasium.Env | gymnasium.vector.VectorEnv) or is_pettingzoo(env)
    return {
        "env": env_id if env is None else env,
        "env_kwargs": merged(kwargs, env_kwargs) if same_id else env_kwargs,
        "engine": engine or ("gymnasium" if same_id and stored_engine == "gymnasium" else "auto"),
        "workers": (0 if is_object else stored_workers) if workers is None else workers,
    }
