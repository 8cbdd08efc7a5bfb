"""What policy files and agent checkpoints hold, and reading them as pure data."""

import contextlib
import zipfile
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np
from gymnasium import Space

from fastrl._base import checks
from fastrl._base.errors import FileFormatError
from fastrl._base.paths import FilePath, full_path
from fastrl._base.treefile import Tree, opened, read_tree
from fastrl.envs.spaces import describe_space, rebuild_space
from fastrl.policies.body import stored_architecture
from fastrl.policies.policy import Policy, actor_of
from fastrl.policies.serialization import policy_from_tree, policy_to_tree
from fastrl.storage.es_snapshots import is_snapshot, read_snapshot

CHECKPOINT_NAME = "checkpoint.h5"
_SPACES = ("observation_space", "action_space")


def _refuse_sb3_model(path: Path) -> None:
    """Such a zip holds pickles, so only the names in it are read. Stable-Baselines3 lets a path leave out ".zip"."""
    file = path if path.exists() else path.with_name(f"{path.name}.zip")
    if not file.is_file():
        return
    try:
        with zipfile.ZipFile(file) as archive:
            names = set(archive.namelist())
    except (zipfile.BadZipFile, NotImplementedError, OSError, ValueError):
        return
    if names >= {"data", "policy.pth"}:
        raise FileFormatError(
            f"cannot read {file}: it is a Stable-Baselines3 model, and fastrl runs no pickles. If you trust it, load it"
            " with its own class, as in model = stable_baselines3.PPO.load(path), and convert it with"
            " fastrl.integrations.sb3.import_policy(model, vec_normalize=None).save('policy.h5'), giving any"
            " VecNormalize that it was trained with"
        )


def checkpoint_file(path: FilePath) -> Path:
    """The file itself, or the checkpoint of a run folder."""
    folder = full_path(path)
    if not folder.is_dir():
        _refuse_sb3_model(folder)
        return folder
    if not (folder / CHECKPOINT_NAME).exists():
        # Of numbers without leading zeros, the longest is the highest.
        steps = sorted(folder.glob("checkpoints/step-*.h5"), key=lambda file: (len(file.name), file.name))
        others = steps[-1:] or sorted(folder.glob("seed-*"))[:1]
        hint = f"; try {others[0]}" if others else ""
        raise FileNotFoundError(f"the folder {folder} has no {CHECKPOINT_NAME}{hint}")
    return folder / CHECKPOINT_NAME


def folder_of(path: FilePath) -> Path:
    """The run folder that a checkpoint, perhaps a numbered one, would belong to."""
    parent = checkpoint_file(path).parent
    return parent if (parent / CHECKPOINT_NAME).exists() else parent.parent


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


def _overridden(stored: Policy, overrides: Tree) -> Policy:
    tree = policy_to_tree(stored)
    if "agents" in tree:
        raise ValueError(f"the policy of a team takes no {min(overrides)}; save its policy_for(agent) and load that")
    if "levels" in tree:
        raise ValueError(f"a policy with codes takes no {min(overrides)}; save policy.with_code(code) and load that")
    architecture = stored_architecture(tree)
    for name, value in overrides.items():
        checks.choice("argument of the policy", name, [*_SPACES, "observation_clip", *architecture])
        if name in _SPACES:
            if not isinstance(value, Space):
                raise TypeError(f"{name} must be a Gymnasium space, got {value!r:.80}")
            tree[name] = describe_space(value)
        elif name == "observation_clip":
            tree[name] = value
        else:
            architecture[name] = value
    fresh = Policy(*(rebuild_space(tree[name]) for name in _SPACES), **architecture)
    old = actor_of(stored).spec
    new = actor_of(fresh).spec
    weights = stored.named_weights
    if "initial_log_std" in overrides:
        weights.pop("log_std", None)
        weights |= {name: part for name, part in fresh.named_weights.items() if name == "log_std"}
    if old.inputs != new.inputs or {name: part.shape for name, part in weights.items()} != new.shapes:
        raise ValueError(
            f"with that {' and '.join(overrides)}, the policy needs weights of other shapes than the stored ones;"
            " an agent's grow_policy takes a policy into a larger one"
        )
    tree |= {name: policy_to_tree(fresh)[name] for name in ("architecture", "observation_space")}
    return policy_from_tree(tree | {"weights": np.concatenate([part.ravel() for part in weights.values()])})


def load_policy(path: FilePath, **overrides: object) -> Policy:
    """The policy in a policy file, an agent's checkpoint, a run folder or an ES snapshot. Never imports TensorFlow.

    `overrides` replace stored arguments of `Policy`, or the `observation_clip`, where the weights still fit.
    """
    tree = read_checkpoint(path, ["policy"])
    with interpreting(path):
        policy = policy_from_tree(tree["policy"])
    return _overridden(policy, overrides) if overrides else policy
