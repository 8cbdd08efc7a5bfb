import functools
import runpy
from pathlib import Path

import gymnasium
import numpy as np
import pytest

from fastrl import arrays

torch = pytest.importorskip("torch")
torch.set_num_threads(1)


def example(name):
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"torch_{name}.py"))


class PaysOne(gymnasium.Env):
    """Each episode is one step from 0 to 1 or from 1 to 0, which pays 1 and ends in the given way."""

    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, time_limit):
        self.time_limit = time_limit

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = np.float32([self.np_random.integers(2)])
        return self.state, {}

    def step(self, action):
        return 1 - self.state, 1.0, not self.time_limit, self.time_limit, {}


@pytest.mark.parametrize(("time_limit", "expected"), [(True, 2), (False, 1)])
@pytest.mark.parametrize(("name", "budget"), [("ppo", {"iterations": 12, "steps": 16}), ("dqn", {"steps": 450})])
def test_examples_bootstrap_across_a_time_limit_but_not_a_termination(name, budget, time_limit, expected):
    _, value = example(name)["train"](functools.partial(PaysOne, time_limit), num_envs=4, gamma=0.5, **budget)
    np.testing.assert_allclose(value([[0], [1]]), expected, atol=0.1)


@pytest.mark.parametrize(("name", "budget"), [("ppo", {"iterations": 20}), ("dqn", {"steps": 1500})])
def test_examples_learn_cartpole(name, budget):
    act, _ = example(name)["train"](**budget)
    assert example("ppo")["mean_return"](act) > 150  # Random play scores 22.


@pytest.mark.filterwarnings("error")
def test_cpu_tensors_are_accepted():
    ones, flags = torch.ones(3, 2).T, torch.zeros(2, 3, dtype=torch.bool)
    assert arrays.gae(ones, ones, ones, flags, flags, gamma=1, gae_lambda=1)[0].tolist() == [[2] * 3, [1] * 3]
    assert len(arrays.split_paths(ones, torch.tensor([1, 1]))) == 2
    buffer = arrays.PrioritizedReplayBuffer(4, {"x": (3, "float32")})
    buffer.add(x=ones)
    buffer.update_priorities(torch.tensor([0]), torch.zeros(1))
    assert buffer.sample(2)["indices"].tolist() == [1, 1]
    stats = arrays.RunningStats()
    stats.update(torch.ones(2, requires_grad=True))
    assert stats.mean == 1
