"""The updates of quantile DQN, of DQN with several entries and of discrete SAC, against NumPy and worked values."""

import dataclasses
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fastrl.algorithms.discrete_sac import DiscreteActorCritic, DiscreteSACStep
from fastrl.networks.spec import NetworkSpec
from fastrl.options.quantiles import QuantileState, QuantileStep
from fastrl.updates.actor_critic import ActorCriticScalars
from fastrl.updates.adam import AdamScalars
from fastrl.updates.q_learning import DQNScalars, DQNState, DQNStep
from fastrl.updates.soft_actor_critic import SACScalars, SACState
from tests.algorithms.off_policy import assert_gradient, take_step
from tests.references import networks
from tests.references import off_policy as reference

STILL = AdamScalars(learning_rate=0.0)
SOFT = SACScalars(ActorCriticScalars(STILL, STILL, 0.0, None, None), target_entropy=0.5, tune_entropy=1)
TIMES, WINDOWS, INPUTS = 3, 2, 2
ROWS = TIMES * WINDOWS


class Problem:
    """Random transitions or, with `recurrent`, windows with an episode's start and returns of two steps."""

    def __init__(self, counts, recurrent):
        self.rng = rng = np.random.default_rng(0)
        memory = {"recurrent": recurrent, "recurrent_size": 4} if recurrent else {}
        self.spec = NetworkSpec(INPUTS, () if recurrent else (4,), sum(counts), "tanh", **memory)
        self.seen = rng.normal(size=(TIMES + 1, WINDOWS, INPUTS))
        self.starts = np.array([[1, 1], [0, 0], [0, 1], [0, 0]], bool)
        self.memories = rng.normal(size=(TIMES + 1, WINDOWS, 3, self.spec.memory_size))
        self.firsts = np.cumsum(counts) - counts
        masks = rng.random((ROWS + WINDOWS, sum(counts))) < 0.6
        masks[:, self.firsts] = True
        self.masks, self.next_masks = masks[:ROWS], masks[WINDOWS:]
        self.actions = rng.integers(counts, size=(ROWS, len(counts)))
        self.shares = np.array([1.5, 1.5, 1.5, 0, 1.5, 0]) if recurrent else np.ones(ROWS)
        self.lengths = np.array([2, 1, 2, 1, 1, 1]) if recurrent else np.ones(ROWS, int)
        self.rows = {"actions": self.actions, "weights": self.shares * rng.random(ROWS), "tau": 0.0}
        self.rows |= {"rewards": rng.normal(0, 2, ROWS), "discounts": rng.random(ROWS)}
        seen = self.seen.reshape(-1, INPUTS)
        if recurrent:
            self.rows |= {"observations": seen, "masks": masks, "starts": self.starts, "shares": self.shares}
            self.rows["memories"] = self.memories.reshape(len(seen), 3, -1)
            self.rows["return_lengths"] = self.lengths[:, None] == [1, 2]
        else:
            self.rows |= {"observations": seen[:ROWS], "next_observations": seen[WINDOWS:]}
            self.rows |= {"masks": self.masks, "next_masks": self.next_masks}

    def outputs(self, spec, flat, network=0):
        """For the observations, and for their successors."""
        if spec.recurrent:
            found = networks.unroll(spec, flat, self.seen, self.starts, self.memories[:, :, network])
        else:
            found = reference.outputs(spec, flat, self.seen)
        found = found.reshape(ROWS + WINDOWS, -1)
        return found[:ROWS], found[WINDOWS:]

    def chosen(self, values, actions):
        return values[np.arange(ROWS)[:, None], actions + self.firsts].mean(axis=1)

    def targets(self, next_values):
        later = next_values[np.arange(ROWS) + WINDOWS * (self.lengths - 1)]
        return (self.rows["rewards"] + self.rows["discounts"] * later.T).T


@pytest.mark.parametrize(
    ("quantiles", "counts", "double", "dueling", "recurrent"),
    [
        (3, (3,), False, False, None),
        (3, (3, 2), True, True, "gru"),
        (None, (2, 3, 2), True, False, None),
        (None, (3,), False, True, "lstm"),
    ],
)
def test_dqn(quantiles, counts, double, dueling, recurrent):
    problem = Problem(counts, recurrent)
    count = quantiles or 1
    plain = DQNStep(problem.spec, double, dueling, counts)
    spec = dataclasses.replace(problem.spec, outputs=sum(counts) * count)
    nets = {name: problem.rng.normal(0, 0.7, spec.size) for name in ("q", "q_target")}
    offset = problem.rng.normal(size=(4, sum(counts))) if dueling else None

    def estimates(flat):
        """(rows, outputs, quantiles), now and next."""
        flat = flat.copy()
        matrix = spec.named(flat)["out/w"].reshape(4, -1, count)
        if dueling:
            matrix[:2] = matrix[:2].mean(axis=1, keepdims=True)
            matrix[2:] -= matrix[2:].mean(axis=1, keepdims=True)
            matrix += offset[..., None]
        return [each.reshape(ROWS, -1, count) for each in problem.outputs(spec, flat)]

    def averaged(flat):
        parts = [
            part.reshape(-1, count).mean(axis=1) if "out/" in name else part for name, part in spec.named(flat).items()
        ]
        return np.concatenate(parts, axis=None)

    ranking = np.where(problem.next_masks, estimates(nets["q" if double else "q_target"])[1].mean(axis=2), -np.inf)
    best = np.column_stack([entry.argmax(axis=1) for entry in np.split(ranking, problem.firsts[1:], axis=1)])
    targets = problem.targets(problem.chosen(estimates(nets["q_target"])[1], best))

    def loss(flat):
        errors = targets[:, None] - problem.chosen(estimates(flat)[0], problem.actions)[..., None]
        huber = np.where(abs(errors) <= 1, errors**2 / 2, abs(errors) - 0.5)
        tilt = abs((np.arange(count)[:, None] + 0.5) / count - (errors < 0)) if quantiles else 1
        return np.mean(problem.rows["weights"] * (tilt * huber).mean(axis=2).sum(axis=1))

    step, state = (QuantileStep(plain, count), QuantileState) if quantiles else (plain, DQNState)
    scalars = DQNScalars(AdamScalars(0.01), 1.0, offset)
    changed, outputs = take_step(step, state, nets | {"plain_q": averaged(nets["q"])}, problem.rows, scalars)
    assert_gradient(changed, nets, "q", loss)
    q = problem.chosen(estimates(nets["q"])[0], problem.actions).mean(axis=1)
    assert_allclose(outputs["errors"], abs(q - targets.mean(axis=1)), atol=1e-5)
    assert_allclose(outputs["q_mean"], q[problem.shares > 0].mean(), atol=1e-5)
    if quantiles:
        assert_allclose(changed["plain_q"], averaged(changed["q"]), atol=1e-6)


def one_step(**columns):
    """From a state to itself, for networks that are only their biases."""
    return {name: np.zeros((1, 1)) for name in ("observations", "next_observations", "actions")} | {
        name: np.array([value]) for name, value in columns.items()
    }


def test_the_worked_values_of_the_quantile_loss():
    step = QuantileStep(DQNStep(NetworkSpec(1, (), 1, "tanh"), False, False), 2)
    nets = {"plain_q": np.zeros(2), "q": np.array([0.0, 0, 0, 1]), "q_target": np.array([0, 0, 0.5, 3])}
    rows = one_step(rewards=0.0, discounts=1.0) | {"tau": 0.0}
    changed, outputs = take_step(step, QuantileState, nets, rows, DQNScalars(STILL, 20.0))
    assert outputs["value_loss"] == 0.90625
    assert_allclose(10 * changed["q_mean"][2:], [-0.1875, -0.3125], rtol=1e-6)


@pytest.mark.parametrize("recurrent", [None, "gru"])
def test_discrete_sac(recurrent):
    problem = Problem((3,), recurrent)
    spec = problem.spec
    sizes = {"actor": spec.size, "critics": 2 * spec.size, "critics_target": 2 * spec.size, "log_entropy_coef": 1}
    nets = {name: problem.rng.normal(0, 0.7, size) for name, size in sizes.items()}
    alpha = np.exp(nets["log_entropy_coef"][0])

    def critics(flat, when):
        return np.array([problem.outputs(spec, own, 1 + i)[when] for i, own in enumerate(np.split(flat, 2))])

    def value_and_entropy(actor, flat, when):
        probs = np.exp(problem.outputs(spec, actor)[when]) * (problem.masks, problem.next_masks)[when]
        probs /= probs.sum(axis=1, keepdims=True)
        entropy = -(probs * np.log(probs + (probs == 0))).sum(axis=1)
        return (probs * critics(flat, when).min(axis=0)).sum(axis=1) + alpha * entropy, entropy

    targets = problem.targets(value_and_entropy(nets["actor"], nets["critics_target"], 1)[0])

    def value_loss(flat):
        squares = sum((problem.chosen(q, problem.actions) - targets) ** 2 for q in critics(flat, 0))
        return np.mean(problem.rows["weights"] * squares)

    changed, outputs = take_step(
        DiscreteSACStep(DiscreteActorCritic(spec, spec, 2)), SACState, nets, problem.rows, SOFT
    )
    counts = problem.shares > 0
    assert_gradient(changed, nets, "critics", value_loss)
    assert_gradient(changed, nets, "actor", lambda flat: -value_and_entropy(flat, nets["critics"], 0)[0][counts].mean())
    entropy = value_and_entropy(nets["actor"], nets["critics"], 0)[1][counts].mean()
    target = 0.5 * np.log(problem.masks.sum(axis=1))[counts].mean() / math.log(3)
    assert_allclose(outputs["entropy"], entropy, rtol=1e-5)
    assert_allclose(10 * changed["log_entropy_coef_mean"], entropy - target, rtol=1e-4)


def test_the_worked_values_of_discrete_sac():
    spec = NetworkSpec(1, (), 2, "tanh")
    step = DiscreteSACStep(DiscreteActorCritic(spec, spec, 2))
    critics = np.array([0.0, 0, 1, 4, 0, 0, 2, 3])  # The lesser of each action is (1, 3).
    nets = {"actor": np.zeros(4), "critics": critics, "critics_target": critics, "log_entropy_coef": np.zeros(1)}
    rows = one_step(rewards=0.0, discounts=1.0, weights=1.0)
    changed, outputs = take_step(step, SACState, nets, rows, SOFT)
    assert_allclose(-outputs["policy_loss"], 2.6931, atol=1e-4)
    assert_allclose(outputs["errors"], 2.6931 - 1.5, atol=1e-4)
    assert_allclose(10 * changed["actor_mean"][2:], [0.5, -0.5], atol=1e-6)
    changed, _ = take_step(step, SACState, nets | {"actor": np.log([1, 1, 0.1192, 0.8808])}, rows, SOFT)
    assert_allclose(10 * changed["actor_mean"], 0, atol=1e-5)
