"""What DDPG, TD3 and SAC share: a squashed actor, critics, expert guidance, cloning and several players."""

import dataclasses
import math
import os
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import numpy as np
from gymnasium import spaces

from fastrl._base import checks, seeds
from fastrl._base.treefile import Tree
from fastrl.algorithms.core import settings as s
from fastrl.algorithms.core.agent import Agent
from fastrl.algorithms.core.schedules import Schedule, check_schedule
from fastrl.algorithms.core.settings import setting
from fastrl.algorithms.off_policy.loop import Arrays, OffPolicyAgent, with_moments
from fastrl.algorithms.off_policy.settings import OffPolicySettings
from fastrl.networks.spec import check_hidden
from fastrl.policies.critic import Critic, critic_spec, summary_spec
from fastrl.policies.guidance import Advisor, Guide, missing_expert
from fastrl.policies.heads import to_unit
from fastrl.policies.players import Players, players_of
from fastrl.policies.policy import Policy, Query, actor_of, advisor_of
from fastrl.policies.serialization import policy_from_tree
from fastrl.storage.checkpoints import interpreting, read_checkpoint


def _check_expert(name: str, value: Any) -> Any:
    if not (callable(value) or isinstance(value, str | os.PathLike | Policy | Agent | Advisor)):
        raise TypeError(f"{name} must be an agent, a policy, the path of one, or a function; got {value!r}")
    return os.fspath(value) if isinstance(value, os.PathLike) else value


@dataclasses.dataclass(frozen=True, kw_only=True)
class ActorCriticSettings(OffPolicySettings):
    value_hidden: tuple[int, ...] | None = setting(
        None, s.optional(check_hidden), "Sizes of a critic's hidden layers; none means as hidden."
    )
    value_learning_rate: Schedule | None = setting(
        None, s.optional(s.positive_schedule), "The critics' step size; none means as learning_rate."
    )
    value_l2: float = setting(0.0, s.non_negative, "L2 penalty on the weights of the critics' hidden layers.")
    expert: str | Any | None = setting(
        None, s.optional(_check_expert), "A saved agent whose action and value are further inputs."
    )
    imitation_coef: Schedule = setting(
        "linear:1,0,0.5", check_schedule, "With an expert, the weight of the actor's distance from its action."
    )
    players: int = setting(1, s.count, "Players who each act on their own observation, under one joint critic.")


SettingsT = TypeVar("SettingsT", bound=ActorCriticSettings)


def _resolve_expert(expert: Any) -> Any:
    if isinstance(expert, str):
        stored = read_checkpoint(expert, ["policy", "critic"])
        with interpreting(expert):
            return advisor_of(policy_from_tree(stored["policy"]), stored.get("critic"))
    if isinstance(expert, Agent):
        return advisor_of(expert.policy, expert._critic().to_tree() if isinstance(expert, ActorCritic) else None)
    return expert


class ActorCritic(OffPolicyAgent[SettingsT]):
    _action_head: ClassVar[str]
    _critic_count: ClassVar[int]

    @classmethod
    def _arguments_to_restore(cls, checkpoint: Tree, policy: Policy, given: dict[str, Any]) -> dict[str, Any]:
        expert, guide = given.pop("expert", None), actor_of(policy).extend
        if expert is None and guide:
            expert = guide.expert if isinstance(guide, Guide) else missing_expert()
        if guide is None and expert is not None:
            raise ValueError("expert was given, but the run had none")
        return {**super()._arguments_to_restore(checkpoint, policy, given), "expert": expert}

    def _calls_python_each_step(self) -> bool:
        return self._settings.expert is not None or super()._calls_python_each_step()

    def _new_policy(self) -> Policy:
        chosen, action_space = self._settings, self._engine.spaces[1]
        if not isinstance(action_space, spaces.Box):
            others = "DQN, PPO or ES" if isinstance(action_space, spaces.Discrete) else "PPO or ES"
            raise ValueError(f"{type(self).__name__} needs Box actions, got {action_space}; use {others}")
        policy = Policy(
            *self._engine.spaces,
            hidden=chosen.hidden,
            activation=chosen.activation,
            layer_norm=chosen.layer_norm,
            action_head=self._action_head,
            guided=chosen.expert is not None,
            seed=chosen.seed,
            **chosen._architecture(),
        )
        self._players: Players | None = players_of(policy, chosen.players)
        self._expert = _resolve_expert(chosen.expert)
        value_hidden = chosen.hidden if chosen.value_hidden is None else chosen.value_hidden
        self._critic_spec = critic_spec(actor_of(policy), value_hidden)
        return policy if self._expert is None else policy.with_expert(self._expert)

    def _connected(self) -> np.ndarray | float:
        return self._players.connections() if self._players else 1.0

    def _perturbable(self) -> np.ndarray:
        return super()._perturbable() * self._connected()

    def _initial_nets(self) -> Arrays:
        rng = seeds.generator(self._settings.seed, "value weights")
        summary = summary_spec(actor_of(self._policy))
        parts = [(self._critic_spec, 0.1), *([(summary, 1.0)] if summary else [])] * self._critic_count
        critics = np.concatenate([spec.initial_weights(rng, gain) for spec, gain in parts])
        actor = self._policy.weights * self._connected()
        return {**with_moments("actor", actor), **with_moments("critics", critics), "critics_target": critics}

    def _publish(self) -> None:
        self._policy = self._policy.with_weights(self._state["nets"]["actor"])

    def _restored(self) -> None:
        if self._expert is not None:
            self._policy = self._policy.with_expert(self._expert)
        super()._restored()

    def _critic(self) -> Critic:
        weights = self._state["nets"]["critics"].reshape(self._critic_count, -1)
        return Critic(self._critic_spec, weights, actor_of(self._policy).scaling)

    def _checkpoint(self) -> Tree:
        return {**super()._checkpoint(), "critic": self._critic().to_tree()}

    def _networks(self) -> Any:
        from fastrl.graphs.actor_critic import Networks

        actor = actor_of(self._policy)
        memory = summary_spec(actor), self._settings.sequence_length if actor.spec.recurrent else 0
        return Networks(
            actor.spec, self._critic_spec, self._critic_count, self._players, actor.extend is not None, *memory
        )

    def _shared_knobs(self, steps: int) -> dict[str, float]:
        chosen = self._settings
        return {
            "value_learning_rate": self._scheduled(chosen.value_learning_rate or chosen.learning_rate, steps),
            "imitation_coef": self._scheduled(chosen.imitation_coef, steps),
            "tau": chosen.tau,
            **({"value_l2": chosen.value_l2} if chosen.value_l2 else {}),
        }

    def _noise_gap(self, rows: Arrays) -> tuple[Callable[..., float], float]:
        def rms_change(clean: np.ndarray, noisy: np.ndarray) -> float:
            return math.sqrt(np.square(np.tanh(clean) - np.tanh(noisy)).mean())

        return rms_change, self._settings.param_noise_target or 0.0

    def _unit_actions(self, query: Query, actions: Any) -> np.ndarray:
        if self._players and isinstance(actions, tuple):  # One entry for each player, as in a Tuple observation.
            actions = np.stack(actions, axis=len(query.batch_shape))
        return to_unit(actor_of(self._policy).head, self._actions.encode(actions, query.batch_shape))

    def _q(self, query: Query, actions: Any) -> np.ndarray:
        actor = actor_of(self._policy)
        if actions is None:
            unit = actor.act(query.rows, query.masks, None, actor.new_workspace()).samples
        else:
            unit = self._unit_actions(query, actions)
        return self._critic().q(query.rows, unit).reshape(query.batch_shape)

    def clone_behavior(
        self, observations: Any, actions: Any, *, epochs: int = 50, batch_size: int = 128, learning_rate: float = 1e-3
    ) -> np.ndarray:
        """Fit the actor to demonstrated actions, and return each epoch's mean squared error (bounds at -1 and 1).

        Training then explores around this actor from its first step.
        """
        passes, size = checks.integer("epochs", epochs, 1), checks.integer("batch_size", batch_size, 1)
        rate = checks.real("learning_rate", learning_rate, positive=True)
        query = self._query("clone_behavior", observations)
        if not query.batch_shape or not len(query.rows):
            raise ValueError("observations must be a batch of at least one observation")
        targets = self._unit_actions(query, actions).clip(-1, 1)
        self._graph_threads.start()
        from fastrl.graphs.actor_critic import Cloner
        from fastrl.graphs.off_policy import run_updates

        before = self._policy, self._observation_stats.state_dict()
        try:
            if self._settings.normalize_observations:
                self._observation_stats.update(query.rows)
                self._adopt_observation_stats()
            rng, scaling = seeds.generator(self._settings.seed, "cloning"), actor_of(self._policy).scaling
            nets, losses, count = (
                with_moments("actor", self._state["nets"]["actor"]),
                [],
                math.ceil(len(targets) / size),
            )
            cloner, knobs = Cloner(self._networks()), {"learning_rate": rate}
            for epoch in range(passes):
                order = np.resize(rng.permutation(len(targets)), (count, min(size, len(targets))))
                rows = {"obs": query.rows[order], "action": targets[order]}
                nets, figures, _ = run_updates(
                    cloner, nets, rows, knobs, scaling, epoch * count, count, actor_of(self._policy).spec
                )
                losses.append(figures[0])
            self._require_finite(nets["actor"])
        except BaseException:
            self._policy = before[0]
            self._observation_stats.load_state_dict(before[1])
            raise
        own = self._state["nets"]
        self._state |= {
            "nets": own | dict.fromkeys(own.keys() & {"actor", "actor_target"}, nets["actor"]),
            "pretrained": True,
        }
        self._publish()
        return np.array(losses)
