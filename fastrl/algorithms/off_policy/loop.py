"""The off-policy iteration: a kernel call fills the replay buffer, and a TensorFlow call does a run of updates."""

import abc
import dataclasses
import math
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import numpy as np

from fastrl._base import checks, seeds
from fastrl._base.buffers import frozen
from fastrl.algorithms.architecture import needs_frames
from fastrl.algorithms.core.agent import Agent
from fastrl.algorithms.core.graph_threads import GraphThreads
from fastrl.algorithms.off_policy.exploration import Exploration, Habits, perturbable_weights
from fastrl.algorithms.off_policy.sequences import SequenceBuffer
from fastrl.algorithms.off_policy.settings import OffPolicySettings
from fastrl.arrays import TransitionBuffer
from fastrl.envs.masks import MaskCodec
from fastrl.envs.spaces import ActionCodec, ObservationCodec
from fastrl.policies.actor import Actor
from fastrl.policies.policy import Query, actor_of, read_query
from fastrl.storage.history import Metrics

SettingsT = TypeVar("SettingsT", bound=OffPolicySettings)
Arrays = dict[str, np.ndarray]

_PRIORITY_FLOOR = 1e-6
_BYTES_PER_CALL = 2**26


def with_moments(name: str, weights: np.ndarray) -> Arrays:
    """A trained vector and Adam's moments, under the names that `graphs.off_policy` uses."""
    return {name: weights.copy(), f"{name}_mean": np.zeros_like(weights), f"{name}_square": np.zeros_like(weights)}


class OffPolicyAgent(Agent[SettingsT]):
    """`_state["nets"]` holds every flat vector. The policy is made from them by `_publish`."""

    _loss_names: ClassVar[tuple[str, ...]]
    _uses_clusters = False

    @abc.abstractmethod
    def _initial_nets(self) -> Arrays: ...

    @abc.abstractmethod
    def _publish(self) -> None:
        """Bring `_policy` up to date with the networks."""

    @abc.abstractmethod
    def _habits(self, warming_up: bool) -> Habits: ...

    @abc.abstractmethod
    def _prepare(self, rows: Arrays, positions: np.ndarray, rng: np.random.Generator) -> tuple[Any, dict[str, float]]:
        """Add to the sampled `rows` what else a run needs, and return the graph's learner and its knobs.

        Update i of the run stands for the environment steps from positions[i] to positions[i + 1].
        """

    @abc.abstractmethod
    def _noise_gap(self, rows: Arrays) -> tuple[Callable[..., float], float]:
        """How to measure what parameter noise does to the outputs for `rows`, and the value to aim at."""

    @abc.abstractmethod
    def _q(self, query: Query, actions: Any) -> np.ndarray: ...

    def _calls_python_each_step(self) -> bool:
        return needs_frames(self._settings, self._source)

    def _exploring_actor(self) -> Actor:
        return actor_of(self._policy)

    def _perturbable(self) -> np.ndarray:
        return perturbable_weights(actor_of(self._policy).spec, self._settings.param_noise_layers)

    def _watcher(self) -> Callable[..., None] | None:
        return None

    def _actor_with(self, weights: np.ndarray) -> Actor:
        return dataclasses.replace(actor_of(self._policy), weights=frozen(weights, np.float32))

    def _steps_per_iteration(self) -> int | None:
        chosen = self._settings
        return None if chosen.train_every % chosen.num_envs else chosen.train_every

    def _set_up(self) -> None:
        chosen, actor = self._settings, actor_of(self._policy)
        self._actions = ActionCodec(self._policy.action_space)
        # The fields do not depend on the engine, so that a run can be resumed on the other one.
        dtype = np.float32 if actor.extend else ObservationCodec(self._policy.observation_space).dtype
        self._observation_field = ((actor.spec.inputs,), dtype)
        self._choices = MaskCodec(self._policy.action_space).size
        states: dict[str, Any] = {
            "obs": self._observation_field,
            **({"mask": ((self._choices,), bool)} if self._choices else {}),
        }
        row_bytes = actor.spec.inputs * np.dtype(self._observation_field[1]).itemsize + 4 * actor.action_size + 8
        checks.fits_in_memory(f"buffer_size={chosen.buffer_size:,}", row_bytes * chosen.buffer_size)
        checks.fits_in_memory(f"batch_size={chosen.batch_size:,}", 64 * actor.spec.inputs * chosen.batch_size)
        self._replay: Any
        if chosen.recurrent:
            sizes = chosen.buffer_size, chosen.sequence_length, self._observation_field, actor.action_size
            self._replay = SequenceBuffer(*sizes, chosen.num_envs, chosen.gamma, self._derived_seed("replay"))
        else:
            self._replay = TransitionBuffer(
                chosen.buffer_size,
                {**states, "action": ((actor.action_size,), np.float32)},
                with_next=list(states),
                num_envs=chosen.num_envs,
                n_step=chosen.n_step,
                gamma=chosen.gamma,
                alpha=chosen.priority_alpha if chosen.prioritized_replay else None,
                seed=self._derived_seed("replay"),
            )
        self._exploration = Exploration(actor, chosen, self._perturbable())
        self._graph_threads = GraphThreads(chosen.threads)
        self._parts |= {"replay": self._replay, "exploration": self._exploration, "graph": self._graph_threads}
        self._state |= {"nets": self._initial_nets(), "pretrained": chosen.initial_policy is not None}
        self._publish()

    def _derived_seed(self, purpose: str) -> int:
        return int(seeds.generator(self._settings.seed, purpose).integers(2**62))

    def _restored(self) -> None:
        self._publish()

    def _forget_episodes(self) -> None:
        self._replay.end_episodes()

    def _iterate(self) -> Metrics:
        chosen, before, every = self._settings, self._steps, self._settings.train_every
        rate = self._scheduled(chosen.learning_rate)
        while (missing := (before // every + 1) * every - self._steps) > 0:
            self._collect(math.ceil(missing / chosen.num_envs))
        # Counting the thresholds crossed keeps the ratio of updates to steps, however many environments there are.
        runs = self._steps // every - max(before, chosen.learning_starts - 1) // every
        figures = self._train(runs * chosen.gradient_steps, before, rate) if runs > 0 else {}
        names = [*self._loss_names, *(["param_noise_gap"] if chosen.param_noise else [])]
        noise = {"param_noise_std": self._exploration.sigma} if chosen.param_noise else {}
        return {**dict.fromkeys(names, math.nan), **figures, **noise, "learning_rate": rate}

    def _collect(self, steps: int) -> None:
        actor = self._exploring_actor()
        habits = self._habits(self._steps < self._settings.learning_starts and not self._state["pretrained"])
        behaviour = self._exploration.behaviour(actor, habits)._replace(watch=self._watcher())
        try:
            batch, info = self._engine.collect(actor, steps, behaviour)
            valid = None if batch.valid.all() else batch.valid
            masks = {"mask": batch.masks, "next_mask": batch.next_masks} if self._choices else {}
            if not batch.masks.size:
                masks = dict.fromkeys(masks, np.ones((*batch.valid.shape, self._choices), bool))
            self._replay.add(
                obs=batch.observations,
                next_obs=batch.next_observations,
                action=batch.samples,
                reward=batch.rewards,
                terminated=batch.terminated,
                truncated=batch.truncated,
                valid=valid,
                **masks,
            )
        except BaseException:
            self._replay.end_episodes()  # Whatever comes next does not follow from the stored steps.
            raise
        if self._settings.normalize_observations:
            self._observation_stats.update(batch.observations, valid=valid)
            self._adopt_observation_stats()
        self._recent.add_ended(batch, info)
        self._steps += int(batch.valid.sum())

    def _train(self, updates: int, steps_before: int, rate: float) -> Metrics:
        """Usually in one call. Its length is fixed, so that it compiles once, and bounded, for large observations."""
        chosen = self._settings
        longest = math.ceil(chosen.num_envs / chosen.train_every) * chosen.gradient_steps
        length = min(longest, max(1, _BYTES_PER_CALL // (8 * chosen.batch_size * self._observation_field[0][0])))
        positions = steps_before + np.arange(updates + 1) * (self._steps - steps_before) // updates
        calls = [self._run(positions[first : first + length + 1], length, rate) for first in range(0, updates, length)]
        names = dict.fromkeys(name for call in calls for name in call)
        return {name: float(np.mean([call[name] for call in calls if name in call])) for name in names}

    def _run(self, positions: np.ndarray, length: int, rate: float) -> Metrics:
        self._graph_threads.start()
        from fastrl.graphs.off_policy import run_updates

        chosen, count = self._settings, len(positions) - 1
        rng = seeds.generator(chosen.seed, "updates", self._updates)
        rows = self._replay.sample(chosen.batch_size, beta=self._scheduled(chosen.priority_beta), batches=length)
        indices = rows.pop("indices", np.zeros(0))
        if self.engine == "compiled":  # Its masks allow everything.
            rows = {name: column for name, column in rows.items() if not name.endswith("mask")}
        learner, knobs = self._prepare(rows, np.pad(positions, (0, length - count), "edge"), rng)
        knobs |= {"learning_rate": rate, **({"max_grad_norm": chosen.max_grad_norm} if chosen.max_grad_norm else {})}
        actor = actor_of(self._policy)
        nets, figures, errors = run_updates(
            learner, self._state["nets"], rows, knobs, actor.scaling, self._updates, count, actor.spec
        )
        # Means are finite where squares are, and targets where the weights that they follow are.
        self._require_finite(*(nets[name] for name in nets if not name.endswith(("_mean", "_target"))), figures, errors)
        self._state["nets"] = nets
        self._publish()
        if chosen.prioritized_replay:
            self._replay.update_priorities(indices[:count].ravel(), errors[:count].ravel() + _PRIORITY_FLOOR)
        metrics = dict(zip(self._loss_names, figures.tolist(), strict=True))
        due = np.flatnonzero((self._updates + 1 + np.arange(count)) % chosen.param_noise_adapt_every == 0)
        if chosen.param_noise and len(due):
            actor, gaps = self._exploring_actor(), []
            for i in due:
                gap, target = self._noise_gap({name: column[i] for name, column in rows.items()})
                gaps.append(self._exploration.adapt(actor, rows["obs"][i], gap, target, rng))
            metrics["param_noise_gap"] = sum(gaps) / len(gaps)
        self._updates += count
        return metrics

    def _query(self, method: str, observation: Any, rng: Any = None, mask: Any = None) -> Query:
        if actor_of(self._policy).state_size:
            raise ValueError(f"{method} does not support recurrent or frame_stack; agent.policy.step gives actions")
        return read_query(self._policy, observation, rng, mask)

    def act(
        self, observation: Any, *, rng: np.random.Generator | None = None, mask: Any = None, return_q: bool = False
    ) -> Any:
        """The policy's action or, with `rng`, one explored as at the start of a training episode.

        With `return_q` the result is (action, q), where q is the value of the policy's action without noise.
        """
        query, actor = self._query("act", observation, rng, mask), actor_of(self._policy)
        workspace, count = actor.new_workspace(), len(query.rows)
        acts = clean = actor.act(query.rows, query.masks, None, workspace)
        if rng is not None:
            behaviour = self._exploration.behaviour(self._exploring_actor(), self._habits(False), fresh_rows=count)
            acts = behaviour.act(query.rows, query.masks, np.zeros(count, np.int64), query.streams, workspace)
        action = self._actions.decode(acts.actions, query.batch_shape)
        if not checks.boolean("return_q", return_q):
            return action
        return action, self._q(query, self._actions.decode(clean.actions, query.batch_shape))[()]

    def q_values(self, observation: Any, actions: Any = None) -> np.ndarray:
        """Q of the given actions. Without them: DQN's value of every action, or else that of the policy's own."""
        return self._q(self._query("q_values", observation), actions)[()]
