"""One episode, step by step, to look at."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, SupportsFloat

import gymnasium
import numpy as np

from fastrl._base import checks
from fastrl.envs.gymnasium_vector import stacked
from fastrl.envs.results import read_reset, read_step
from fastrl.envs.source import EnvLike, EnvSource
from fastrl.policies.policy import Policy, actor_of
from fastrl.rollouts.evaluation import checked_policy, episode_streams, play_episodes
from fastrl.rollouts.populations import require_float_actions, unperturbed


@dataclasses.dataclass(frozen=True, eq=False)
class Episode:
    """One episode, with a row of `observations`, `actions` and float32 `rewards` for each step.

    Each observation is the one before its action. `frames` has any pictures, of which there is one more than steps.
    """

    observations: Any
    actions: Any
    rewards: np.ndarray
    terminated: bool
    frames: list[np.ndarray]
    fps: float | None

    def __len__(self) -> int:
        return len(self.rewards)

    def __repr__(self) -> str:
        return f"Episode(return {self.rewards.sum(dtype=np.float64):.6g} in {len(self)} steps)"


class _Recorder(gymnasium.Wrapper):
    def __init__(self, env: gymnasium.Env, show: Callable[[np.ndarray], object] | None) -> None:
        super().__init__(env)
        self._show = show
        self.observations: list[object] = []
        self.actions: list[object] = []
        self.rewards: list[float] = []
        self.terminated = False

    def _see(self, observation: object) -> None:
        self.observations.append(copy.deepcopy(observation))
        if self._show and (frame := self.env.render()) is not None:
            self._show(np.array(frame))

    def reset(self, **arguments: Any) -> tuple[object, dict]:
        result = read_reset(self.env, **arguments)
        self._see(result[0])
        return result

    def step(self, action: object) -> tuple[object, SupportsFloat, bool, bool, dict]:
        self.actions.append(copy.deepcopy(action))
        result = read_step(self.env, action)
        self._see(result.observation)
        self.rewards.append(result.reward)
        self.terminated = result.terminated
        return result


def rollout(
    policy: Policy,
    env: EnvLike,
    *,
    seed: int = 0,
    deterministic: bool = True,
    action_noise_std: float = 0.0,
    max_episode_steps: int | None = None,
    render: bool | Callable[[np.ndarray], object] = False,
    env_kwargs: Mapping[str, object] | None = None,
) -> Episode:
    """Play and keep the first episode of `evaluate(policy, env, seed=seed, engine="gymnasium")`.

    `render=True` also keeps the pictures. A function is given each one instead, so that they need no memory.
    """
    actor = actor_of(checked_policy(policy))
    explore = not checks.boolean("deterministic", deterministic)
    noise = checks.real("action_noise_std", action_noise_std, 0)
    require_float_actions(noise, policy.action_space)
    population = unperturbed(actor, episode_streams(seed, 1))._replace(action_noise=noise)
    frames: list[np.ndarray] = []
    show = render if callable(render) else frames.append if checks.boolean("render", render) else None
    source = EnvSource(env, env_kwargs, "gymnasium")
    source.preprocess_atari(policy.observation_space)
    with source.single(rendered=show is not None) as single:
        if show and single.render_mode not in ("rgb_array", "human"):
            raise ValueError(f"render needs an environment with render_mode='rgb_array', got {single.render_mode!r}")
        seen = _Recorder(single, show)
        play_episodes(policy, EnvSource(seen), population, explore, max_episode_steps, 1, 1)
    return Episode(
        stacked(seen.observation_space, seen.observations[:-1]),
        stacked(seen.action_space, seen.actions),
        np.array(seen.rewards, np.float32),
        seen.terminated,
        frames,
        seen.metadata.get("render_fps"),
    )
