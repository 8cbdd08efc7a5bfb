"""fastrl's environments and replay inside Stable-Baselines3. Needs the `sb3` extra."""

from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv

from fastrl._base import checks
from fastrl._base.extras import how_to_install
from fastrl.arrays import TransitionBuffer
from fastrl.envs.source import EnvLike, make_vec
from fastrl.envs.spaces import Info, Observation
from fastrl.envs.wrappers import find_wrapper

try:
    import torch
    from stable_baselines3.common import buffers, type_aliases
    from stable_baselines3.common.vec_env import VecEnv, VecMonitor, VecNormalize
    from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"fastrl.integrations.sb3 needs {error.name}, from the sb3 extra: {how_to_install('sb3')}", name=error.name
    ) from error

__all__ = ["ReplayBuffer", "make_vec_env"]


def make_vec_env(
    env: EnvLike,
    n_envs: int = 1,
    *,
    seed: int | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    engine: str = "auto",
    workers: int = 0,
) -> VecEnv:
    """`fastrl.make_vec` as a VecEnv, under a VecMonitor so that episode returns are logged."""
    seed = None if seed is None else checks.integer("seed", seed)
    envs = make_vec(env, n_envs, env_kwargs=env_kwargs, engine=engine, workers=workers, autoreset_mode="same_step")
    adapter = _Adapter(envs)
    if seed is not None:
        adapter.seed(seed)
    return VecMonitor(adapter)


class _Adapter(VecEnv):
    """A same-step Gymnasium VectorEnv behind Stable-Baselines3's interface."""

    def __init__(self, envs: VectorEnv) -> None:
        self._envs = envs
        super().__init__(envs.num_envs, envs.single_observation_space, envs.single_action_space)

    def reset(self) -> Observation:
        options = self._options[0]
        if any(other is not options and repr(other) != repr(options) for other in self._options):
            raise ValueError(f"reset options must be the same for every environment, got {self._options}")
        observations, info = self._envs.reset(seed=self._seeds, options=options or None)
        self.reset_infos = [_info_of(env, info) for env in range(self.num_envs)]
        self._reset_seeds()
        self._reset_options()
        return observations

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> tuple[Observation, np.ndarray, np.ndarray, list[Info]]:
        observations, rewards, terminated, truncated, info = self._envs.step(self._actions)
        final_observations = info.pop("final_obs", ())
        final_info = info.pop("final_info", {})
        ended = terminated | truncated
        infos = [{"TimeLimit.truncated": False} for _ in range(self.num_envs)]
        if any(not key.startswith("_") for key in info):
            for env, own in enumerate(infos):
                own.update(_info_of(env, info))
        for env in ended.nonzero()[0].tolist():
            self.reset_infos[env] = _info_of(env, info)
            infos[env] = {
                **_info_of(env, final_info),
                "terminal_observation": final_observations[env],
                "TimeLimit.truncated": not terminated[env],
            }
        return observations, rewards.astype(np.float32), ended, infos

    def close(self) -> None:
        self._envs.close()

    def get_images(self) -> Sequence[object]:
        return self._envs.render() or ()

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        if attr_name in ("render_mode", "spec"):
            return [getattr(self._envs, attr_name) for _ in self._get_indices(indices)]
        return [env.get_wrapper_attr(attr_name) for env in self._env_objects(attr_name, indices)]

    def set_attr(self, attr_name: str, value: object, indices: VecEnvIndices = None) -> None:
        for env in self._env_objects(attr_name, indices):
            env.set_wrapper_attr(attr_name, value)

    def env_method(self, method_name: str, *args: object, indices: VecEnvIndices = None, **kwargs: object) -> list[Any]:
        return [method(*args, **kwargs) for method in self.get_attr(method_name, indices)]

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        envs = getattr(self._envs, "envs", None)
        return [bool(envs and find_wrapper(envs[i], wrapper_class)) for i in self._get_indices(indices)]

    def _env_objects(self, name: str, indices: VecEnvIndices) -> list[gymnasium.Env]:
        if not hasattr(self._envs, "envs"):
            raise AttributeError(f"cannot reach {name!r}: that needs engine='gymnasium' and workers=0")
        return [self._envs.envs[index] for index in self._get_indices(indices)]


def _info_of(env: int, info: Info) -> Info:
    """One environment's share of a vector info, in which `_key` flags those that have `key`."""
    return {
        key: _info_of(env, value) if isinstance(value, dict) else value[env]
        for key, value in info.items()
        if f"_{key}" in info and info[f"_{key}"][env]
    }


class ReplayBuffer(buffers.ReplayBuffer):
    """A `replay_buffer_class` that stores each observation once, Dict observations included.

    `replay_buffer_kwargs` may hold `n_steps` with its `gamma`, `handle_timeout_termination` and `seed`.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        n_steps: int = 1,
        gamma: float = 0.99,
        seed: int | None = None,
    ) -> None:
        if optimize_memory_usage:
            raise ValueError("optimize_memory_usage must be False: this buffer stores observations once anyway")
        steps_per_env = max(checks.integer("buffer_size", buffer_size, 1) // checks.integer("n_envs", n_envs, 1), 1)
        # The parent's own constructor would allocate its arrays.
        buffers.BaseBuffer.__init__(self, steps_per_env, observation_space, action_space, device, n_envs)
        self.optimize_memory_usage = False
        self.handle_timeout_termination = handle_timeout_termination
        self._n_steps = checks.integer("n_steps", n_steps, 1)
        states: dict[str, Any]
        if isinstance(observation_space, spaces.Dict):
            self._keys: dict[str, str | None] = {f"obs.{key}": key for key in observation_space}
            states = {f"obs.{key}": (self.obs_shape[key], part.dtype) for key, part in observation_space.items()}
        else:
            self._keys = {"obs": None}
            states = {"obs": (self.obs_shape, observation_space.dtype)}
        self._transitions = TransitionBuffer(
            steps_per_env * n_envs,
            {**states, "action": (self.action_dim, self._maybe_cast_dtype(action_space.dtype))},
            with_next=list(states),
            num_envs=n_envs,
            n_step=n_steps,
            gamma=gamma if n_steps > 1 else 1,
            # Stable-Baselines3 has seeded NumPy's global generator with the model's seed.
            seed=np.random.randint(2**31) if seed is None else seed,  # noqa: NPY002
        )
        self._shapes = {name: (n_envs, *field.shape) for name, field in self._transitions.fields.items()}

    def add(
        self,
        obs: Observation,
        next_obs: Observation,
        action: np.ndarray,
        reward: np.ndarray,
        done: np.ndarray,
        infos: list[Info],
    ) -> None:
        step = {"action": action.reshape(self._shapes["action"]), "reward": reward}
        for name, key in self._keys.items():
            step[name] = (obs if key is None else obs[key]).reshape(self._shapes[name])
            step[f"next_{name}"] = (next_obs if key is None else next_obs[key]).reshape(self._shapes[name])
        terminated = ended = np.asarray(done, np.bool_)
        if self.handle_timeout_termination and np.count_nonzero(ended):
            terminated = ended & [not info.get("TimeLimit.truncated", False) for info in infos]
        self._transitions.add(terminated=terminated, truncated=ended, valid=None, **step)
        self.pos: int = (self.pos + 1) % self.buffer_size
        self.full: bool = self.full or self.pos == 0

    def sample(
        self, batch_size: int, env: VecNormalize | None = None
    ) -> type_aliases.ReplayBufferSamples | type_aliases.DictReplayBufferSamples:
        batch = self._transitions.sample(batch_size)
        discounts = batch["discount"][:, None]
        is_dict = isinstance(self.observation_space, spaces.Dict)
        return (type_aliases.DictReplayBufferSamples if is_dict else type_aliases.ReplayBufferSamples)(
            observations=self._observations(batch, "", env),
            actions=self._tensor(batch["action"]),
            next_observations=self._observations(batch, "next_", env),
            dones=self._tensor((discounts == 0).astype(np.float32)),
            rewards=self._tensor(self._normalize_reward(batch["reward"][:, None], env)),
            discounts=self._tensor(discounts) if self._n_steps > 1 else None,
        )

    def reset(self) -> None:
        super().reset()
        self._transitions.clear()

    def _observations(
        self, batch: dict[str, np.ndarray], prefix: str, env: VecNormalize | None
    ) -> torch.Tensor | dict[str, torch.Tensor]:
        if "obs" in self._keys:
            return self._tensor(self._normalize_obs(batch[prefix + "obs"], env))
        parts = self._normalize_obs({key: batch[prefix + name] for name, key in self._keys.items()}, env)
        return {key: self._tensor(part) for key, part in parts.items()}

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(self.device)  # Samples are fresh, so this need not copy.
