"""The settings that every algorithm has, and the groups that choose its policy. No two groups share a field."""

import dataclasses
import functools
import os
import tomllib
from importlib import resources
from pathlib import Path
from typing import Any

from fastrl._base import checks
from fastrl._base.paths import full_path
from fastrl._base.threads import MAX_THREADS
from fastrl._base.treefile import Tree
from fastrl.arrays.replay.hindsight import STRATEGIES
from fastrl.envs.goals import DESIRED
from fastrl.envs.source import MAX_ENVS
from fastrl.graphs.runner import RUNNERS
from fastrl.networks.encoder import Convolutions, check_convolutions
from fastrl.networks.spec import ACTIVATIONS, CELLS, check_hidden
from fastrl.policies.body import DEFAULT_RECURRENT_SIZE
from fastrl.policies.heads import SQUASHED_HEADS, is_binned
from fastrl.policies.images import check_image_size
from fastrl.policies.policy import Policy
from fastrl.policies.readings import check_channel_axis, check_image_scale, check_keys
from fastrl.training import fields as f
from fastrl.training.fields import setting


def policy_or_path(name: str, value: object) -> Policy | str:
    if not isinstance(value, Policy | str | os.PathLike):
        raise TypeError(f"{name} must be a fastrl.Policy or the path of one, got {value!r}")
    return value if isinstance(value, Policy) else os.fspath(value)


def paths_among(settings: Tree) -> dict[str, Path]:
    """Those that name a file, in full. The settings keep them as they were given, so that a run can be moved."""
    given = {name: settings.get(name) for name in ("initial_policy", "expert", "demonstrations")}
    return {name: full_path(value) for name, value in given.items() if isinstance(value, str | os.PathLike)}


def check_action_head(_: str, value: str) -> str:
    is_binned(value)
    return value


def _starts_afresh(settings: Any) -> bool:
    has_other_networks = getattr(settings, "baseline", None) == "network"
    return settings.initial_policy is None or getattr(settings, "grow_policy", False) or has_other_networks


def _has_cell(settings: object) -> bool:
    return any(value for name, value in vars(settings).items() if name.endswith("recurrent"))


def _has_built_in_layers(settings: object) -> bool:
    others = ("value_hidden", "inference_hidden", "codes", "expert")
    return not getattr(settings, "network", None) or any(getattr(settings, name, None) for name in others)


_MEMORY = f.Need("recurrent", _has_cell)
BUILT_IN = f.Need("the built-in layers, which network replaces", _has_built_in_layers)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunSettings:
    """What every algorithm has."""

    seed: int = setting(0, checks.integer, "The seed of all randomness in the run.")
    total_steps: int = setting(
        1_000_000,
        f.count,
        "The number of environment steps to train for. Schedules are spread over this length.",
        change=f.ANY_TIME,
    )
    num_envs: int = setting(
        8,
        functools.partial(f.count, maximum=MAX_ENVS),
        "The number of environments that are stepped side by side.",
        change=f.ON_LOAD,
    )
    threads: int | None = setting(
        None,
        f.optional(functools.partial(f.count, maximum=MAX_THREADS)),
        "The number of threads to use. None means one for each core that the process's affinity and any container's"
        " CPU quota allow.",
        change=f.ON_LOAD,
    )
    hidden: tuple[int, ...] = setting(
        (64, 64), check_hidden, "The sizes of the policy's hidden layers.", needs=BUILT_IN
    )
    activation: str = setting(
        "tanh",
        f.one_of(ACTIVATIONS),
        "The activation function of the hidden layers: tanh, relu, elu or lrelu.",
        needs=BUILT_IN,
    )
    normalize_observations: bool = setting(
        True, f.flag, "Standardise observations by their running mean and standard deviation."
    )
    observation_clip: float = setting(
        10.0,
        f.positive,
        "The limit, on both sides of 0, at which standardised observations are clipped.",
        needs=f.when("normalize_observations"),
        change=f.ANY_TIME,
    )
    min_observation_std: float = setting(
        1e-4,
        f.positive,
        "The smallest standard deviation by which observations are divided.",
        needs=f.when("normalize_observations"),
        change=f.ANY_TIME,
    )
    initial_policy: Policy | str | None = setting(
        None, f.optional(policy_or_path), "A saved policy from which training starts."
    )
    log_info: tuple[str, ...] = setting(
        (),
        f.names,
        "The keys of the environment's info to log at the end of each episode, as info/KEY. A key that no episode"
        " gives gets a warning.",
        change=f.ON_LOAD,
    )
    checkpoint_seconds: float = setting(
        60.0, f.non_negative, "The number of seconds between checkpoints in a run folder.", change=f.ANY_TIME
    )
    checkpoint_every: int | None = setting(
        None,
        f.optional(f.count),
        "The number of steps between numbered checkpoints, which later ones do not overwrite.",
        change=f.ANY_TIME,
        is_step=True,
    )
    keep_checkpoints: int | None = setting(
        None,
        f.optional(f.count),
        "Keep only this many of the latest numbered checkpoints. Without checkpoint_every, keep this many of the"
        " timed ones.",
        change=f.ANY_TIME,
    )
    eval_every: int | None = setting(
        None,
        f.optional(f.count),
        "The number of steps between evaluations during training. The best policy is kept.",
        change=f.ANY_TIME,
        is_step=True,
    )
    eval_episodes: int = setting(
        20,
        f.repeats_or_0,
        "The number of episodes in each evaluation, including the one that ends a command.",
        change=f.ANY_TIME,
    )
    tensorboard: bool = setting(False, f.flag, "Also write TensorBoard logs into the run folder.", change=f.ANY_TIME)

    def __post_init__(self) -> None:
        f.validate(self)

    def check_together(self) -> None:
        if self.eval_every and not self.eval_episodes:
            raise ValueError("eval_episodes must be at least 1 when eval_every is set, got 0")


@dataclasses.dataclass(frozen=True, kw_only=True)
class GradientSettings:
    runner: str = setting(
        "auto",
        f.one_of(RUNNERS),
        "What runs the updates: kernel (fastrl's player), tensorflow, or auto (the kernel wherever it can).",
        change=f.ON_LOAD,
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class GrowthSettings:
    grow_policy: bool = setting(
        False,
        f.flag,
        "Allow initial_policy to be smaller than the new policy, which starts out acting the same.",
        needs=f.when("initial_policy"),
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class KeySettings:
    policy_keys: tuple[str, ...] | None = setting(
        None,
        f.optional(check_keys),
        "The keys of a Dict observation that the policy sees. None means all. Parts that no network sees may be of"
        " any kind.",
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ValueKeySettings:
    value_keys: tuple[str, ...] | None = setting(
        None,
        f.optional(check_keys),
        "The keys of a Dict observation that the value function sees. None means the same as policy_keys. It may name"
        " an image that the policy does not see, if the policy has an image too.",
    )

    def check_together(self) -> None:
        if self.value_keys and getattr(self, "baseline", None) == "shared":
            raise ValueError("value_keys needs a value function of its own, which baseline='shared' is not")


@dataclasses.dataclass(frozen=True, kw_only=True)
class HindsightSettings:
    hindsight: str | None = setting(
        None,
        f.optional(f.one_of(STRATEGIES)),
        "Also replay steps as if the goal had been one that the episode reached later (future) or last (final).",
    )
    hindsight_goals: int = setting(
        4,
        f.repeats,
        "The number of replayed steps with a hindsight goal for each step with its real goal.",
        needs=f.when("hindsight"),
        change=f.ON_LOAD,
    )
    hindsight_info: tuple[str, ...] = setting(
        (),
        f.names,
        "The keys of a step's info that the environment's compute_reward reads. Their values must be numbers.",
        needs=f.when("hindsight"),
    )

    def check_together(self) -> None:
        if not self.hindsight:
            return
        if getattr(self, "recurrent", None):
            raise ValueError("hindsight cannot be used with recurrent, since the stored memories are of the real goal")
        for name in ("policy_keys", "value_keys"):
            if DESIRED not in (keys := getattr(self, name, None) or (DESIRED,)):
                raise ValueError(f"hindsight changes only {DESIRED!r}, so {name} must have that part, got {keys}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class MemorySettings:
    recurrent: str | None = setting(
        None,
        f.optional(f.one_of(CELLS)),
        "The recurrent cell that follows the hidden layers and gives the policy a memory: gru, lstm or None. A"
        " separate value network or critic gets a cell of its own.",
    )
    recurrent_size: int = setting(
        DEFAULT_RECURRENT_SIZE, f.count, "The number of units in the recurrent cell.", needs=_MEMORY
    )
    sequence_length: int = setting(
        32,
        f.count,
        "The number of steps through which a recurrent cell's gradient flows back. An on-policy minibatch holds"
        " batch_size // sequence_length sequences. With a trust region, longer ones take longer to compile.",
        needs=_MEMORY,
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImageSettings:
    convolutions: str | Convolutions | None = setting(
        None,
        f.optional(check_convolutions),
        "The convolutions for images, each as FILTERS:SIZE:STRIDE[:PADDING], such as 16:4:2,32:3:1:same. PADDING is"
        " the number of zeros on each side, or same. The name nature stands for 32:8:4,64:4:2,64:3:1, and an empty"
        " text for images without convolutions. In Python, a list of tuples also works.",
    )
    image_size: tuple[int, int] | None = setting(
        None, f.optional(check_image_size), "Resize images to this HEIGHT,WIDTH."
    )
    frame_stack: int = setting(1, f.count, "The number of latest images that the network sees together.")
    join_after: int = setting(
        0,
        checks.integer,
        "The number of hidden layers that see only the images, before the rest of the observation joins them.",
    )
    conv_layer_norm: bool = setting(
        False, f.flag, "Normalise the outputs of each convolution over their channels.", needs=f.when("convolutions")
    )
    image_keys: tuple[str, ...] | None = setting(
        None,
        f.optional(check_keys),
        "The keys of the observation that are images. None chooses them by their types and shapes. Nested keys are"
        " joined by /, and the parts of a Tuple are 0, 1 and so on.",
    )
    channel_axis: str | tuple[str, ...] | None = setting(
        None,
        f.optional(check_channel_axis),
        "Where the channels of an image lie: first or last. None goes by the shapes. A list has an entry for each"
        " image, in the order of image_keys or else of the observation.",
    )
    image_scale: float | str | tuple[float | str, ...] | None = setting(
        None,
        f.optional(check_image_scale),
        "What pixels are divided by: a number, bounds or statistics. None means bounds. A list has an entry for each"
        " image, in the order of image_keys or else of the observation.",
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class SamplingSettings:
    """A policy that draws its actions."""

    initial_log_std: float = setting(
        0.0, checks.real, "The logarithm of the standard deviation of continuous actions at the start."
    )
    action_head: str = setting(
        "scaled",
        check_action_head,
        "How outputs become Box actions: scaled (-1 and 1 are the bounds), continuous (unchanged), uniform:K (a"
        " choice among K values) or custom:-1,...,1 (a choice among these).",
    )
    clip_actions: bool = setting(
        True, f.flag, "Clip continuous actions to their bounds. Likelihoods use the unclipped sample."
    )
    layer_norm: bool = setting(False, f.flag, "Apply layer normalisation to each hidden layer.", needs=BUILT_IN)
    orthogonal_init: bool = setting(
        False,
        f.flag,
        "Start from orthogonal weight matrices, with a gain of sqrt(2) in hidden layers, 0.01 for the actions and 1"
        " for the value.",
        needs=f.Need("new weights, in place of initial_policy", _starts_afresh),
    )

    def check_together(self) -> None:
        if self.action_head in SQUASHED_HEADS:
            raise ValueError(f"action_head={self.action_head!r} is for DDPG, TD3 and SAC; use 'scaled'")


def presets_of(algorithm: str) -> dict[str, Tree]:
    """Tuned settings by environment id."""
    file = resources.files("fastrl") / "algorithms" / "presets" / f"{algorithm}.toml"
    return tomllib.loads(file.read_text(encoding="utf-8")) if file.is_file() else {}
