import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastrl.arrays import TransitionBuffer


def filled(seed, change, **settings):
    rng = np.random.default_rng(seed)
    buffer = TransitionBuffer(14, {"obs": ((), "int64")}, num_envs=2, gamma=0.5, seed=seed, **settings)
    seen = np.arange(22).reshape(11, 2)
    ends = {name: rng.random((10, 2)) < 0.15 for name in ("terminated", "truncated")}
    buffer.add(obs=seen[:-1], next_obs=seen[1:], reward=change(rng.integers(-3, 4, (10, 2))), **ends)
    return buffer


@given(seed=st.integers(0, 99), n_step=st.integers(1, 9), alpha=st.sampled_from([None, 0.5]))
def test_it_equals_storing_the_changed_rewards(seed, n_step, alpha):
    late = filled(seed, np.copy, n_step=n_step, alpha=alpha).sample(9, batches=3, reward_transform=np.sign)
    np.testing.assert_equal(late, filled(seed, np.sign, n_step=n_step, alpha=alpha).sample(9, batches=3))


@pytest.mark.parametrize("transform", [1, np.sum])
def test_what_does_not_map_rewards_is_named(transform):
    with pytest.raises((TypeError, ValueError), match="reward_transform"):
        filled(0, np.copy).sample(4, reward_transform=transform)
