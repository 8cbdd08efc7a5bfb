"""Task-embedding policy optimisation (Hausman et al., ICLR 2018): one policy, and a latent skill for each task."""

import contextlib
import dataclasses
import json
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from fastrl._base import checks, seeds
from fastrl._base.buffers import frozen
from fastrl._base.treefile import Tree
from fastrl._ext.heads import MAX_LOG_STD, MIN_LOG_STD
from fastrl.algorithms.architecture import IMAGES
from fastrl.algorithms.core import settings as s
from fastrl.algorithms.core.schedules import Schedule, check_schedule
from fastrl.algorithms.core.settings import inherited, setting, without
from fastrl.algorithms.npo import NPO, NPOSettings
from fastrl.algorithms.on_policy.inference import InferenceNetwork, gaussian_of
from fastrl.algorithms.on_policy.settings import EpisodeSettings
from fastrl.envs.source import EnvLike, EnvSource
from fastrl.envs.spaces import ObservationCodec, numeric
from fastrl.networks.spec import CELLS, InputScaling, NetworkSpec, check_hidden
from fastrl.policies.distributions import Gaussian
from fastrl.policies.policy import Policy, actor_of, architecture_of
from fastrl.rewards.source import Context
from fastrl.rollouts.engines import open_engine
from fastrl.rollouts.evaluation import Evaluation, evaluate
from fastrl.rollouts.tasks import TaskEngines, with_inputs, with_latent
from fastrl.storage.history import Metrics

INFERENCE_CLIP = 3.0


def _check_tasks(name: str, value: Any) -> tuple[dict[str, Any], ...]:
    try:
        tasks = json.loads(value if isinstance(value, str) else json.dumps(value))
    except (TypeError, ValueError, RecursionError):
        tasks = None
    if not isinstance(tasks, list) or not all(isinstance(task, dict) for task in tasks):
        raise TypeError(
            f"""{name} must be a list of plain env_kwargs such as [{{"g": 9}}], got {reprlib.repr(value)}"""
        )
    return tuple(tasks)


@dataclasses.dataclass(frozen=True, kw_only=True)
@without("rollout_steps", "value_coef", *IMAGES)
class TENPOSettings(EpisodeSettings, NPOSettings):
    tasks: str | tuple[dict[str, Any], ...] = setting((), _check_tasks, "Each task's env_kwargs, as a JSON list.")
    rollout_episodes: int = setting(16, s.count, "Whole episodes of each task in an iteration's batch.")
    latent_size: int = setting(2, s.count, "Length of the latent vector.")
    initial_latent_log_std: float = setting(
        -1.5,
        lambda name, value: checks.real(name, value, MIN_LOG_STD, MAX_LOG_STD),
        "Log of a latent's first deviation.",
    )
    encoder_hidden: tuple[int, ...] = setting((), check_hidden, "Sizes of the task encoder's hidden layers.")
    encoder_entropy_coef: Schedule = setting(1e-3, check_schedule, "Weight of the encoder's entropy in the objective.")
    inference_hidden: tuple[int, ...] = setting((32, 32), check_hidden, "Sizes of the inference network's layers.")
    inference_recurrent: str | None = setting(None, s.optional(s.one_of(CELLS)), "gru or lstm, for that network.")
    inference_window: int = setting(6, s.count, "Consecutive observations from which it infers the latent.")
    inference_coef: Schedule = setting(0.01, check_schedule, "Weight of its log-likelihood in the reward.")
    learning_rate: Schedule = inherited(NPOSettings, "learning_rate", 1e-3)
    value_learning_rate: Schedule | None = setting(
        None, s.optional(s.positive_schedule), "For the value and inference networks; none means learning_rate."
    )
    entropy_coef: Schedule = setting(1e-3, check_schedule, "Weight of the action's -log p in the reward.")
    entropy_method: str = inherited(NPOSettings, "entropy_method", "max", fixed=True)
    sampled_entropy: bool = inherited(NPOSettings, "sampled_entropy", True, fixed=True)
    _centres_with_max_entropy: ClassVar[bool] = True

    @property
    def _fits_jointly(self) -> bool:
        return False


class TENPO(NPO[TENPOSettings]):
    """Task-embedding policy optimisation. The tasks are the setting `tasks`, or in Python a list as `env`.

    `policy` acts on pairs of an observation and a latent; `policy_for` gives one that takes observations alone.
    """

    name = "tenpo"
    _settings_class = TENPOSettings

    def __init__(self, env: EnvLike | Sequence[EnvLike], **arguments: Any) -> None:
        self._listed = list(env) if isinstance(env, list | tuple) else None
        if self._listed == [] or (self._listed and arguments.get("tasks")):
            raise ValueError("give the tasks either as a list of environments or as the setting tasks")
        self._source_arguments = {name: arguments[name] for name in ("engine", "workers") if name in arguments}
        first: Any = self._listed[0] if self._listed else env
        if self._listed:
            arguments["preset"] = False
        super().__init__(first, **arguments)

    def _settings_for_envs(self, num_envs: int, given: Mapping[str, Any]) -> dict[str, Any]:
        return {"num_envs": num_envs}

    def _steps_per_iteration(self) -> None:
        return None

    def _new_policy(self) -> Policy:
        chosen, kwargs = self._settings, self._source.kwargs
        if self._listed:
            engines, given = [self._engine], [(env, kwargs) for env in self._listed[1:]]
        elif not chosen.tasks:
            raise ValueError('TENPO needs tasks: the setting, such as [{"g": 9}, {"g": 11}], or a list of environments')
        else:
            self._engine.close()
            engines, given = [], [(self._env, kwargs | dict(task)) for task in chosen.tasks]  # type: ignore[arg-type]
        self._task_envs = [(self._env, kwargs)] * len(engines) + given
        sources = [EnvSource(*pair, **self._source_arguments) for pair in given]
        self._task_count = len(self._task_envs)
        checks.fits_in_memory(f"latent_size={chosen.latent_size}", 256 * chosen.latent_size * self._lanes())
        self._horizon = max(chosen._horizon(each, self._lanes()) for each in sources + [self._source] * len(engines))
        with contextlib.ExitStack() as opened:
            for source in sources:
                count = source.fixed_num_envs or chosen.num_envs
                engines.append(
                    open_engine(source, count, chosen.seed, self._threads, chosen.log_info, cluster=self._cluster)
                )
                opened.callback(engines[-1].close)
            self._engine = self._tasks = TaskEngines(engines, chosen.latent_size)  # type: ignore[assignment]
            opened.pop_all()
        return chosen._new_policy(*self._tasks.spaces)

    def _latent_size(self) -> int:
        return self._settings.latent_size

    def _context_for_sources(self) -> Context:
        context = super()._context_for_sources()
        return dataclasses.replace(context, observation_space=self._tasks.task_spaces[0])

    def _lanes(self) -> int:
        return self._task_count * self._settings.rollout_episodes

    def _batch_shape(self) -> tuple[int, int]:
        return self._horizon, self._lanes()

    def _baseline_spec(self) -> NetworkSpec:
        spec = actor_of(self._policy).spec
        return dataclasses.replace(spec, inputs=spec.inputs + self._task_count)

    def _set_up(self) -> None:
        chosen, rng = self._settings, seeds.generator(self._settings.seed, "latent weights")
        size, window, cell = chosen.latent_size, chosen.inference_window, chosen.inference_recurrent
        self._encoder = NetworkSpec(self._task_count, chosen.encoder_hidden, 2 * size, chosen.activation)
        weights = self._state["encoder_weights"] = self._encoder.initial_weights(rng, 1.0)
        parts = self._encoder.named(weights)
        parts["out/w"][:, size:], parts["out/b"][size:] = 0, chosen.initial_latent_log_std
        inputs = window * (actor_of(self._policy).spec.inputs - size)
        checks.fits_in_memory(f"inference_window={window}", 16 * inputs * self._horizon * self._lanes())
        spec = NetworkSpec(inputs, chosen.inference_hidden, 2 * size, chosen.activation)
        spec = dataclasses.replace(spec, recurrent=cell, recurrent_size=chosen.recurrent_size) if cell else spec
        self._inference = InferenceNetwork(spec, window)
        self._state |= self._inference.initial_state(rng)
        super()._set_up()

    def _adopt_observation_stats(self) -> None:
        """The latent is not scaled, since it must stay what the encoder made."""
        super()._adopt_observation_stats()
        if self._settings.normalize_observations:
            mean, std = self._policy.observation_mean.copy(), self._policy.observation_std.copy()
            mean[-self._settings.latent_size :], std[-self._settings.latent_size :] = 0, 1
            self._policy = self._policy.with_observation_stats(mean, std, clip=self._settings.observation_clip)

    def _moved_weights(self) -> np.ndarray:
        return np.concatenate([self._policy.weights, self._state["encoder_weights"]])

    def _encoded(self) -> Gaussian:
        one_hot, as_given = np.eye(self._task_count, dtype=np.float32), InputScaling.identity(self._task_count)
        return gaussian_of(self._encoder.predict(self._state["encoder_weights"], as_given, one_hot, 1))

    def _iterate(self) -> Metrics:
        chosen, actor, state = self._settings, actor_of(self._policy), dict(self._state)
        learner, progress = self._learner, self._share_done
        rng, shape = (
            seeds.generator(chosen.seed, "episodes", self._updates),
            (self._task_count, chosen.rollout_episodes),
        )
        encoded, noise = self._encoded(), rng.standard_normal((*shape, chosen.latent_size))
        latents = encoded.mean[:, None] + np.exp(encoded.log_std[:, None]) * noise
        batch, info = self._tasks.record(actor, latents, seeds.streams(rng, *shape, 2), self._horizon)
        latents, noise = (array.reshape(self._lanes(), -1) for array in (latents, noise))
        tasks = np.eye(self._task_count).repeat(chosen.rollout_episodes, axis=0)

        log_q = self._inference.log_probs(state, batch, actor.scaling, latents)
        bonus = self._scheduled(chosen.inference_coef) * log_q.clip(-INFERENCE_CLIP, INFERENCE_CLIP)
        # The baseline also sees the task.
        informed, scaling = with_inputs(batch, tasks), _padded(actor.scaling, self._task_count)
        values = learner.baseline.values(state, informed, dataclasses.replace(actor, scaling=scaling))
        rewards = learner.rewards(actor, batch._replace(rewards=self._rewarded(batch).rewards + bonus), progress)
        columns, explained = learner.targets(batch, rewards, values)
        by_episode = {"tasks": tasks, "latent_noise": noise}
        columns |= {name: np.broadcast_to(rows, (self._horizon, *rows.shape)) for name, rows in by_episode.items()}
        table = self._table(batch, **columns)

        from fastrl.graphs.tenpo import LatentPolicyModel

        model = LatentPolicyModel(actor.spec, self._model().choice_counts, self._encoder)
        weight = self._scheduled(chosen.encoder_entropy_coef)
        flat, updates, metrics = learner.improve(
            state, table, model, self._moved_weights(), self._updates, progress, encoder_entropy_coef=weight
        )
        state["encoder_weights"] = flat[actor.spec.size :]
        metrics |= self._inference.fit(state, batch, actor.scaling, latents, chosen, learner.value_rate(progress))
        table = dataclasses.replace(table, observations=informed.observations, scaling=scaling)
        metrics |= learner.baseline.fit(state, informed, table, learner.value_rate(progress))
        self._require_finite(np.array([*metrics.values()]))
        metrics |= self._commit(flat[: actor.spec.size], state, updates, [(batch, info)])

        returns = batch.rewards.sum(axis=0).reshape(shape).mean(axis=1)
        metrics |= {"explained_variance": explained, "encoder_entropy": float(encoded.entropy().mean())}
        return metrics | {f"episode_return/{task}": value for task, value in enumerate(returns.tolist())}

    def _checkpoint(self) -> Tree:
        return super()._checkpoint() | ({"environment": None} if self._listed else {})

    @property
    def latents(self) -> np.ndarray:
        """The mean latent of each task, as rows."""
        return self._encoded().mean

    def policy_for(self, task: int | None = None, *, latent: Any = None) -> Policy:
        """An ordinary policy with the mean latent of that task, or any other `latent`, built in."""
        if (task is None) == (latent is None):
            raise TypeError("policy_for takes either a task or a latent")
        size = self._settings.latent_size
        latent = self.latents[checks.integer("task", task, 0, self._task_count - 1)] if latent is None else latent
        if (latent := numeric("latent", latent)).shape != (size,) or not np.isfinite(latent).all():
            raise ValueError(f"latent must be {size} finite numbers, got {reprlib.repr(latent)}")
        actor, own = with_latent(actor_of(self._policy), latent), self._policy
        policy = Policy(*self._tasks.task_spaces, **architecture_of(own)).with_weights(actor.weights)
        clip = self._settings.observation_clip if self._settings.normalize_observations else None
        return policy.with_observation_stats(own.observation_mean[:-size], own.observation_std[:-size], clip=clip)

    def _task_policies(self) -> list[tuple[Policy, EnvLike, dict[str, Any]]]:
        return [(self.policy_for(task), env, kwargs) for task, (env, kwargs) in enumerate(self._task_envs)]

    def evaluate_tasks(self, **options: Any) -> list[Evaluation]:
        """Each task's policy on that task, with the `options` of `fastrl.evaluate`."""
        return [
            evaluate(policy, env, env_kwargs=kwargs, **self._source_arguments | options)
            for policy, env, kwargs in self._task_policies()
        ]

    def infer(self, observations: Any) -> np.ndarray:
        """For one episode's observations in order, the inference network's mean latent at each step."""
        codec = ObservationCodec(self._tasks.task_spaces[0])
        if len(shape := codec.batch_shape(observations)) != 1 or not shape[0]:
            raise ValueError(f"observations must be the steps of one episode, got a batch of shape {shape}")
        if not np.isfinite(rows := codec.encode(observations, shape)).all():
            raise ValueError("observations must be finite")
        windows, scaling = self._inference.inputs(rows[:, None], np.array(shape), actor_of(self._policy).scaling)
        weights, follows = self._state["inference_weights"], np.ones(shape, bool)
        return gaussian_of(self._inference.spec.trace(weights, scaling, windows[:, 0], 1, None, follows).outputs).mean


def _padded(scaling: InputScaling, count: int) -> InputScaling:
    """With further inputs that stay as they are."""
    shift, scale = np.pad(scaling.shift, (0, count)), np.pad(scaling.scale, (0, count), constant_values=1)
    return InputScaling(frozen(shift, np.float32), frozen(scale, np.float32), scaling.clip)
