"""The reward source that tells the expert's steps from the policy's."""

import math

import numpy as np

from fastrl._base import checks, seeds
from fastrl._base.treefile import Tree
from fastrl.algorithms.core.schedules import Schedule
from fastrl.algorithms.imitation.expert import Expert
from fastrl.algorithms.imitation.pairs import Pairs
from fastrl.algorithms.imitation.settings import CriticSettings
from fastrl.arrays import ReplayBuffer
from fastrl.networks.pairs import PairNetwork
from fastrl.networks.spec import InputScaling
from fastrl.rewards.fitting import Fitted
from fastrl.rewards.source import Context, RewardSource
from fastrl.rewards.steps import Steps
from fastrl.storage.history import Metrics

# Adam without momentum.
RMSPROP = {"beta1": 0.0, "beta2": 0.9}
MAX_GRAD_NORM = 1e4
# The gradient penalty bounds the critic's slope, so the absorbing state must lie far from the others.
ABSORBING_DISTANCE = 5.0
MAX_ABSORBED_STEPS = 1000


class ExpertCycle:
    """Indices of the expert's rows, in a new order for each pass."""

    def __init__(self, count: int, seed: int) -> None:
        self._count, self._seed = count, seed
        self._held = -1, np.zeros(0, np.int64)

    def _order(self, index: int) -> np.ndarray:
        if self._held[0] != index:
            self._held = index, seeds.generator(self._seed, "expert rows", index).permutation(self._count)
        return self._held[1]

    def take(self, start: int, count: int) -> np.ndarray:
        """Those that follow the first `start`."""
        (first, offset), last = divmod(start, self._count), (start + count - 1) // self._count
        orders = [self._order(index) for index in range(first, last + 1)]
        return (np.concatenate(orders) if last > first else orders[0])[offset : offset + count]


class Critic(RewardSource):
    """A row is a flag for the absorbing state, an observation and an action.

    With `absorbing_states`, each termination leads to that state for good. The critic scores it like any other, so
    whether a long episode pays more than a short one is up to the expert, and not to the sign of the rewards.
    """

    name = "critic"

    def __init__(self, chosen: CriticSettings, expert: Expert, gamma: float, scale: Schedule) -> None:
        self._chosen, self._expert = chosen, expert
        self.scale, self.normalize = scale, chosen.normalize_learned_rewards
        self._absorbed_steps = min(gamma / (1 - gamma) if gamma < 1 else math.inf, MAX_ABSORBED_STEPS)

    def start(self, context: Context) -> None:
        chosen, self._context = self._chosen, context
        self._pairs = Pairs(context, chosen.normalize_critic_observations, chosen.action_normalization)
        branches = chosen.critic_observation_hidden, chosen.critic_action_hidden
        self._network = PairNetwork((1 + self._pairs.sizes[0], self._pairs.sizes[1]), branches, chosen.critic_hidden)
        self._fitted = Fitted(self._network.initial_weights(seeds.generator(context.seed, "critic weights"), 0.01))
        self._expert_rows = self._rows(self._expert, self._expert.terminated)
        self._cycle, self._rows_drawn = ExpertCycle(len(self._expert_rows), context.seed), 0
        self._replay = None
        if size := chosen.critic_buffer_size:
            checks.fits_in_memory(f"critic_buffer_size={size}", 4 * size * self._expert_rows.shape[1])
            fields = {"rows": (self._expert_rows.shape[1:], "float32")}
            self._replay = ReplayBuffer(size, fields, seed=context.seed)

    def _rows(self, steps: Steps | Expert, terminated: np.ndarray) -> np.ndarray:
        """The steps' rows, then an absorbing one for each that is flagged."""
        pairs = self._pairs.rows(steps.observations, steps.actions)
        rows = np.pad(pairs, [(0, int(terminated.sum()) * self._chosen.absorbing_states), (1, 0)])
        rows[len(pairs) :, 0] = 1
        return rows

    def _inputs(self, rows: np.ndarray) -> np.ndarray:
        flags = rows[:, :1]
        return np.concatenate([ABSORBING_DISTANCE * flags, (1 - flags) * self._pairs.scaled(rows[:, 1:])], axis=1)

    def score(self, steps: Steps) -> np.ndarray:
        chosen, inputs = self._chosen, self._inputs(self._rows(steps, steps.terminated))
        scores = self._network.predict(self._fitted.weights, inputs, self._context.threads).astype(np.float64)
        if len(scores) > len(steps) and steps.terminated.mean() > self._expert.terminated.mean():
            # Where both rarely terminate, the score of that state drifts, and would pay for failing on purpose.
            scores[len(steps) :] = np.minimum(scores[len(steps) :], scores[: len(steps)].mean())
        rewards = np.logaddexp(0, scores) if chosen.critic_reward == "positive" else scores
        # Here and not when merging, since the absorbing state's reward counts many times over.
        low, high = chosen.critic_clip_low, chosen.critic_clip_high
        rewards = rewards.clip(-math.inf if low is None else low, math.inf if high is None else high)
        own, absorbed = np.split(rewards, [len(steps)])
        if len(absorbed):
            own[steps.terminated] += self._absorbed_steps * absorbed
        return own

    def _draw(self, steps: Steps, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The policy's rows and the expert's, for all epochs."""
        rows, epochs = self._rows(steps, steps.terminated), self._chosen.critic_epochs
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
        from fastrl.graphs.imitation import CriticLoss

        chosen, rng = self._chosen, seeds.generator(self._context.seed, "critic", self._fitted.updates)
        policy, expert = map(self._inputs, self._draw(steps, rng))
        columns = {"expert": expert, "blend": rng.random(len(policy)), "seeds": rng.integers(2**24, size=len(policy))}
        options = chosen.critic == "wasserstein", chosen.gradient_penalty_coef > 0, chosen.critic_dropout > 0
        return self._fitted.fit(
            CriticLoss(self._network, *options),
            policy,
            InputScaling.identity(policy.shape[1]),
            columns,
            rng,
            rate=chosen.critic_learning_rate,
            batch_size=chosen.critic_batch_size,
            epochs=1,
            max_grad_norm=MAX_GRAD_NORM,
            knobs={**RMSPROP, "gradient_penalty": chosen.gradient_penalty_coef, "dropout": chosen.critic_dropout},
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
