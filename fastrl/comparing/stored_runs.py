"""Finds the runs in some folders, and reads what their checkpoints say about them."""

import dataclasses
import hashlib
import json
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from fastrl._base import checks
from fastrl._base.treefile import Tree
from fastrl.algorithms.catalog import KNOWN
from fastrl.policies.serialization import policy_from_tree, policy_to_tree
from fastrl.runs.config import CONFIG_NAME, read_config
from fastrl.runs.curves import MAX_FOLDER_DEPTH
from fastrl.runs.metrics_file import METRICS_NAME
from fastrl.runs.seed_folders import seed_folder
from fastrl.storage.checkpoints import CHECKPOINT_NAME, interpreting, read_checkpoint
from fastrl.storage.environments import stored_env_kwargs
from fastrl.training.fields import declared

UNNAMED_TASK = "unnamed environment"
# What is not plain data, such as a function, is not stored.
UNKNOWN_VALUE = "<Python object>"
# These settings say how a run is watched or executed, and not how it learns.
_BOOKKEEPING = frozenset(
    {"seed", "threads", "runner", "log_info", "tensorboard", "eval_every", "eval_episodes"}
    | {"checkpoint_seconds", "checkpoint_every", "keep_checkpoints"}
)
_DESCRIPTION = ("algorithm", "subclass", "settings", "not_stored", "environment", "counters")


@dataclasses.dataclass(frozen=True, eq=False)
class StoredRun:
    path: Path  # its folder, or a checkpoint that was named by itself
    name: str  # that path as messages show it
    argument: int  # which of the given paths led to it
    algorithm: str
    settings: dict[str, str]  # as text, and only those that affect learning
    seed: int
    steps: int
    total_steps: int
    task: str
    env_id: str | None
    digest: bytes  # of its policy

    @property
    def home(self) -> Path:
        """Its folder of seeds, or else its own path."""
        return self.path.parent if self.path == seed_folder(self.path.parent, self.seed) else self.path

    @property
    def home_name(self) -> str:
        return self.name if self.home == self.path else str(Path(self.name).parent)


def _shown(path: Path, start: Path) -> str:
    return str(path.relative_to(start) if path.is_relative_to(start) else path)


def _runs_below(path: Path, start: Path, depth: int = 0) -> Iterator[Path]:
    if not path.is_dir() or (path / CHECKPOINT_NAME).exists():
        yield path
    elif (path / METRICS_NAME).exists():
        warnings.warn(f"{_shown(path, start)} has no {CHECKPOINT_NAME}, and is left out", stacklevel=2)
    else:
        children = sorted(child for child in path.iterdir() if child.is_dir() and not child.name.startswith("."))
        if children and depth == MAX_FOLDER_DEPTH:
            warnings.warn(f"only {MAX_FOLDER_DEPTH} levels of folders are searched for runs", stacklevel=2)
            return
        _warn_of_absent_seeds(path, start)
        for child in children:
            yield from _runs_below(child, start, depth + 1)


def _warn_of_absent_seeds(folder: Path, start: Path) -> None:
    """A seed that failed at once leaves nothing else to show for it."""
    is_of_seeds = (folder / CONFIG_NAME).exists() and any(folder.glob("seed-*"))
    planned = read_config(folder).seeds if is_of_seeds else None
    if absent := [seed for seed in planned or () if not (seed_folder(folder, seed) / CHECKPOINT_NAME).exists()]:
        warnings.warn(f"{_shown(folder, start)} lacks the seeds {absent}, which its config lists", stacklevel=2)


def _as_text(value: object) -> str:
    """Equal for values that mean the same, such as 1 and 1.0, or a list and a tuple."""
    if isinstance(value, np.ndarray | np.generic):
        return _as_text(value.tolist())
    if isinstance(value, dict):
        return "{" + ",".join(sorted(f"{key}:{_as_text(item)}" for key, item in value.items())) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(_as_text, value)) + "]"
    return value if isinstance(value, str) else str(value).lower().removesuffix(".0")


def _settings_of(tree: Tree) -> dict[str, str]:
    """An older run lacks the newer settings. It has their defaults, as it would after `load`."""
    known = declared(KNOWN[tree["algorithm"]].settings_class) if tree["algorithm"] in KNOWN else {}
    values = {name: field.default for name, field in known.items()} | tree["settings"]
    values |= {name: UNKNOWN_VALUE for name in tree.get("not_stored", ()) if values.get(name) is None}
    return {name: _as_text(value) for name, value in values.items() if name not in _BOOKKEEPING}


def _environment_name(stored: Tree | None, unnamed: str) -> str:
    if not (stored and stored["id"]):
        return unnamed
    kwargs = stored_env_kwargs(stored)
    if kwargs is None:
        return f"{stored['id']} env_kwargs={UNKNOWN_VALUE}"
    if "model" in stored:  # The file may have been moved, or edited in its place.
        kwargs = {name: value for name, value in kwargs.items() if name != "xml_file"}
        kwargs["model"] = stored["model"]["digest"][:8]
    return " ".join([stored["id"], *(f"{name}={_as_text(kwargs[name])}" for name in sorted(kwargs))])


def _digest(stored: Tree) -> bytes:
    policy = policy_to_tree(policy_from_tree(stored))  # The same whichever version wrote it.
    text = json.dumps(policy, default=lambda array: hashlib.sha256(array.tobytes()).hexdigest())
    return hashlib.sha256(text.encode()).digest()


def _read_run(path: Path, name: str, argument: int, unnamed: str) -> StoredRun:
    tree = read_checkpoint(path, [*_DESCRIPTION, "policy", "tasks"])
    if "algorithm" not in tree:
        raise ValueError(
            f"{name} holds a policy, but not how it was trained; give its run's folder, with --best for its best.h5"
        )
    with interpreting(path):
        environments = [each["environment"] for each in tree.get("tasks") or [tree]]
        return StoredRun(
            path=path,
            name=name,
            argument=argument,
            algorithm=str(tree.get("subclass") or tree["algorithm"]),
            settings=_settings_of(tree),
            seed=checks.integer("seed", tree["settings"]["seed"]),
            steps=checks.integer("steps", tree["counters"]["steps"]),
            total_steps=checks.integer("total_steps", tree["settings"]["total_steps"]),
            task=" + ".join(dict.fromkeys(_environment_name(each, unnamed) for each in environments)),
            env_id=environments[0] and environments[0]["id"],
            digest=_digest(tree["policy"]),
        )


def find_runs(paths: Sequence[Path], start: Path, unnamed: str = UNNAMED_TASK) -> list[StoredRun]:
    """Those in or below the paths, by their names from `start`. `unnamed` is the task of any that names none."""
    runs = []
    for argument, given in enumerate(paths):
        path = given.parent if given.name == CHECKPOINT_NAME else given
        if not (found := list(_runs_below(path, start))):
            where = f"in it or up to {MAX_FOLDER_DEPTH} levels below"
            raise ValueError(f"{_shown(path, start)} holds no run: there is no {CHECKPOINT_NAME} {where}")
        runs += [_read_run(each, _shown(each, start), argument, unnamed) for each in found]
    return runs
