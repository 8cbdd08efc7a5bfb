"""fastrl's environments and replay inside Stable-Baselines3, and its models as policies. Needs the `sb3` extra."""

import dataclasses
import functools
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

from fastrl._base import checks
from fastrl._base.extras import how_to_install
from fastrl._base.paths import FilePath, full_path
from fastrl._base.threads import thread_count
from fastrl.arrays import TransitionBuffer
from fastrl.arrays.replay.stacks import likely_stack, worth_sharing
from fastrl.envs.gymnasium_vector import WorkerVectorEnv
from fastrl.envs.source import EnvLike, EnvSource
from fastrl.envs.spaces import Info, Observation, Options
from fastrl.integrations.sealed import KEY, SealingWrapper, full_name, wrapper_names

try:
    import torch
    from stable_baselines3.common import buffers, type_aliases
    from stable_baselines3.common.monitor import Monitor
    from stable_baselines3.common.vec_env import VecEnv, VecMonitor, VecNormalize
    from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices

    from fastrl.integrations.sb3_import import import_network, import_policy
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"fastrl.integrations.sb3 needs {error.name}, from the sb3 extra: {how_to_install('sb3')}", name=error.name
    ) from error

__all__ = ["ReplayBuffer", "import_network", "import_policy", "make_vec_env"]


def make_vec_env(
    env: EnvLike,
    n_envs: int = 1,
    *,
    seed: int | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    engine: str = "auto",
    workers: int = 0,
    monitor_dir: FilePath | None = None,
    wrapper_class: Callable[..., gymnasium.Env] | None = None,
    wrapper_kwargs: Mapping[str, object] | None = None,
) -> VecEnv:
    """`fastrl.make_vec` as a VecEnv, under a VecMonitor so that episode returns are logged.

    `monitor_dir` gets a monitor.csv of all episodes. `wrapper_class(env, **wrapper_kwargs)` wraps each environment,
    which is then not compiled. The episodes that are logged are those beneath it, so `AtariWrapper` leaves whole games
    and raw scores in the log. A wrapper that ends episodes, such as a time limit, therefore belongs in the factory.

    Infos, reset options, `get_attr`, `set_attr` and `env_method` work as in `DummyVecEnv`, also with `workers`, except
    that `set_attr` reaches the wrapper or the environment that has the attribute. Of a compiled environment, `get_attr`
    gives only the `spec`, `metadata`, `render_mode` and spaces. The rest, and rendering, need `engine="gymnasium"`.
    """
    seed = None if seed is None else checks.integer("seed", seed)
    folder = None if monitor_dir is None else full_path(monitor_dir, "monitor_dir")
    wrapper: Callable[[gymnasium.Env], gymnasium.Env] = SealingWrapper
    if wrapper_class is not None:
        if not callable(wrapper_class):
            raise TypeError(f"wrapper_class must be a class or a function, got {wrapper_class!r}")
        if engine == "compiled":
            raise ValueError("wrapper_class needs Python environments, but engine is 'compiled'")
        engine = "gymnasium" if engine == "auto" else engine
        wrapper = functools.partial(_wrapped, wrapper_class, dict(wrapper_kwargs or {}))
    elif wrapper_kwargs:
        raise ValueError("wrapper_kwargs needs a wrapper_class")
    source = EnvSource(env, env_kwargs, engine, workers)
    envs = source.vector(source.check_num_envs(n_envs), AutoresetMode.SAME_STEP, thread_count(None), wrapper)
    adapter = _PythonEnvs(envs) if isinstance(envs, SyncVectorEnv | WorkerVectorEnv) else _CompiledEnvs(envs, source)
    if seed is not None:
        adapter.seed(seed)
    return _EpisodeLog(adapter, None if folder is None else str(folder / Monitor.EXT))


def _wrapped(wrapper_class: Callable[..., gymnasium.Env], keywords: Options, env: gymnasium.Env) -> SealingWrapper:
    """The Monitor goes beneath, where it sees neither a lost life nor a clipped reward."""
    monitored = env if full_name(Monitor) in wrapper_names(env) else Monitor(env)
    return SealingWrapper(wrapper_class(monitored, **keywords))


class _EpisodeLog(VecMonitor):
    """Where the environments have Monitors of their own, it takes their word for what an episode is."""

    def __init__(self, envs: VecEnv, filename: str | None) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The environment is already wrapped with a `Monitor`")
            super().__init__(envs, filename)
        self._has_monitors = all(envs.env_is_wrapped(Monitor))

    def step_wait(self) -> tuple[Observation, np.ndarray, np.ndarray, list[Info]]:
        if not self._has_monitors:
            return super().step_wait()
        observations, rewards, ended, infos = self.venv.step_wait()
        for episode in (info["episode"] for info in infos if "episode" in info):
            self.episode_count += 1
            if self.results_writer:
                seconds = round(time.time() - self.t_start, 6)
                self.results_writer.write_row({"r": episode["r"], "l": episode["l"], "t": seconds})
        return observations, rewards, ended, infos


class _Adapter(VecEnv):
    """A same-step Gymnasium VectorEnv behind Stable-Baselines3's interface."""

    def __init__(self, envs: VectorEnv) -> None:
        self._envs = envs
        super().__init__(envs.num_envs, envs.single_observation_space, envs.single_action_space)

    def _infos(self, info: Info) -> list[Info]:
        """A new dict for each environment."""
        raise NotImplementedError

    def _reset_request(self) -> Options | None:
        raise NotImplementedError

    def reset(self) -> Observation:
        observations, info = self._envs.reset(seed=self._seeds, options=self._reset_request())
        self.reset_infos = self._infos(info)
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
        infos = self._infos(info)
        final_infos = self._infos(final_info) if final_info else None
        for env in ended.nonzero()[0].tolist():
            self.reset_infos[env] = infos[env]
            infos[env] = final_infos[env] if final_infos else {}
            infos[env]["terminal_observation"] = final_observations[env]
        for own, timed_out in zip(infos, (truncated & ~terminated).tolist(), strict=True):
            own["TimeLimit.truncated"] = timed_out
        return observations, rewards.astype(np.float32), ended, infos

    def close(self) -> None:
        self._envs.close()

    def get_images(self) -> Sequence[object]:
        return self._envs.render() or ()


class _PythonEnvs(_Adapter):
    """In this process or in workers. Each is under a SealingWrapper."""

    def __init__(self, envs: SyncVectorEnv | WorkerVectorEnv) -> None:
        self._call = envs.call
        envs.set_attr("place_in_vector", list(range(envs.num_envs)))
        super().__init__(envs)

    def _infos(self, info: Info) -> list[Info]:
        return [dict(sealed.info) if sealed else {} for sealed in info.get(KEY, [None] * self.num_envs)]

    def _reset_request(self) -> Options:
        return {KEY: self._options}

    def _ask(self, indices: VecEnvIndices, request: str, *arguments: object) -> list[Any]:
        places = [range(self.num_envs)[index] for index in self._get_indices(indices)]
        answers = self._call("serve", set(places), request, *arguments)
        return [answers[place] for place in places]

    def _require(self, name: str, indices: VecEnvIndices) -> None:
        """An error in a worker would close it."""
        if not all(self._ask(indices, "has", name)):
            raise AttributeError(f"the environment has no attribute {name!r}")

    def has_attr(self, attr_name: str) -> bool:
        return all(self._ask(None, "has", attr_name))

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        self._require(attr_name, indices)
        return self._ask(indices, "get", attr_name)

    def set_attr(self, attr_name: str, value: object, indices: VecEnvIndices = None) -> None:
        self._ask(indices, "put", attr_name, value)

    def env_method(self, method_name: str, *args: object, indices: VecEnvIndices = None, **kwargs: object) -> list[Any]:
        self._require(method_name, indices)
        return self._ask(indices, "invoke", method_name, args, kwargs)

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        return self._ask(indices, "is_wrapped", full_name(wrapper_class))


def _spec_of(source: EnvSource) -> EnvSpec | None:
    """As gymnasium.make would give it."""
    if source.id is None:
        return None
    spec = gymnasium.spec(source.id)
    kwargs = {name: value for name, value in source.kwargs.items() if name != "max_episode_steps"}
    return dataclasses.replace(spec, kwargs=spec.kwargs | kwargs, max_episode_steps=source.time_limit)


class _CompiledEnvs(_Adapter):
    """They have no Python objects, and so only the attributes that describe them."""

    def __init__(self, envs: VectorEnv, source: EnvSource) -> None:
        self._attributes = {
            "spec": _spec_of(source),
            "render_mode": envs.render_mode,
            "metadata": envs.metadata,
            "observation_space": envs.single_observation_space,
            "action_space": envs.single_action_space,
        }
        super().__init__(envs)

    def _infos(self, info: Info) -> list[Info]:
        if all(key.startswith("_") for key in info):
            return [{} for _ in range(self.num_envs)]
        return [_info_of(env, info) for env in range(self.num_envs)]

    def _reset_request(self) -> Options | None:
        return next(filter(None, self._options), None)  # The environments refuse any.

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        if attr_name not in self._attributes:
            raise _out_of_reach(attr_name)
        return [self._attributes[attr_name] for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: object, indices: VecEnvIndices = None) -> None:
        raise _out_of_reach(attr_name)

    def env_method(self, method_name: str, *args: object, indices: VecEnvIndices = None, **kwargs: object) -> list[Any]:
        raise _out_of_reach(method_name)

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        return [False for _ in self._get_indices(indices)]


def _out_of_reach(name: str) -> AttributeError:
    return AttributeError(f"cannot reach {name!r} in a compiled environment: that needs engine='gymnasium'")


def _info_of(env: int, info: Info) -> Info:
    """One environment's share of a vector info, in which `_key` flags those that have `key`."""
    return {
        key: _info_of(env, value) if isinstance(value, dict) else value[env]
        for key, value in info.items()
        if f"_{key}" in info and info[f"_{key}"][env]
    }


class ReplayBuffer(buffers.ReplayBuffer):
    """A `replay_buffer_class` that stores each observation once, and each frame of a stack. It takes Dicts too.

    `replay_buffer_kwargs` may hold `n_steps` with its `gamma`, since a model passes neither of its own to a custom
    buffer. `VecNormalize` scales and clips each reward before they are summed. `handle_timeout_termination` bootstraps
    at a time limit, and the `seed` of the sampling follows the model's by default.

    Leave `optimize_memory_usage` off. A NaN or an infinity is refused when it is added. There are no `observations` or
    `rewards` arrays to index, and no hindsight relabelling. `model.save_replay_buffer` works, and writes a pickle.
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
        images = {name: shape for name, (shape, dtype) in states.items() if dtype == np.uint8 and len(shape) >= 3}
        self._transitions = TransitionBuffer(
            steps_per_env * n_envs,
            {**states, "action": (self.action_dim, self._maybe_cast_dtype(action_space.dtype))},
            with_next=list(states),
            num_envs=n_envs,
            n_step=n_steps,
            gamma=gamma if n_steps > 1 else 1,
            # Stable-Baselines3 has seeded NumPy's global generator with the model's seed.
            seed=np.random.randint(2**31) if seed is None else seed,  # noqa: NPY002
            frames={name: worth_sharing([likely_stack(0, shape)], np.uint8) for name, shape in images.items()},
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
        # Its normalisation clips, so it must see each reward before they are summed.
        batch = self._transitions.sample(batch_size, reward_transform=None if env is None else env.normalize_reward)
        discounts = batch["discount"][:, None]
        is_dict = isinstance(self.observation_space, spaces.Dict)
        return (type_aliases.DictReplayBufferSamples if is_dict else type_aliases.ReplayBufferSamples)(
            observations=self._observations(batch, "", env),
            actions=self._tensor(batch["action"]),
            next_observations=self._observations(batch, "next_", env),
            dones=self._tensor((discounts == 0).astype(np.float32)),
            rewards=self._tensor(batch["reward"][:, None]),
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
