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

    seed: int = setting(0, checks.integer, "Source of all randomness in the run.")
    total_steps: int = setting(
        1_000_000, f.count, "Environment steps to train for; schedules follow it.", change=f.ANY_TIME
    )
    num_envs: int = setting(
        8, functools.partial(f.count, maximum=MAX_ENVS), "Environments that are stepped side by side.", change=f.ON_LOAD
    )
    threads: int | None = setting(
        None,
        f.optional(functools.partial(f.count, maximum=MAX_THREADS)),
        "Threads to use; none means every core.",
        change=f.ON_LOAD,
    )
    hidden: tuple[int, ...] = setting((64, 64), check_hidden, "Sizes of the policy's hidden layers.", needs=BUILT_IN)
    activation: str = setting("tanh", f.one_of(ACTIVATIONS), "tanh, relu, elu or lrelu.", needs=BUILT_IN)
    normalize_observations: bool = setting(True, f.flag, "Standardise observations by running statistics.")
    observation_clip: float = setting(
        10.0,
        f.positive,
        "Limit on standardised observations.",
        needs=f.when("normalize_observations"),
        change=f.ANY_TIME,
    )
    min_observation_std: float = setting(
        1e-4,
        f.positive,
        "Floor on the deviation that standardises them.",
        needs=f.when("normalize_observations"),
        change=f.ANY_TIME,
    )
    initial_policy: Policy | str | None = setting(None, f.optional(policy_or_path), "A saved policy to start from.")
    log_info: tuple[str, ...] = setting(
        (), f.names, "Keys of the info at an episode's end to log, as info/KEY.", change=f.ON_LOAD
    )
    checkpoint_seconds: float = setting(
        60.0, f.non_negative, "Time between checkpoints in a run folder.", change=f.ANY_TIME
    )
    checkpoint_every: int | None = setting(
        None,
        f.optional(f.count),
        "Steps between numbered checkpoints, which are kept.",
        change=f.ANY_TIME,
        is_step=True,
    )
    keep_checkpoints: int | None = setting(
        None, f.optional(f.count), "Keep only this many numbered ones, the latest.", change=f.ANY_TIME
    )
    eval_every: int | None = setting(
        None,
        f.optional(f.count),
        "Steps between evaluations, which keep the best policy.",
        change=f.ANY_TIME,
        is_step=True,
    )
    eval_episodes: int = setting(
        20, f.repeats_or_0, "Episodes in each evaluation, and in the one that ends a command.", change=f.ANY_TIME
    )
    tensorboard: bool = setting(False, f.flag, "Also log to TensorBoard, in the run folder.", change=f.ANY_TIME)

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
        "What runs the updates: kernel, tensorflow, or auto (the kernel wherever it can).",
        change=f.ON_LOAD,
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class GrowthSettings:
    grow_policy: bool = setting(
        False,
        f.flag,
        "Let initial_policy be smaller; the larger one starts out acting the same.",
        needs=f.when("initial_policy"),
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class KeySettings:
    policy_keys: tuple[str, ...] | None = setting(
        None, f.optional(check_keys), "The parts of a Dict observation that the policy sees; none means all."
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ValueKeySettings:
    value_keys: tuple[str, ...] | None = setting(
        None, f.optional(check_keys), "The parts that the value function sees; none means as policy_keys."
    )

    def check_together(self) -> None:
        if self.value_keys and getattr(self, "baseline", None) == "shared":
            raise ValueError("value_keys needs a value function of its own, which baseline='shared' is not")


@dataclasses.dataclass(frozen=True, kw_only=True)
class HindsightSettings:
    hindsight: str | None = setting(
        None, f.optional(f.one_of(STRATEGIES)), "future or final: also replay steps for goals that were reached then."
    )
    hindsight_goals: int = setting(
        4, f.repeats, "Steps drawn with such a goal for each with its own.", needs=f.when("hindsight"), change=f.ON_LOAD
    )
    hindsight_info: tuple[str, ...] = setting(
        (), f.names, "The numbers in a step's info that compute_reward reads.", needs=f.when("hindsight")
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
    recurrent: str | None = setting(None, f.optional(f.one_of(CELLS)), "gru or lstm: a cell after the hidden layers.")
    recurrent_size: int = setting(DEFAULT_RECURRENT_SIZE, f.count, "Units of the recurrent cell.", needs=_MEMORY)
    sequence_length: int = setting(32, f.count, "Steps through which a recurrent cell's gradient flows.", needs=_MEMORY)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImageSettings:
    convolutions: str | Convolutions | None = setting(
        None,
        f.optional(check_convolutions),
        "For images: FILTERS:SIZE:STRIDE[:PADDING],... such as 16:4:2,32:3:1:same, or nature.",
    )
    image_size: tuple[int, int] | None = setting(None, f.optional(check_image_size), "Resize images to HEIGHT,WIDTH.")
    frame_stack: int = setting(1, f.count, "The latest images that the network sees together.")
    join_after: int = setting(0, checks.integer, "Hidden layers that see only the images, before the rest joins them.")
    conv_layer_norm: bool = setting(
        False, f.flag, "Normalise each convolution over its channels.", needs=f.when("convolutions")
    )
    image_keys: tuple[str, ...] | None = setting(
        None, f.optional(check_keys), "The parts of the observation that are images; none goes by types and shapes."
    )
    channel_axis: str | tuple[str, ...] | None = setting(
        None, f.optional(check_channel_axis), "first or last, for all images or for each; none goes by their shapes."
    )
    image_scale: float | str | tuple[float | str, ...] | None = setting(
        None,
        f.optional(check_image_scale),
        "What divides the pixels, of all images or of each: a number, bounds or statistics; none means bounds.",
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class SamplingSettings:
    """A policy that draws its actions."""

    initial_log_std: float = setting(0.0, checks.real, "Log of the first deviation of continuous actions.")
    action_head: str = setting(
        "scaled", check_action_head, "For Box actions: scaled, continuous, uniform:K or custom:-1,...,1."
    )
    clip_actions: bool = setting(True, f.flag, "Clip continuous actions to their bounds.")
    layer_norm: bool = setting(False, f.flag, "Normalise each hidden layer.", needs=BUILT_IN)
    orthogonal_init: bool = setting(
        False,
        f.flag,
        "Start from orthogonal weight matrices.",
        needs=f.Need("new weights, in place of initial_policy", _starts_afresh),
    )

    def check_together(self) -> None:
        if self.action_head in SQUASHED_HEADS:
            raise ValueError(f"action_head={self.action_head!r} is for DDPG, TD3 and SAC; use 'scaled'")


def presets_of(algorithm: str) -> dict[str, Tree]:
    """Tuned settings by environment id."""
    file = resources.files("fastrl") / "algorithms" / "presets" / f"{algorithm}.toml"
    return tomllib.loads(file.read_text(encoding="utf-8")) if file.is_file() else {}
