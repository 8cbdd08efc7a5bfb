"""Users' networks in every algorithm."""

import numpy as np
import pytest

import fastrl
from fastrl.algorithms.catalog import ALGORITHMS
from fastrl.graphs.library import tf
from fastrl.training.fields import declared
from tests.networks import own_networks as own
from tests.product.agents import tiny
from tests.tasks.perception import catch
from tests.training.support import assert_same_run, iterate, small_es, small_ppo

pytestmark = pytest.mark.filterwarnings("ignore:(hidden|keep_checkpoints) does nothing")


def narrow(layers, observation):
    return tf.tanh(layers.dense("only", observation, 8))


def scaled(layers, observation):
    """As `narrow`, but no plain chain."""
    return 0.5 * (2 * narrow(layers, observation))


def with_tanh(layers, observation):
    x = layers.dense("in", observation, 16)
    return x + layers.dense("skip", tf.tanh(x), 16) * layers.weight("gate", (16,), init=1.0)


@pytest.mark.parametrize("name", ["es", "ppo", "trpo", "reps", "hapg", "tenpo", "hgail", "dqn", "td3", "sac"])
def test_every_family_trains_one_in_the_kernel_and_resumes_exactly(name, tmp_path):
    agent = tiny(name, network=own.residual)
    before = agent.policy.named_weights
    iterate(agent, 2).save(tmp_path / "agent.h5")
    assert all((agent.policy.named_weights[key] != before[key]).any() for key in ("in/w", "skip/w", "gate"))
    assert agent.runner == "kernel"
    resumed = fastrl.load(tmp_path / "agent.h5", network=own.residual)
    iterate(agent, 1)
    np.testing.assert_equal(iterate(resumed, 1).state_dict()["learner"], agent.state_dict()["learner"])
    np.testing.assert_array_equal(resumed.policy.weights, agent.policy.weights)
    for policy in agent.policies:
        assert np.isfinite(fastrl.evaluate(policy, agent.run.env, episodes=1, max_episode_steps=5).mean)


@pytest.mark.parametrize("network", [narrow, scaled])
@pytest.mark.parametrize("make", [small_ppo, small_es])
def test_a_function_equal_to_the_built_in_network_learns_the_same(make, network):
    built_in = iterate(make("Pendulum-v1", activation="tanh"), 2)
    written = iterate(make("Pendulum-v1", network=network), 2)
    np.testing.assert_allclose(written.policy.weights, built_in.policy.weights, atol=1e-5)


def test_threads_and_engines_do_not_change_what_a_program_computes():
    agents = [iterate(small_es(network=own.residual, population=64, threads=threads), 2) for threads in (1, 2)]
    np.testing.assert_array_equal(agents[0].policy.weights, agents[1].policy.weights)
    assert iterate(small_es(network=own.residual, engine="gymnasium"), 1).updates == 1


def test_a_latent_joins_after_the_network_and_can_be_built_in():
    agent = iterate(tiny("tenpo", network=own.residual), 1)
    observation = np.array([0.3, -0.2])
    with_latent = agent.policy.act((observation, agent.latents[1]))
    np.testing.assert_allclose(agent.policy_for(1).act(observation), with_latent, atol=1e-6)
    assert (agent.policy_for(0).act(observation) != with_latent).any()


def test_the_value_network_is_the_policys_kind_unless_it_is_given():
    def names(**settings):
        return small_ppo(**settings).baseline.spec.layer_names

    assert names(network=own.residual) == ["in", "skip", "out"]
    assert names(network=own.residual, value_hidden=(4,)) == ["l0", "out"]
    assert names(value_network=narrow) == ["only", "out"]
    with pytest.raises(ValueError, match="either value_network or value_hidden"):
        names(value_network=narrow, value_hidden=(4,))
    with pytest.raises(ValueError, match="value_network needs baseline='network'"):
        names(value_network=narrow, baseline="shared")


@pytest.mark.parametrize(
    ("network", "layers"), [(narrow, ["only", "out"]), (lambda _, x: tf.sin(x[:, :3]), ["joint0", "out"])]
)
def test_a_critic_gets_the_action_even_if_its_function_does_not_read_it(network, layers, tmp_path):
    agent = tiny("sac", value_network=network)
    assert agent.networks.model.critic.layer_names == layers
    q = agent.q_values(np.ones((2, 3)), [[-1.0], [1.0]])
    assert q[0] != q[1]
    agent.save(tmp_path / "expert.h5")
    assert tiny("sac", expert=tmp_path / "expert.h5").policy.act(np.ones(3)).shape == (1,)


def test_memory_and_dueling_follow_the_network():
    recurrent = iterate(
        small_ppo(network=own.residual, recurrent="gru", recurrent_size=4, sequence_length=4, epochs=1), 1
    )
    assert recurrent.history[0]["approx_kl"] < 1e-5  # Acting and the update agree.
    assert "gru_state/w" in recurrent.policy.named_weights
    assert iterate(tiny("dqn", network=narrow, dueling=True, param_noise=True), 2).updates == 4


def test_convolutions_act_in_the_kernel_and_train_in_tensorflow(plain_graphs):
    def eyes(layers, image):
        x = tf.nn.relu(layers.conv("eye", image, 2, 3, 2, padding="same"))
        return tf.reshape(x, [x.shape[0], -1])

    agent = iterate(small_ppo(catch(), network=eyes, frame_stack=2, batch_size=64, epochs=1), 1)
    assert agent.history[0]["approx_kl"] < 1e-6
    assert agent.policy.named_weights["eye/w"].shape == (3, 3, 2, 2)
    assert "TensorFlow because of Conv2D" in repr(agent)


def test_loading_asks_for_the_same_code_again(tmp_path):
    path = tmp_path / "agent.h5"
    small_ppo(network=own.residual, value_network=narrow).save(path)
    with pytest.raises(ValueError, match=r"pass it again as fastrl.load\(path, network=...\)"):
        fastrl.load(path)
    with pytest.raises(ValueError, match=r"fastrl.load\(path, value_network=...\)"):
        fastrl.load(path, network=own.residual)
    with pytest.raises(ValueError, match=r"^network .*def with_tanh.* is not the function that the run was trained"):
        fastrl.load(path, network=with_tanh, value_network=narrow)
    with pytest.raises(ValueError, match=r"^value_network .* is not the function"):
        fastrl.load(path, network=own.residual, value_network=own.residual)
    assert fastrl.load(path, network=own.residual, value_network=scaled).settings.network is own.residual
    small_ppo().save(path)
    with pytest.raises(ValueError, match="network was given, but the run had none"):
        fastrl.load(path, network=narrow)


def test_es_goes_on_without_the_code_and_hands_its_policy_to_ppo(tmp_path):
    agent = iterate(small_es(network=own.residual), 1)
    for name in ("first.h5", "second.h5"):
        (agent if name == "first.h5" else fastrl.load(tmp_path / "first.h5")).save(tmp_path / name)
    resumed = iterate(fastrl.load(tmp_path / "second.h5"), 1)
    np.testing.assert_array_equal(resumed.policy.weights, iterate(agent, 1).policy.weights)

    with pytest.raises(ValueError, match="needs it again as network="):
        small_ppo(initial_policy=resumed.policy)
    for ppo in (small_ppo(initial_policy=resumed.policy, network=own.residual), small_ppo(initial_policy=agent.policy)):
        np.testing.assert_array_equal(ppo.policy.weights, agent.policy.weights)
    with pytest.raises(ValueError, match="another network"):
        small_ppo(initial_policy=agent.policy, network=with_tanh)


def test_low_rank_noise_takes_a_chain_and_refuses_a_program():
    built_in, written = (
        iterate(small_es(noise_rank=1, **each), 2) for each in ({"activation": "tanh"}, {"network": narrow})
    )
    np.testing.assert_array_equal(written.policy.weights, built_in.policy.weights)
    with pytest.raises(ValueError, match="plain chain of dense layers"):
        small_es(noise_rank=1, network=own.residual)


def test_settings_that_a_network_replaces_are_warned_of():
    with pytest.warns(UserWarning, match="layer_norm does nothing without the built-in layers"):
        small_ppo(network=narrow, layer_norm=True)


def test_every_algorithm_but_td7_has_the_setting():
    assert all("network" in declared(algorithm.settings_class) for algorithm in ALGORITHMS.values())
    with pytest.raises(ValueError, match="TD7 is made of its own"):
        fastrl.TD7("Pendulum-v1", network=narrow)


def test_ppo_has_layer_norms(tmp_path):
    agent = iterate(small_ppo(layer_norm=True), 1)
    assert (agent.policy.named_weights["l0/gain"] != 1).any()
    assert agent.baseline.spec.layer_norm
    agent.save(tmp_path / "agent.h5")
    assert_same_run(iterate(fastrl.load(tmp_path / "agent.h5"), 1), iterate(agent, 1))
