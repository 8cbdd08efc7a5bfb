"""The graphs against NumPy and closed forms, and their gradients against finite differences."""

import numpy as np
import pytest

from fastrl.algorithms.gail import CriticLoss, CriticScalars
from fastrl.algorithms.infogail import RecognitionLoss
from fastrl.graphs.library import tf
from fastrl.networks.forward import pair_scores
from fastrl.networks.pairs import PairNetwork
from fastrl.networks.spec import NetworkSpec
from fastrl.options.cloning import CloningLoss
from fastrl.updates.losses import gradient_of
from fastrl.updates.models import PolicyModel
from fastrl.updates.tables import Minibatch

ROWS = 6
PLAIN, BRANCHED = PairNetwork((2, 1), ((), ()), (4,)), PairNetwork((2, 1), ((3,), (2, 2)), (3,))
PENALIZED = CriticScalars(gradient_penalty_coef=10.0, dropout=None)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def rows_of(rng, **columns):
    usual = {"inputs": rng.normal(size=(ROWS, 3)), "expert": rng.normal(size=(ROWS, 3)), "blend": rng.random(ROWS)}
    usual |= {"shares": np.full(ROWS, 1 / ROWS), "seeds": np.full(ROWS, 5.0)}
    return Minibatch(**{name: tf.constant(column, tf.float64) for name, column in (usual | columns).items()})


def metrics_of(loss, flat, rows, scalars=None):
    return {name: float(value) for name, value in loss(tf.constant(flat, tf.float64), rows, scalars).metrics.items()}


def assert_gradient(loss, flat, rows, rng, scalars=None):
    gradient = gradient_of(loss, tf.constant(flat), rows, scalars)[0].numpy()
    for direction in 1e-6 * rng.normal(size=(2, len(flat))):
        above, below = (metrics_of(loss, flat + sign * direction, rows, scalars)["loss"] for sign in (1, -1))
        assert gradient @ direction == pytest.approx((above - below) / 2, rel=1e-5)
    assert gradient.any()


@pytest.mark.parametrize(("norm", "penalty"), [(1, 0), (3, 4), (0, 1)])
def test_a_linear_critic_is_penalised_by_the_norm_of_its_weights(rng, norm, penalty):
    rows, weights = rows_of(rng), norm * np.array([2, -1, 2]) / 3
    found = metrics_of(CriticLoss(PairNetwork((2, 1), ((), ()), ()), True), [*weights, 7], rows, PENALIZED)
    gap = (rows.inputs.numpy() - rows.expert.numpy()).mean(axis=0) @ weights
    assert found["gradient_penalty"] == pytest.approx(penalty, rel=1e-3, abs=1e-12)
    assert found["loss"] == pytest.approx(gap + 10 * found["gradient_penalty"])


def test_the_penalty_is_taken_between_each_pair_of_rows(rng):
    flat = [3, 0, 0, 0, 1, 0]  # relu(3x): a slope of 3 on the expert's side, and of 0 on the policy's.
    rows = rows_of(rng, expert=np.ones((ROWS, 3)), inputs=-np.ones((ROWS, 3)), blend=[0.1, 0.2, 0.3, 0.4, 0.6, 0.9])
    found = metrics_of(CriticLoss(PairNetwork((2, 1), ((), ()), (1,)), True), flat, rows, PENALIZED)
    assert found["gradient_penalty"] == pytest.approx((4 * 1 + 2 * 4) / 6, rel=1e-3)


def test_the_discriminator_minimises_cross_entropy_and_the_kernel_scores_as_the_graph(rng):
    rows, flat = rows_of(rng), rng.normal(size=sum(BRANCHED.sizes))
    expert, policy = (BRANCHED.predict(flat, getattr(rows, name).numpy(), 1) for name in ("expert", "inputs"))
    entropy = -np.log(1 / (1 + np.exp(-expert))).mean() - np.log(1 - 1 / (1 + np.exp(-policy))).mean()
    expected = {"loss": entropy, "expert_score": expert.mean(), "policy_score": policy.mean(), "gradient_penalty": 0}
    assert expert.std() > 0.01
    assert metrics_of(CriticLoss(BRANCHED, False), flat, rows, CriticScalars(None, None)) == pytest.approx(
        expected, rel=1e-4
    )


def test_dropout_is_random_and_keeps_the_mean(rng):
    network, count = PairNetwork((2, 1), ((), ()), (50,)), 400
    flat, x = np.abs(rng.normal(size=sum(network.sizes))), np.ones((count, 3))
    clean = float(pair_scores(network, tf.constant(flat), tf.constant(x), lambda x: x)[0])
    same = {"inputs": x, "expert": x, "shares": np.full(count, 1 / count)}
    means = [
        metrics_of(CriticLoss(network, True), flat, rows_of(rng, **same, seeds=[seed]), CriticScalars(None, 0.4))[
            "expert_score"
        ]
        for seed in (1, 2)
    ]
    assert means[0] != means[1]
    assert means == pytest.approx([clean, clean], rel=0.03)


@pytest.mark.parametrize(
    ("loss", "scalars"),
    [
        (CriticLoss(PLAIN, True), PENALIZED),
        (CriticLoss(PLAIN, False), CriticScalars(None, 0.4)),
        (CriticLoss(BRANCHED, False), CriticScalars(10.0, 0.4)),
    ],
)
def test_the_critics_gradient(rng, loss, scalars):
    assert_gradient(loss, rng.normal(size=sum(loss.network.sizes)), rows_of(rng), rng, scalars)


@pytest.mark.parametrize("gaussian", [False, True])
def test_the_recognition_models_loss_and_gradient(rng, gaussian):
    spec = NetworkSpec(3, (4,), 4, "relu")
    codes = rng.normal(size=(ROWS, 2)) if gaussian else np.eye(4)[rng.integers(4, size=ROWS)]
    objective, rows = RecognitionLoss(spec, gaussian), rows_of(rng, codes=codes)
    undecided = (np.square(codes).sum(axis=1).mean() / 2 + np.log(2 * np.pi)) if gaussian else np.log(4)
    assert metrics_of(objective, np.zeros(spec.size), rows)["loss"] == pytest.approx(undecided)
    assert_gradient(objective, rng.normal(size=spec.size), rows, rng)


def test_cloning_fits_the_mean_and_leaves_the_deviation(rng):
    objective = CloningLoss(PolicyModel(NetworkSpec(3, (), 1, "tanh", log_stds=1), (1,)))
    rows, flat = rows_of(rng, actions=rng.normal(size=(ROWS, 1))), np.append(rng.normal(size=4), np.log(2))
    x = np.column_stack([rows.inputs, np.ones(ROWS)])
    expected = x.T @ (x @ flat[:4] - rows.actions.numpy()[:, 0]) / ROWS / 4
    np.testing.assert_allclose(gradient_of(objective, tf.constant(flat), rows, None)[0], [*expected, 0])
