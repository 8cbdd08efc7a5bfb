"""Task-embedding policy optimisation (Hausman et al., ICLR 2018): one policy, and a latent skill for each task.

A Gaussian encoder draws a latent z for each episode. The reward gains inference_coef * clip(log q(z), -3, 3) and
-entropy_coef * log p(action), where the inference network q reads the next `inference_window` observations. The policy
and the encoder improve together. Then q is fitted, and then the baseline, which also sees the task.
"""

import contextlib
import dataclasses
import json
import reprlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from fastrl._base import checks, seeds
from fastrl._base.buffers import frozen
from fastrl._base.schedules import Schedule
from fastrl._base.treefile import Tree
from fastrl._ext.heads import MAX_LOG_STD, MIN_LOG_STD
from fastrl._ext.rollout import Batch
from fastrl.algorithms.npo import LEARNERS, LOSSES, NPO, ChoiceSettings
from fastrl.algorithms.ppo import PPOSettings
from fastrl.algorithms.trpo import LineSearchSettings, TrustRegionSettings
from fastrl.envs.source import EnvLike, EnvSource
from fastrl.envs.spaces import ObservationCodec, numeric
from fastrl.graphs.library import Tensor, tf
from fastrl.networks.distributions import Distribution, Gaussian
from fastrl.networks.forward import forward, unflatten
from fastrl.networks.spec import CELLS, InputScaling, NetworkSpec, check_hidden
from fastrl.options.reward_sources import RESTORED_SOURCES, Rewards, RewardSettings, trained_sources
from fastrl.policies.actor import Actor
from fastrl.policies.policy import Policy, architecture_of
from fastrl.rollouts.engines import open_engine
from fastrl.rollouts.evaluation import Evaluation, evaluate
from fastrl.rollouts.tasks import TaskEngines, with_inputs, with_latent
from fastrl.storage.history import Metrics
from fastrl.training import fields as f
from fastrl.training.advantages import Advantages, EntropySettings, targets
from fastrl.training.agent import Agent
from fastrl.training.baselines import ValueRateSettings, new_baseline
from fastrl.training.fields import same_as, setting
from fastrl.training.latents import Descriptions, Encoder, InferenceNetwork, encoder_outputs, traced_gaussian
from fastrl.training.periodic_evaluation import Task
from fastrl.training.policy_gradient import PolicyGradientSettings
from fastrl.training.run import Rollout, Run
from fastrl.training.sampling import EpisodeSettings, horizon_of, require_room_for_epochs, sampling_policy, table_of
from fastrl.training.settings import GrowthSettings, MemorySettings
from fastrl.updates.losses import Loss
from fastrl.updates.models import PolicyAndValue, PolicyModel
from fastrl.updates.policy_gradient import EntropyBonus, PolicyLoss
from fastrl.updates.tables import Minibatch

INFERENCE_CLIP = 3.0
MAX_WORDS = 64


def _check_tasks(name: str, value: object) -> tuple[Tree, ...]:
    try:
        tasks = json.loads(value if isinstance(value, str) else json.dumps(value))
    except (TypeError, ValueError, RecursionError):
        tasks = None
    if not isinstance(tasks, list) or not all(isinstance(task, dict) for task in tasks):
        raise TypeError(
            f"""{name} must be a list of plain env_kwargs such as [{{"g": 9}}], got {reprlib.repr(value)}"""
        )
    return tuple(tasks)


def _words_of(name: str, description: object) -> list[str]:
    if not isinstance(description, str):
        raise TypeError(f"{name} must be text, got {reprlib.repr(description)}")
    words = description.split()
    checks.integer(f"the number of words in {name}", len(words), 1, MAX_WORDS)
    return words


def _check_descriptions(name: str, value: object) -> tuple[str, ...]:
    if not isinstance(value, list | tuple):
        raise TypeError(f"{name} must be a list of texts, got {reprlib.repr(value)}")
    return tuple(" ".join(_words_of(f"each of {name}", description)) for description in value)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TENPOSettings(
    RewardSettings,
    GrowthSettings,
    MemorySettings,
    LineSearchSettings,
    TrustRegionSettings,
    ChoiceSettings,
    ValueRateSettings,
    EpisodeSettings,
    PolicyGradientSettings,
):
    tasks: str | tuple[dict[str, Any], ...] = setting(
        (), _check_tasks, "The tasks to learn, as a list with the env_kwargs of each. The flag takes JSON."
    )
    rollout_episodes: int = setting(16, f.count, "The number of whole episodes that each task plays in an iteration.")
    latent_size: int = setting(2, f.count, "The length of the latent vector that stands for a task.")
    initial_latent_log_std: float = setting(
        -1.5,
        lambda name, value: checks.real(name, value, MIN_LOG_STD, MAX_LOG_STD),
        "The logarithm of the latent vector's standard deviation at the start.",
    )
    encoder_hidden: tuple[int, ...] = setting((), check_hidden, "The sizes of the task encoder's hidden layers.")
    encoder_recurrent: str | None = setting(
        None,
        f.optional(f.one_of(CELLS)),
        "The recurrent cell, gru or lstm, with which the task encoder reads task_descriptions.",
    )
    task_descriptions: tuple[str, ...] = setting(
        (),
        _check_descriptions,
        "A few words on each task, for encoder_recurrent to read. By default it reads the task's number.",
    )
    encoder_entropy_coef: Schedule = setting(
        1e-3, f.schedule, "The weight of the task encoder's entropy in the objective.", change=f.ANY_TIME
    )
    inference_hidden: tuple[int, ...] = setting(
        (32, 32),
        check_hidden,
        "The sizes of the hidden layers of the inference network, which infers the latent vector.",
    )
    inference_recurrent: str | None = setting(
        None, f.optional(f.one_of(CELLS)), "The recurrent cell of the inference network: gru, lstm or None."
    )
    inference_window: int = setting(
        6, f.count, "The number of consecutive observations that the inference network reads."
    )
    inference_coef: Schedule = setting(
        0.01,
        f.schedule,
        "The weight in the reward of the inference network's log-likelihood of the latent vector.",
        change=f.ANY_TIME,
    )
    learning_rate: Schedule = same_as(PolicyGradientSettings, "learning_rate", 1e-3)
    value_learning_rate: Schedule | None = setting(
        None,
        f.optional(f.positive_schedule),
        "The learning rate of the value and inference networks. None means the same as learning_rate.",
        change=f.ANY_TIME,
    )
    entropy_coef: Schedule = setting(
        1e-3, f.schedule, "The weight in the reward of the action's negative log-probability.", change=f.ANY_TIME
    )
    softplus_entropy: bool = same_as(EntropySettings, "softplus_entropy")
    clip_range: Schedule = same_as(PPOSettings, "clip_range")

    # As NPO's settings would say it.
    entropy_method = "max"
    sampled_entropy = True

    def check_together(self) -> None:
        if self.task_descriptions and not self.encoder_recurrent:
            raise ValueError("task_descriptions needs encoder_recurrent='gru' or 'lstm' to read them")


@dataclasses.dataclass(frozen=True)
class LatentPolicyModel:
    """A policy whose last inputs are a latent. The encoder's weights follow its own in the flat vector."""

    policy: PolicyModel
    encoder: NetworkSpec
    descriptions: Descriptions = ()  # for a recurrent encoder

    @property
    def size(self) -> int:
        return self.policy.size + self.encoder.size

    def latents(self, weights: Tensor, batch: Minibatch) -> Gaussian:
        own = weights[self.policy.size :]
        if self.encoder.recurrent:
            return traced_gaussian(tf.matmul(batch.tasks, encoder_outputs(self.encoder, own, self.descriptions)))
        return traced_gaussian(forward(self.encoder, unflatten(self.encoder, own), batch.tasks))

    def __call__(self, weights: Tensor, batch: Minibatch) -> tuple[Distribution, Tensor]:
        # Made again from the episode's own noise, the latent carries the gradient to the encoder.
        latents = self.latents(weights, batch)
        latent = latents.mean + tf.exp(latents.log_std) * batch.latent_noise
        inputs = tf.concat([batch.inputs[:, : -latent.shape[1]], latent], axis=1)
        return self.policy(weights[: self.policy.size], batch.replace(inputs=inputs))

    def distributions(self, weights: Tensor, batch: Minibatch) -> dict[str, Distribution]:
        """The actions' KL already counts what a moved latent does, so a bound on the encoder's would only freeze it."""
        return {"": self(weights, batch)[0], "encoder_": self.latents(weights, batch)}


class TENPOScalars(NamedTuple):
    encoder_entropy_coef: float
    clip_range: float
    entropy_coef: float


@dataclasses.dataclass(frozen=True)
class TENPOLoss:
    """One of NPO's losses, less a bonus for the encoder's entropy."""

    loss: PolicyLoss
    policy: LatentPolicyModel
    scalars = TENPOScalars

    @property
    def model(self) -> PolicyAndValue:
        return self.loss.model

    def __call__(self, weights: Tensor, batch: Minibatch, scalars: TENPOScalars) -> Loss:
        loss = self.loss(weights, batch, scalars)
        entropy = batch.mean(self.policy.latents(weights, batch).entropy())
        return loss._replace(total=loss.total - scalars.encoder_entropy_coef * entropy)


class PolicyAndEncoder:
    """Both as one trainee."""

    def __init__(self, run: Run, encoder: Encoder) -> None:
        self._run = run
        self._encoder = encoder
        self.rng = run.rng

    @property
    def actor(self) -> Actor:
        return self._run.actor

    @property
    def weights(self) -> np.ndarray:
        return np.concatenate([self._run.weights, self._encoder.weights])

    @weights.setter
    def weights(self, weights: np.ndarray) -> None:
        self._run.weights, self._encoder.weights = np.split(weights, [self.actor.spec.size])

    @property
    def updates(self) -> int:
        return self._run.updates

    @updates.setter
    def updates(self, updates: int) -> None:
        self._run.updates = updates


def _padded(scaling: InputScaling, count: int) -> InputScaling:
    """With further inputs that stay as they are."""
    shift = np.pad(scaling.shift, (0, count))
    scale = np.pad(scaling.scale, (0, count), constant_values=1)
    return InputScaling(frozen(shift, np.float32), frozen(scale, np.float32), scaling.clip)


@NPO.register
class TENPO(Agent[TENPOSettings]):
    """Task-embedding policy optimisation. The tasks are the setting `tasks`, or in Python a list as `env`.

    `policy` acts on pairs of an observation and a latent; `policy_for` gives one that takes observations alone.

    A run that was given a list of environments needs it again in `fastrl.load`. With `loss="surrogate"` and
    `optimizer="trust_region"`, the bound is on the KL divergence of the actions. `recurrent` applies to the policy and
    the baseline. A task's description may have up to 64 words.

    It also logs `episode_return/N` for each task, `encoder_entropy`, `inference_loss`, and the KL divergences of the
    encoder and of the inference network.
    """

    name = "tenpo"
    settings_class = TENPOSettings
    restored_arguments = RESTORED_SOURCES
    reward_sources = property(trained_sources)

    def __init__(self, env: EnvLike | Sequence[EnvLike], **arguments: Any) -> None:
        self._listed = list(env) if isinstance(env, list | tuple) else None
        if self._listed == [] or (self._listed and arguments.get("tasks")):
            raise ValueError("give the tasks either as a list of environments or as the setting tasks")
        self._source_arguments = {name: arguments[name] for name in ("engine", "workers") if name in arguments}
        first: Any = self._listed[0] if self._listed else env
        if self._listed:
            arguments["preset"] = False
        super().__init__(first, **arguments)

    def _open_tasks(self, run: Run[TENPOSettings]) -> None:
        settings = run.settings
        kwargs = run.source.kwargs
        if self._listed:
            self._task_envs = [(env, kwargs) for env in self._listed]
            sources = [run.source, *(EnvSource(*pair, **self._source_arguments) for pair in self._task_envs[1:])]
            run.source.check_num_envs(settings.num_envs)
            run.attachments["environment"] = lambda: None  # No file can name a list.
        elif settings.tasks:
            self._task_envs = [(run.env, kwargs | dict(task)) for task in settings.tasks]  # type: ignore[arg-type]
            sources = [EnvSource(*pair, **self._source_arguments) for pair in self._task_envs]
        else:
            raise ValueError('TENPO needs tasks: the setting, such as [{"g": 9}, {"g": 11}], or a list of environments')
        self._episodes = len(sources) * settings.rollout_episodes
        checks.fits_in_memory(f"latent_size={settings.latent_size}", 256 * settings.latent_size * self._episodes)
        # Any model is a TENPO's policy, which sees a latent beside the observation.
        model = run.source.part_order
        order = model[0] if isinstance(model, spaces.Tuple) else None
        with contextlib.ExitStack() as opened:
            engines = []
            for source in sources:
                count = source.fixed_num_envs or settings.num_envs
                source.part_order = order
                limit = settings.max_episode_steps
                engine = open_engine(
                    source, count, settings.seed, run.threads, run.info_keys, limit, cluster=run.cluster
                )
                order = engine.spaces[0]
                engines.append(opened.enter_context(contextlib.closing(engine)))
            self.horizon = max(horizon_of(run, source, self._episodes) for source in sources)
            run.envs = self.engines = TaskEngines(engines, settings.latent_size)
            run.observation_space = self.engines.task_spaces[0]
            opened.pop_all()

    def _numbered(self, description: object) -> tuple[int, ...]:
        words = _words_of("description", description)
        return tuple(self._vocabulary.index(checks.choice("word", word, self._vocabulary)) for word in words)

    def _standardized(self, policy: Policy) -> Policy:
        """The latent is not scaled, since it must stay what the encoder made."""
        policy = self.run.standardized(policy)
        mean = policy.observation_mean.copy()
        std = policy.observation_std.copy()
        mean[-self.settings.latent_size :] = 0
        std[-self.settings.latent_size :] = 1
        return policy.with_observation_stats(mean, std, clip=self.settings.observation_clip)

    def build(self, run: Run[TENPOSettings]) -> None:
        settings = run.settings
        size = settings.latent_size
        self._open_tasks(run)
        run.start(sampling_policy(run), self._standardized)
        require_room_for_epochs(run, self.horizon * self._episodes)
        self.rewards = Rewards(run, latent_size=size, observation_space=self.engines.task_spaces[0])
        spec = run.actor.spec
        task_count = len(self._task_envs)
        rng = run.rng("latent weights")

        texts = settings.task_descriptions or tuple(map(str, range(task_count)))
        if len(texts) != task_count:
            raise ValueError(f"task_descriptions must have one for each of {task_count} tasks, got {len(texts)}")
        self._vocabulary = list(dict.fromkeys(" ".join(texts).split()))
        descriptions = tuple(map(self._numbered, texts))
        encoder = NetworkSpec(len(self._vocabulary), settings.encoder_hidden, 2 * size, settings.activation)
        if cell := settings.encoder_recurrent:
            encoder = dataclasses.replace(encoder, recurrent=cell, recurrent_size=settings.recurrent_size)
        self.encoder = run.learned.add(Encoder(encoder, descriptions, settings.initial_latent_log_std, rng))

        window = settings.inference_window
        inputs = window * (spec.inputs - size)
        checks.fits_in_memory(f"inference_window={window}", 16 * inputs * self.horizon * self._episodes)
        inference = NetworkSpec(inputs, settings.inference_hidden, 2 * size, settings.activation)
        if cell := settings.inference_recurrent:
            inference = dataclasses.replace(inference, recurrent=cell, recurrent_size=settings.recurrent_size)
        self.inference = run.learned.add(InferenceNetwork(run, inference, window, rng))

        # The baseline also sees the task.
        informed = dataclasses.replace(spec, inputs=spec.inputs + task_count)
        self.baseline = run.learned.add(new_baseline(run, run, jointly=False, lanes=self._episodes, like=informed))
        self.advantages = run.add(Advantages(run, run, self.baseline, self._episodes), "reward_scaler")

        policy = LatentPolicyModel(PolicyModel.of(run.actor), encoder, descriptions)
        bonus = EntropyBonus(settings.sampled_entropy, settings.softplus_entropy)
        loss = TENPOLoss(LOSSES[settings.loss](PolicyAndValue(policy), bonus), policy)
        trainee = PolicyAndEncoder(run, self.encoder)
        self.learner = run.learned.add(LEARNERS[settings.optimizer](run, trainee, self.baseline, loss))

    def _shaped_rewards(self, batch: Batch, latents: np.ndarray) -> np.ndarray:
        """reward + inference_coef log q(latent | window) - entropy_coef log p(action) (eq. 4)"""
        run = self.run
        log_q = self.inference.log_probs(batch, latents).clip(-INFERENCE_CLIP, INFERENCE_CLIP)
        surprise = np.logaddexp(0, -batch.log_probs) if run.settings.softplus_entropy else -batch.log_probs
        rewards = self.rewards.score(batch).rewards + run.scheduled(run.settings.inference_coef) * log_q
        return self.advantages.scaled(batch, rewards + run.scheduled(run.settings.entropy_coef) * surprise)

    def iterate(self, run: Run[TENPOSettings]) -> Metrics:
        actor = run.actor
        task_count = len(self._task_envs)
        shape = task_count, run.settings.rollout_episodes

        # Each episode has a latent of its own, drawn from its task's distribution.
        rng = run.rng("episodes", run.updates)
        encoded = self.encoder.distribution()
        noise = rng.standard_normal((*shape, run.settings.latent_size))
        latents = encoded.mean[:, None] + np.exp(encoded.log_std[:, None]) * noise
        rollout = Rollout(*self.engines.record(actor, latents, seeds.streams(rng, *shape, 2), self.horizon))
        batch = rollout.batch
        latents = latents.reshape(self._episodes, -1)
        tasks = np.eye(task_count).repeat(shape[1], axis=0)

        informed = with_inputs(batch, tasks)
        informed_scaling = _padded(actor.scaling, task_count)
        values = self.baseline.values(dataclasses.replace(actor, scaling=informed_scaling), informed)
        columns, fit_metrics = targets(run, batch, self._shaped_rewards(batch, latents), values)
        for name, rows in {"tasks": tasks, "latent_noise": noise.reshape(latents.shape)}.items():
            columns[name] = np.broadcast_to(rows, (self.horizon, *rows.shape))
        table = table_of(run, actor, batch, **columns)

        metrics = self.learner.learn(table)
        metrics |= self.inference.fit(batch, latents)
        informed_table = dataclasses.replace(table, observations=informed.observations, scaling=informed_scaling)
        metrics |= self.baseline.fit(informed, informed_table)
        metrics |= self.rewards.train()
        run.count(rollout)

        metrics |= fit_metrics | {"encoder_entropy": float(encoded.entropy().mean())}
        returns = batch.rewards.sum(axis=0).reshape(shape).mean(axis=1)
        return metrics | {f"episode_return/{task}": value for task, value in enumerate(returns.tolist())}

    def tasks(self, run: Run[TENPOSettings]) -> list[Task]:
        return [(self.policy_for(task), env, kwargs) for task, (env, kwargs) in enumerate(self._task_envs)]

    @property
    def latents(self) -> np.ndarray:
        """The mean latent of each task, as rows."""
        return self.encoder.distribution().mean

    def encode(self, description: str) -> np.ndarray:
        """The mean latent that a recurrent encoder gives any description, in words from `task_descriptions`."""
        if not self.settings.encoder_recurrent:
            raise ValueError("encode needs encoder_recurrent; agent.latents has each task's latent")
        return self.encoder.distribution((self._numbered(description),)).mean[0]

    def policy_for(self, task: int | None = None, *, latent: object = None) -> Policy:
        """An ordinary policy with the mean latent of that task, or any other `latent`, built in."""
        if (task is None) == (latent is None):
            raise TypeError("policy_for takes either a task or a latent")
        size = self.settings.latent_size
        if latent is None:
            latent = self.latents[checks.integer("task", task, 0, len(self._task_envs) - 1)]
        latent = numeric("latent", latent)
        if latent.shape != (size,) or not np.isfinite(latent).all():
            raise ValueError(f"latent must be {size} finite numbers, got {reprlib.repr(latent)}")
        own = self.policy
        policy = Policy(*self.engines.task_spaces, **architecture_of(own))
        policy = policy.with_weights(with_latent(self.run.actor, latent).weights)
        clip = self.settings.observation_clip if self.settings.normalize_observations else None
        return policy.with_observation_stats(own.observation_mean[:-size], own.observation_std[:-size], clip=clip)

    def evaluate_tasks(self, **options: Any) -> list[Evaluation]:
        """Each task's policy on that task, with the `options` of `fastrl.evaluate`."""
        return [
            evaluate(policy, env, env_kwargs=kwargs, **self._source_arguments | options)
            for policy, env, kwargs in self.tasks(self.run)
        ]

    def infer(self, observations: object) -> np.ndarray:
        """For one episode's observations in order, the inference network's mean latent at each step."""
        codec = ObservationCodec(self.engines.task_spaces[0])
        shape = codec.batch_shape(observations)
        if len(shape) != 1 or not shape[0]:
            raise ValueError(f"observations must be the steps of one episode, got a batch of shape {shape}")
        rows = codec.encode(observations, shape)
        if not np.isfinite(rows).all():
            raise ValueError("observations must be finite")
        return self.inference.infer(rows)
