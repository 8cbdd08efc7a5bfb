import numpy as np
import pytest
from gymnasium import spaces
from scipy import stats

import fastrl

OBSERVATION = np.zeros(1, np.float32)


def squashed(low, high, outputs):
    """Its network gives those means and log deviations."""
    actions = spaces.Box(np.float32(low), np.float32(high))
    policy = fastrl.Policy(spaces.Box(-1, 1, (1,)), actions, hidden=(), action_head="tanh_gaussian")
    return policy.with_weights(np.float32([0] * len(outputs) + outputs))


def asked(policy, name, actions):
    return policy.query(np.zeros((len(actions), 1)), name, action=actions)[name]


def test_the_density_is_the_closed_form():
    policy = squashed([0, -2], [1, 6], [0.3, -0.5, -1.0, 5.0])  # The last is held at 2.
    rng = np.random.default_rng(0)
    raw = rng.uniform(-2, 2, (50, 2))
    slopes = [0.5, 4] / np.cosh(raw) ** 2
    expected = np.log(stats.norm.pdf(raw, [0.3, -0.5], np.exp([-1, 2])) / slopes).sum(axis=1)
    np.testing.assert_allclose(asked(policy, "log_prob", [0.5, 2] + [0.5, 4] * np.tanh(raw)), expected, atol=1e-3)


@pytest.mark.parametrize("fixed_entry", [False, True])
@pytest.mark.filterwarnings("ignore:.*Box")
def test_it_integrates_to_one_and_is_that_of_the_draws(fixed_entry):
    policy = squashed([0, -2], [0 if fixed_entry else 1, 6], [0.3, -0.5, -1.0, -0.5])
    middles = (np.arange(200) + 0.5) / 200
    grid = np.stack(np.meshgrid([0] if fixed_entry else middles, 8 * middles - 2), axis=-1).reshape(-1, 2)
    masses = asked(policy, "prob", grid) * 8 / len(grid)
    assert masses.sum() == pytest.approx(1, abs=1e-3)
    drawn = policy.query(np.zeros((20_000, 1)), ["action", "log_prob"], rng=np.random.default_rng(0))
    np.testing.assert_allclose(drawn["action"].mean(axis=0), masses @ grid, atol=0.04)
    np.testing.assert_allclose(drawn["log_prob"], asked(policy, "log_prob", drawn["action"]), atol=1e-2)


def test_bounds_are_finite_and_beyond_them_is_nothing():
    policy = squashed([-2], [2], [20.0, 0.0])
    assert np.isfinite(policy.query(OBSERVATION, "log_prob")["log_prob"])
    assert np.isfinite(asked(policy, "log_prob", [[-2], [2], [2.1]])).tolist() == [True, True, False]
    with pytest.raises(ValueError, match="no closed form"):
        policy.query(OBSERVATION, "entropy")
