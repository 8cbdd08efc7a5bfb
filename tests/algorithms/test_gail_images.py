"""GAIL on images. bench/abilities.py shows that it learns."""

import numpy as np
import pytest

import fastrl
from fastrl.networks.encoder import Encoder
from fastrl.networks.forward import pair_scores
from fastrl.networks.pairs import PairNetwork
from fastrl.training.demonstrations import expert_steps_of
from tests.algorithms.imitation import SMALL
from tests.tasks.perception import catch, catch_demonstrations
from tests.training.support import iterate


def small(**settings):
    return fastrl.GAIL(catch(), demonstrations=catch_demonstrations(4), **SMALL | settings)


@pytest.mark.parametrize("branches", [((), ()), ((3, 2), (2,))])
def test_the_graph_scores_as_the_kernel_does(branches):
    rng = np.random.default_rng(0)
    network = PairNetwork((34, 2), branches, (4,), Encoder(((4, 4, 1), (2, 4, 2)), ((3, 2, 2, 1),), 0))
    weights = rng.normal(size=sum(network.sizes)).astype(np.float32)
    rows = rng.normal(size=(5, 36)).astype(np.float32)
    expected = pair_scores(network, weights, rows, lambda x: x).numpy()
    np.testing.assert_allclose(network.predict(weights, rows, 1), expected, rtol=1e-4, atol=1e-5)


def test_the_experts_frames_are_resized_and_stacked_as_the_policys_are():
    agent = small(frame_stack=3, image_size=(5, 5))
    expert = expert_steps_of(agent.run, "GAIL")
    state = None
    for row, age, observation in zip(
        expert.observations, expert.episode_steps, catch_demonstrations(4).observations, strict=True
    ):
        _, state = agent.policy.step(observation, state, episode_start=age == 0)
        np.testing.assert_array_equal(row, state)


def test_the_critics_convolutions_train_and_resume_exactly(tmp_path):
    agent = small(convolutions="2:4:3", critic_convolutions="3:4:2", cloning_epochs=1, critic_buffer_size=None)
    before = agent.reward_sources["critic"].state_dict()["network"]["weights"]
    iterate(agent, 1).save(tmp_path / "agent")
    resumed = iterate(fastrl.load(tmp_path / "agent", env=catch()), 1)
    np.testing.assert_equal(resumed.state_dict()["parts"], iterate(agent, 1).state_dict()["parts"])
    after = agent.reward_sources["critic"].state_dict()["network"]["weights"]
    assert len(after) == (16 + 1) * 3 + (4 * 4 * 3 + 1 + 3 + 1) * 8 + 9
    assert np.abs(after - before)[:48].min() > 0


def test_they_need_an_image_policy():
    with pytest.raises(ValueError, match="critic_convolutions needs a policy that sees images"):
        small(critic_convolutions="3:4:2")
