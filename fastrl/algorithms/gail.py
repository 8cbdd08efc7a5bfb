"""Generative adversarial imitation learning (Ho and Ermon 2016, arXiv 1606.03476)."""

import dataclasses
import functools
import itertools
import math
import warnings
from typing import NamedTuple

import numpy as np

from fastrl._base import checks, seeds
from fastrl._base.schedules import Schedule
from fastrl._base.treefile import Tree
from fastrl.algorithms.npo import NPO, OptimizationSettings, chosen_optimization
from fastrl.arrays import ReplayBuffer
from fastrl.graphs.library import Tensor, tf
from fastrl.networks.encoder import Convolutions, Encoder, check_convolutions
from fastrl.networks.forward import pair_scores
from fastrl.networks.pairs import PairNetwork
from fastrl.networks.spec import InputScaling, check_hidden
from fastrl.options.cloning import Cloning, CloningSettings
from fastrl.options.reward_sources import RESTORED_SOURCES, Rewards, trained_sources
from fastrl.rewards.fitting import Fitted, padded_table
from fastrl.rewards.pairs import ACTION_NORMALIZATIONS, Pairs
from fastrl.rewards.source import Context, RewardSource
from fastrl.rewards.steps import Steps
from fastrl.storage.history import Metrics
from fastrl.training import fields as f
from fastrl.training.agent import Agent
from fastrl.training.demonstrations import (
    RESTORED_DEMONSTRATIONS,
    DemonstrationSettings,
    ExpertCycle,
    ExpertSteps,
    expert_steps_of,
)
from fastrl.training.fields import same_as, setting
from fastrl.training.policy_gradient import PlainPolicySettings, TargetKLSettings, learn_from
from fastrl.training.run import Run
from fastrl.training.sampling import Collector, sampling_policy
from fastrl.training.settings import GrowthSettings, ImageSettings, MemorySettings
from fastrl.updates.descent import adam_scalars
from fastrl.updates.losses import Loss
from fastrl.updates.tables import Minibatch

RMSPROP = (0.0, 0.9)  # Adam's betas without momentum
MAX_GRAD_NORM = 1e4
SLOPE_EPSILON = 1e-8
# The gradient penalty bounds the critic's slope, so the absorbing state must lie far from the others.
ABSORBING_DISTANCE = 5.0
MAX_ABSORBED_STEPS = 1000


@dataclasses.dataclass(frozen=True, kw_only=True)
class CriticSettings:
    critic: str = setting(
        "discriminator",
        f.one_of(("discriminator", "wasserstein")),
        "What tells the expert's steps from the policy's: discriminator (a classifier) or wasserstein.",
    )
    critic_reward: str = setting(
        "logit",
        f.one_of(("logit", "positive")),
        "The reward that the critic gives: logit (its raw score) or, for a discriminator, positive, which is -log(1 -"
        " sigmoid(score)).",
    )
    absorbing_states: bool = setting(
        True, f.flag, "Treat a termination as one more state, which the critic scores like any other."
    )
    critic_scale: Schedule = setting(1.0, f.schedule, "The weight of the critic's reward.", change=f.ANY_TIME)
    critic_clip_low: float | None = setting(
        None, f.optional(checks.real), "The lower limit on the critic's reward.", change=f.ANY_TIME
    )
    critic_clip_high: float | None = setting(
        None, f.optional(checks.real), "The upper limit on the critic's reward.", change=f.ANY_TIME
    )
    normalize_learned_rewards: bool = setting(
        False, f.flag, "Divide each learned reward, such as the critic's, by its moving standard deviation."
    )
    critic_hidden: tuple[int, ...] = setting(
        (64, 64), check_hidden, "The sizes of the critic's ReLU layers that see both the observation and the action."
    )
    critic_observation_hidden: tuple[int, ...] = setting(
        (), check_hidden, "The sizes of the critic's layers that see only the observation."
    )
    critic_action_hidden: tuple[int, ...] = setting(
        (), check_hidden, "The sizes of the critic's layers that see only the action."
    )
    critic_dropout: float = setting(
        0.0,
        functools.partial(checks.real, minimum=0, maximum=0.99),
        "The share of the critic's hidden units that are dropped while it trains.",
        change=f.ANY_TIME,
    )
    gradient_penalty_coef: float = setting(
        1.0,
        f.non_negative,
        "The weight of the penalty that keeps the norm of the critic's input gradient near 1.",
        change=f.ANY_TIME,
    )
    critic_learning_rate: float = setting(
        1e-3, f.positive, "The learning rate of the critic, which uses RMSProp.", change=f.ANY_TIME
    )
    critic_epochs: int = setting(
        2, f.iterations, "The number of passes that the critic makes over each iteration's steps.", change=f.ANY_TIME
    )
    critic_batch_size: int = setting(
        256,
        f.count,
        "The number of the policy's steps in a minibatch of the critic. As many of the expert's join them.",
        change=f.ANY_TIME,
    )
    critic_buffer_size: int | None = setting(
        0,
        f.optional(checks.integer),
        "Train the critic on draws from this many of the policy's latest steps. 0 uses only the current iteration,"
        " and None keeps every step.",
    )
    normalize_critic_observations: bool = setting(True, f.flag, "Standardise the observations that the critic sees.")
    action_normalization: str = setting(
        "range",
        f.one_of(ACTION_NORMALIZATIONS),
        "How Box actions are scaled for the critic: range (the bounds become -1 and 1), standardized or none.",
    )

    def check_together(self) -> None:
        if self.critic == "wasserstein" and self.critic_reward != "logit":
            raise ValueError(f"critic_reward={self.critic_reward!r} needs critic='discriminator'")
        if self.critic == "wasserstein" and not self.gradient_penalty_coef:
            raise ValueError(
                "critic='wasserstein' needs a gradient_penalty_coef above 0, or its scores grow without limit"
            )
        if self.critic_clip_low is not None and self.critic_clip_high is not None:
            checks.real("critic_clip_high", self.critic_clip_high, self.critic_clip_low)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImitationSettings(CloningSettings, CriticSettings, DemonstrationSettings, TargetKLSettings, OptimizationSettings):
    """What GAIL, InfoGAIL and HGAIL have."""

    learner: str = setting("trpo", f.one_of(("trpo", "ppo")), "The algorithm that improves the policy: trpo or ppo.")
    learning_rate: Schedule = setting(
        1e-3,
        f.positive_schedule,
        "The learning rate of PPO, or of the value network if the learner is TRPO.",
        change=f.ANY_TIME,
    )
    epochs: int = same_as(OptimizationSettings, "epochs", 4)
    batch_size: int = same_as(OptimizationSettings, "batch_size", 256)
    use_env_rewards: bool = same_as(OptimizationSettings, "use_env_rewards", False)

    @property
    def loss(self) -> str:
        return "surrogate_clip" if self.learner == "ppo" else "surrogate"

    @property
    def optimizer(self) -> str:
        return "adam" if self.learner == "ppo" else "trust_region"


@dataclasses.dataclass(frozen=True, kw_only=True)
class GAILSettings(PlainPolicySettings, GrowthSettings, ImageSettings, MemorySettings, ImitationSettings):
    critic_convolutions: str | Convolutions | None = setting(
        None,
        f.optional(check_convolutions),
        "The critic's convolutions for images. None means the same as convolutions.",
    )


class CriticScalars(NamedTuple):
    """Each is None where it is off."""

    gradient_penalty_coef: float | None
    dropout: float | None


@dataclasses.dataclass(frozen=True)
class CriticLoss:
    """Tells the batch's `expert` rows from the policy's inputs, by the cross-entropy (eq. 17) or as in a Wasserstein
    GAN. The penalty on a slope other than 1 is taken at the points `blend` between the two (arXiv 1704.00028)."""

    network: PairNetwork
    wasserstein: bool

    def __call__(self, weights: Tensor, batch: Minibatch, scalars: CriticScalars) -> Loss:
        layers = itertools.count(1)

        def dropout(x: Tensor) -> Tensor:
            if scalars.dropout is None:
                return x
            seed = tf.stack([tf.cast(batch.seeds[0], tf.int32), next(layers)])
            kept = tf.random.stateless_uniform(x.shape, seed, dtype=x.dtype) >= scalars.dropout
            return tf.where(kept, x / (1 - scalars.dropout), tf.zeros_like(x))

        both = tf.concat([batch.expert, batch.inputs], axis=0)
        expert, policy = tf.split(pair_scores(self.network, weights, both, dropout), 2)
        loss = batch.mean(policy - expert if self.wasserstein else tf.nn.softplus(policy) + tf.nn.softplus(-expert))
        penalty = tf.zeros_like(loss)
        if scalars.gradient_penalty_coef is not None:
            between = batch.inputs + batch.blend[:, None] * (batch.expert - batch.inputs)
            with tf.GradientTape() as tape:
                tape.watch(between)
                scores = pair_scores(self.network, weights, between, dropout)
            slopes = tf.sqrt(tf.reduce_sum(tf.square(tape.gradient(scores, between)), axis=1) + SLOPE_EPSILON)
            penalty = batch.mean(tf.square(slopes - 1))
            loss += scalars.gradient_penalty_coef * penalty
        return Loss.of(
            loss, loss=loss, expert_score=batch.mean(expert), policy_score=batch.mean(policy), gradient_penalty=penalty
        )


class Critic(RewardSource):
    """A row is a flag for the absorbing state, an observation and an action.

    With `absorbing_states`, each termination leads to that state for good. The critic scores it like any other, so
    whether a long episode pays more than a short one is up to the expert, and not to the sign of the rewards.

    The absorbing state counts gamma / (1 - gamma) times, and at most 1,000 times. While the policy terminates more
    often than the expert, it scores no more than the batch's mean. It is too rare for the critic to pin its score down,
    and a drift upwards would pay for failing.
    """

    name = "critic"

    def __init__(self, settings: CriticSettings, expert: ExpertSteps, gamma: float, scale: Schedule) -> None:
        self.follow(settings, gamma, scale)
        self._expert = expert
        self.normalize = settings.normalize_learned_rewards
        self._bias_to_report = settings.critic_reward == "positive" and not settings.absorbing_states
        self._warn_of_bias(expert.terminated)

    def follow(self, settings: CriticSettings, gamma: float, scale: Schedule) -> None:
        self._settings = settings
        self.scale = scale
        self._absorbed_steps = min(gamma / (1 - gamma) if gamma < 1 else math.inf, MAX_ABSORBED_STEPS)

    def _warn_of_bias(self, terminated: np.ndarray) -> None:
        if self._bias_to_report and terminated.any():
            self._bias_to_report = False
            warnings.warn(
                "episodes vary in length, and critic_reward='positive' without absorbing_states pays for staying alive"
                " whatever the expert does",
                stacklevel=5,
            )

    def start(self, context: Context) -> None:
        settings = self._settings
        self._context = context
        self._pairs = Pairs(context, settings.normalize_critic_observations, settings.action_normalization)
        branches = settings.critic_observation_hidden, settings.critic_action_hidden
        inputs = 1 + self._pairs.sizes[0], self._pairs.sizes[1]
        self._network = PairNetwork(inputs, branches, settings.critic_hidden, self._encoder(context))
        self._fitted = Fitted(self._network.initial_weights(seeds.generator(context.seed, "critic weights"), 0.01))
        self._expert_rows = self._rows(self._expert)
        self._cycle = ExpertCycle(len(self._expert_rows), context.seed)
        self._rows_drawn = 0
        self._replay = None
        if (size := settings.critic_buffer_size) != 0:
            checks.fits_in_memory(f"critic_buffer_size={size}", 4 * (size or 0) * self._expert_rows.shape[1])
            fields = {"rows": (self._expert_rows.shape[1:], "float32")}
            self._replay = ReplayBuffer(size, fields, seed=context.seed)

    def _encoder(self, context: Context) -> Encoder | None:
        settings = self._settings
        if not isinstance(settings, GAILSettings):
            return None
        given = settings.convolutions if settings.critic_convolutions is None else settings.critic_convolutions
        if not given:
            return None
        if context.image_shape is None:
            raise ValueError("critic_convolutions needs a policy that sees images as such; give convolutions too")
        return Encoder(context.image_shapes, check_convolutions("critic_convolutions", given), 0)

    def _rows(self, steps: Steps | ExpertSteps) -> np.ndarray:
        """The steps' rows, then an absorbing one for each termination."""
        pairs = self._pairs.rows(steps.observations, steps.actions)
        rows = np.pad(pairs, [(0, int(steps.terminated.sum()) * self._settings.absorbing_states), (1, 0)])
        rows[len(pairs) :, 0] = 1
        return rows

    def _inputs(self, rows: np.ndarray) -> np.ndarray:
        """Scaled, and with any pixels before the flag."""
        flags = rows[:, :1]
        pixels, others = np.split((1 - flags) * self._pairs.scaled(rows[:, 1:]), [self._pairs.pixels], axis=1)
        return np.concatenate([pixels, ABSORBING_DISTANCE * flags, others], axis=1)

    def score(self, steps: Steps) -> np.ndarray:
        settings = self._settings
        inputs = self._inputs(self._rows(steps))
        scores = self._network.predict(self._fitted.weights, inputs, self._context.threads).astype(np.float64)
        if len(scores) > len(steps) and steps.terminated.mean() > self._expert.terminated.mean():
            # Where both rarely terminate, the score of that state drifts, and would pay for failing on purpose.
            scores[len(steps) :] = np.minimum(scores[len(steps) :], scores[: len(steps)].mean())
        rewards = np.logaddexp(0, scores) if settings.critic_reward == "positive" else scores
        # Here and not when merging, since the absorbing state's reward counts many times over.
        low = settings.critic_clip_low
        high = settings.critic_clip_high
        rewards = rewards.clip(-math.inf if low is None else low, math.inf if high is None else high)
        own, absorbed = np.split(rewards, [len(steps)])
        if len(absorbed):
            own[steps.terminated] += self._absorbed_steps * absorbed
        return own

    def _draw(self, steps: Steps, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The policy's rows and the expert's, for all epochs."""
        rows = self._rows(steps)
        epochs = self._settings.critic_epochs
        count = epochs * len(steps)  # Not of the rows, so that the number of updates is steady.
        checks.fits_in_memory(f"critic_epochs={epochs}", 64 * count * rows.shape[1])
        expert = self._expert_rows[self._cycle.take(self._rows_drawn, count)]
        self._rows_drawn += count
        seen = np.concatenate([rows, expert[: len(rows)]])
        self._pairs.stats.update(seen[seen[:, 0] == 0, 1:])
        if self._replay is None:
            return rows[np.concatenate([rng.permutation(len(rows))[: len(steps)] for _ in range(epochs)])], expert
        self._replay.add(rows=rows)
        return self._replay.sample(count)["rows"], expert

    def train(self, steps: Steps) -> Metrics:
        self._warn_of_bias(steps.terminated)
        settings = self._settings
        rng = seeds.generator(self._context.seed, "critic", self._fitted.updates)
        policy, expert = map(self._inputs, self._draw(steps, rng))
        columns = {"expert": expert, "blend": rng.random(len(policy)), "seeds": rng.integers(2**24, size=len(policy))}
        table = padded_table(policy, InputScaling.identity(policy.shape[1]), columns)
        return self._fitted.fit(
            self._context.runner,
            CriticLoss(self._network, wasserstein=settings.critic == "wasserstein"),
            table,
            table.shuffled(rng, settings.critic_batch_size, 1),
            adam_scalars(settings.critic_learning_rate, MAX_GRAD_NORM, RMSPROP),
            CriticScalars(settings.gradient_penalty_coef or None, settings.critic_dropout or None),
        )

    def state_dict(self) -> Tree:
        state = {"network": self._fitted.state_dict(), "inputs": self._pairs.stats.state_dict()}
        replay = {} if self._replay is None else {"replay": self._replay.state_dict()}
        return {**state, "expert_rows_drawn": self._rows_drawn, **replay}

    def load_state_dict(self, state: Tree) -> None:
        self._rows_drawn = checks.integer("the critic's expert_rows_drawn", state["expert_rows_drawn"])
        self._fitted.load_state_dict(state["network"])
        self._pairs.stats.load_state_dict(state["inputs"])
        if self._replay is not None:
            self._replay.load_state_dict(state["replay"])


@NPO.register
class GAIL(Agent[GAILSettings]):
    """Generative adversarial imitation: TRPO or PPO on the reward of a critic that tells the expert from the policy.

    Each iteration collects a batch, scores it, improves the policy, and then trains the critic.
    `gradient_penalty_coef=0` gives the discriminator of the GAIL paper. The critic's statistics are pooled over the
    expert and the policy, and it has no memory. The expert's images are resized, stacked and scaled as the policy's
    are. `cloning_epochs` leave the policy's standard deviation alone. Without `absorbing_states`,
    `critic_reward="positive"` warns once an episode terminates.

    It logs `reward/env`, `reward/critic`, `reward/merged`, `critic/loss`, `critic/expert_score`, `critic/policy_score`
    and `critic/gradient_penalty`. `eval_every` picks the best policy by the environment's reward. A checkpoint holds
    the demonstrations, so it resumes without their file.
    """

    name = "gail"
    settings_class = GAILSettings
    restored_arguments = RESTORED_SOURCES | RESTORED_DEMONSTRATIONS
    reward_sources = property(trained_sources)

    def build(self, run: Run[GAILSettings]) -> None:
        settings = run.settings
        self.collector = Collector(run)
        run.start(sampling_policy(run))
        expert = expert_steps_of(run, type(self).__name__)
        self.cloning = run.learned.add(Cloning(run, expert))
        critic = Critic(settings, expert, settings.gamma, settings.critic_scale)
        self.rewards = Rewards(run, [critic])
        self.rewards.keep_in_step(lambda: critic.follow(run.settings, run.settings.gamma, run.settings.critic_scale))
        self.optimization = chosen_optimization(run, run, run.learned)
        run.add(self.optimization.advantages, "reward_scaler")

    def iterate(self, run: Run[GAILSettings]) -> Metrics:
        cloning = self.cloning.clone_if_due()
        return learn_from(run, self.collector.collect(), self.rewards, self.optimization) | cloning
