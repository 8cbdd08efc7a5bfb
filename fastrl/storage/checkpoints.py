"""What policy files and agent checkpoints hold, and reading them as pure data."""

import contextlib
from collections.abc import Collection, Iterator
from pathlib import Path

from fastrl._base.errors import FileFormatError
from fastrl._base.paths import FilePath, full_path
from fastrl._base.treefile import Tree, opened, read_tree
from fastrl.policies.policy import Policy
from fastrl.policies.serialization import policy_from_tree, policy_to_tree
from fastrl.storage.es_snapshots import is_snapshot, read_snapshot

CHECKPOINT_NAME = "checkpoint.h5"


def checkpoint_file(path: FilePath) -> Path:
    """The file itself, or the checkpoint of a run folder."""
    folder = full_path(path)
    if not folder.is_dir():
        return folder
    if not (folder / CHECKPOINT_NAME).exists():
        # Of numbers without leading zeros, the longest is the highest.
        steps = sorted(folder.glob("checkpoints/step-*.h5"), key=lambda file: (len(file.name), file.name))
        others = steps[-1:] or sorted(folder.glob("seed-*"))[:1]
        hint = f"; try {others[0]}" if others else ""
        raise FileNotFoundError(f"the folder {folder} has no {CHECKPOINT_NAME}{hint}")
    return folder / CHECKPOINT_NAME


@contextlib.contextmanager
def interpreting(path: FilePath) -> Iterator[None]:
    """Blames the file for content that does not make sense."""
    try:
        yield
    except FileFormatError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, AssertionError, ArithmeticError) as error:
        detail = f"{error} is missing" if isinstance(error, KeyError) else error
        raise FileFormatError(f"cannot read {path}: its content is not valid: {detail}") from error


def read_checkpoint(path: FilePath, only: Collection[str]) -> Tree:
    """Those entries of a policy file or checkpoint that it has. Another project's ES snapshot has only a policy."""
    path = checkpoint_file(path)
    with opened(path) as file:
        if is_snapshot(file):
            return {"policy": policy_to_tree(read_snapshot(file))}
    return read_tree(path, ("policy", "agent"), only)


def load_policy(path: FilePath) -> Policy:
    """The policy in a policy file, an agent's checkpoint, a run folder or an ES snapshot. Never imports TensorFlow."""
    tree = read_checkpoint(path, ["policy"])
    with interpreting(path):
        return policy_from_tree(tree["policy"])
