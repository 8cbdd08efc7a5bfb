"""What DDPG, TD3 and SAC share: a squashed actor and its critics."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Generic

import numpy as np
from gymnasium import spaces

from fastrl._base import checks
from fastrl._base.schedules import Numbers, Schedule
from fastrl.envs.spaces import ActionCodec
from fastrl.graphs.seam import Outputs, Step
from fastrl.networks.spec import NetworkSpec, check_hidden
from fastrl.policies.critic import Critic
from fastrl.policies.heads import to_unit
from fastrl.policies.players import players_of
from fastrl.policies.policy import Policy, Query
from fastrl.policies.value_specs import ValueShape, value_spec
from fastrl.training import fields as f
from fastrl.training.action_spaces import unsupported
from fastrl.training.fields import setting
from fastrl.training.nets import Nets, StateT
from fastrl.training.own_code import ValueNetworkSettings
from fastrl.training.replay_settings import OffPolicySettings
from fastrl.training.run import Run
from fastrl.training.samples import Sample
from fastrl.training.settings import ValueKeySettings
from fastrl.training.valuation import Valuer
from fastrl.training.windows import Remembering
from fastrl.updates.actor_critic import ActorCritic, ActorCriticScalars
from fastrl.updates.adam import AdamScalars
from fastrl.updates.transitions import Minibatches


@dataclasses.dataclass(frozen=True, kw_only=True)
class ActorCriticSettings(ValueKeySettings, ValueNetworkSettings, OffPolicySettings):
    value_hidden: tuple[int, ...] | None = setting(
        None, f.optional(check_hidden), "The sizes of each critic's hidden layers. None means the same as hidden."
    )
    value_learning_rate: Schedule | None = setting(
        None,
        f.optional(f.positive_schedule),
        "The learning rate of the critics. None means the same as learning_rate.",
        change=f.ANY_TIME,
    )
    value_l2: float = setting(
        0.0,
        f.non_negative,
        "The coefficient of the L2 penalty on the weights of the critics' hidden layers.",
        change=f.ANY_TIME,
    )
    players: int = setting(
        1, f.count, "The number of players. Each acts on its own observation, and the critics see all players together."
    )


def squashed_policy(run: Run[OffPolicySettings], algorithm: str, action_head: str, guided: bool) -> Policy:
    action_space = run.envs.spaces[1]
    if not isinstance(action_space, spaces.Box):
        raise unsupported(algorithm, "Box actions", action_space)
    return Policy(
        *run.envs.spaces,
        **run.architecture,
        layer_norm=run.settings.layer_norm,
        action_head=action_head,
        guided=guided,
        seed=run.settings.seed,
    )


def unit_actions_for(run: Run, query: Query, actions: object) -> np.ndarray:
    """A user's actions, or without any the policy's own, as rows with the bounds at -1 and 1."""
    actor = run.actor
    if actions is None:
        return actor.act(query.rows, query.masks, None, actor.new_workspace()).samples
    return to_unit(actor.head, ActionCodec(run.policy.action_space).encode(actions, query.batch_shape))


def _summary_spec(run: Run) -> NetworkSpec:
    """The recurrent network, like the actor's, by which a critic sums up the observations so far."""
    spec = value_spec(run.actor.spec, run.observation_space, run.actor.images, ValueShape(keys=run.value_keys))
    return dataclasses.replace(spec, outputs=spec.recurrent_size)


class ActorAndCritics(Generic[StateT]):
    """The networks, and their weights. The run's policy follows the actor.

    `first_state(actor, critics)` makes a step's state from the first weights. It has AdamStates of those names.
    With `quantiles`, each critic has that many outputs.
    """

    advises = True  # whether the critics go with the policy when that becomes another agent's expert

    def __init__(
        self,
        run: Run[ActorCriticSettings],
        critic_count: int,
        first_state: Callable[[np.ndarray, np.ndarray], StateT],
        quantiles: int | None = None,
    ) -> None:
        settings = run.settings
        actor = run.actor
        self.run = run
        self._quantiles = quantiles
        self.model = self.new_model(critic_count)
        critic = self.model.critic
        summary = self.model.summary

        checks.fits_in_memory(f"{critic_count} critics of {critic.size:,} weights", 32 * critic_count * critic.size)
        rng = run.rng("value weights")
        gains = [(critic, 0.1), *([(summary, 1.0)] if summary else [])] * critic_count
        critics = np.concatenate([spec.initial_weights(rng, gain) for spec, gain in gains])
        if self.model.players and settings.grow_policy and run.initial_policy:
            warnings.warn("players share out the grown layers anew, so the policy loses its skill", stacklevel=4)
        run.weights = run.weights * self.connections
        self.nets = run.learned.add(Nets(run, first_state(run.weights, critics)), "nets")
        if self.advises and not (
            critic.spans or actor.spec.spans
        ):  # Otherwise it cannot advise on what the policy sees.
            run.attachments["critic"] = lambda: self.critic().to_tree()
        run.valuer = Valuer(self._expected_returns, critic_count * actor.spec.memory_size)
        run.after_loading.append(self._publish)

    def new_model(self, critic_count: int) -> ActorCritic:
        run = self.run
        actor = run.actor
        critic = run.value_spec(actor.spec, run.settings.value_hidden, actor.spec.recurrent_size, actor.action_size)
        critic = dataclasses.replace(critic, outputs=self._quantiles or 1)
        summary = _summary_spec(run) if actor.spec.recurrent else None
        return ActorCritic(actor.spec, critic, critic_count, players_of(run.policy, run.settings.players), summary)

    def _publish(self) -> None:
        self.run.weights = self.nets.state.actor.weights  # type: ignore[attr-defined]

    @property
    def connections(self) -> np.ndarray | float:
        """1 for each of the actor's weights that is in use."""
        return self.model.players.connections() if self.model.players else 1.0

    def scalars(self, sample: Sample, imitation_coef: Numbers | None) -> ActorCriticScalars:
        settings = self.run.settings
        critic_rate = sample.scheduled(settings.value_learning_rate or settings.learning_rate)
        return ActorCriticScalars(
            actor=AdamScalars(sample.learning_rate, settings.max_grad_norm),
            critics=AdamScalars(critic_rate, settings.max_grad_norm),
            tau=settings.tau,
            value_l2=settings.value_l2 or None,
            imitation_coef=imitation_coef,
        )

    def update(self, step: Step, minibatches: Minibatches, scalars: object) -> Outputs:
        outputs = self.nets.update(step, minibatches, scalars)
        self._publish()
        self.run.updates += minibatches.count
        return outputs

    def replace_actor(self, weights: np.ndarray) -> None:
        """And any target of it."""
        stored = self.nets.state_dict()
        self.nets.load_state_dict(stored | {"actor": weights, "actor_target": weights})
        self.run.weights = weights

    def critic(self) -> Critic:
        weights = self.nets.state.critics.weights.reshape(self.model.critic_count, -1)  # type: ignore[attr-defined]
        return Critic(self.model.critic, weights, self.run.actor.scaling, self._quantiles)

    def remembering(self) -> Remembering:
        """A recurrent actor, and each critic's summary."""
        actor = self.run.actor
        assert self.model.summary
        summaries = [(self.model.summary, weights[self.model.critic.size :]) for weights in self.critic().weights]
        return Remembering([(actor.spec, actor.weights), *summaries], actor.scaling)

    def remembered_q(
        self, rows: np.ndarray, samples: np.ndarray, memories: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Q of the actor's `samples`, and the critics' next memories. Those lie side by side in each row."""
        critic = self.critic()
        if not self.model.summary:
            return critic.q(rows, samples), memories
        estimates = []
        next_memories = []
        each_memories = np.split(memories, self.model.critic_count, axis=1)
        for (spec, summary), own, weights in zip(
            self.remembering().networks[1:], each_memories, critic.weights, strict=True
        ):
            trace = spec.trace(summary, critic.scaling, rows, 1, own)
            alone = dataclasses.replace(critic, weights=weights[None, : critic.spec.size])
            estimates.append(alone.q(rows, np.concatenate([trace.outputs, samples], axis=1)))
            next_memories.append(trace.next_memories)
        q = np.mean(estimates, axis=0) if self._quantiles else np.min(estimates, axis=0)
        return q, np.concatenate(next_memories, axis=1)

    def _expected_returns(self, query: Query, memories: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        actor = self.run.actor
        workspace = actor.new_workspace(rows=len(query.rows))
        workspace.memories[:] = query.memories
        return self.remembered_q(query.rows, actor.act(query.rows, query.masks, None, workspace).samples, memories)

    def unit_actions(self, query: Query, actions: object) -> np.ndarray:
        if self.model.players and isinstance(actions, tuple):  # One entry for each player, as in a Tuple observation.
            actions = np.stack(actions, axis=len(query.batch_shape))
        return unit_actions_for(self.run, query, actions)

    def q(self, query: Query, actions: object) -> np.ndarray:
        """Of the given actions, or else of the actor's own."""
        return self.critic().q(query.rows, self.unit_actions(query, actions)).reshape(query.batch_shape)
