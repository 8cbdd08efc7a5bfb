"""Recurrent DDPG and TD3: what their replay draws, and what they learn from it."""

import numpy as np
import pytest

import fastrl
from fastrl._base.treefile import read_tree
from fastrl.algorithms.ddpg import DDPGState, DDPGStep
from fastrl.updates.actor_critic import ActorCriticScalars
from fastrl.updates.adam import AdamScalars
from tests.algorithms.off_policy import take_step
from tests.promises.cases import CASES
from tests.promises.stored import EXPECTED_WARNINGS, FOLDER
from tests.references import networks as reference
from tests.tasks.perception import late_cue
from tests.training.support import assert_same_run, iterate

pytestmark = pytest.mark.filterwarnings(*EXPECTED_WARNINGS, "ignore:learning_starts")
GRU = {"recurrent": "gru", "recurrent_size": 2, "hidden": (), "value_hidden": (3,), "activation": "tanh"}


def _reset(state, obs, rng):
    state[1] = rng.integers(0, 2)


def _step(state, action, obs, rng):
    state[0] += 1
    obs[0] = state[0]
    obs[1] = state[1]
    return state[0], state[0] == 5 and state[1] == 1


def counting():
    """Five steps that pay 1 to 5. They end in a termination if the second observation is 1, and else at the limit."""
    box = fastrl.make_vec("Pendulum-v1", 1).single_action_space
    seen = type(box)(0, 5, (2,))
    return fastrl.CompiledEnv(
        _reset, _step, initial_state=[0, 0], observation_space=seen, action_space=box, max_episode_steps=5
    )


def filled(steps=600, **settings):
    settings = GRU | {"sequence_length": 3, "burn_in": 2, "gamma": 0.5, "num_envs": 3, "train_every": 12} | settings
    return fastrl.TD3(counting(), learning_starts=10**9, normalize_observations=False, **settings).learn(steps)


def windows(agent, count, beta=1.0):
    """Each column as (windows, time, ...)."""
    drawn = agent.replay.buffer.sample(3, beta=beta, batches=count)
    return drawn | {"starts": drawn["starts"][..., 0]}


@pytest.mark.parametrize("buffer_size", [100, None])
def test_every_step_is_learned_from_equally_often_at_every_offset(buffer_size):
    drawn = windows(filled(buffer_size=buffer_size), 6000)
    counts = drawn["shares"] > 0
    ages = drawn["obs"][:, 2:-1, 0]
    assert (drawn["reward"][counts] == ages[counts] + 1).all()
    for offset in range(3):
        frequencies = np.bincount(ages[:, offset][counts[:, offset]].astype(int), minlength=6)
        assert frequencies[5] == 0  # No step follows the last observation.
        np.testing.assert_allclose(frequencies[:5], frequencies[:5].mean(), rtol=0.3)


def test_n_step_returns_stop_at_an_episodes_end_and_bootstrap_through_a_limit():
    drawn = windows(filled(n_step=3), 300)
    counts = drawn["shares"] > 0
    assert not counts[:, 3:].any()
    columns = drawn["obs"][:, 2:-1, 0], drawn["obs"][:, 3:, 1], drawn["reward"], drawn["discount"]
    found = {tuple(row) for row in np.dstack([*columns, drawn["return_lengths"].argmax(axis=2) + 1])[counts].tolist()}
    expected = set()
    for ends in (0, 1):
        for age in range(5):
            length = min(3, 5 - age)
            reward = sum(0.5**k * (age + 1 + k) for k in range(length))
            expected.add((age, ends, reward, 0.5**length * (not (ends and age + length == 5)), length))
    assert found == expected


def test_stored_memories_are_those_of_the_whole_episode_so_far():
    agent = filled()
    drawn = windows(agent, 50)
    for index, (spec, weights) in enumerate(agent.networks.remembering().networks):
        for seen, memories, starts in zip(drawn["obs"], drawn["memories"][:, :, index], drawn["starts"], strict=True):
            age, ends = seen[0].astype(int)
            episode = np.float32([[0, 0], *([step, ends] for step in range(1, age + 1))])
            trace = spec.trace(weights, agent.run.actor.scaling, episode, 1, None, np.arange(age + 1) > 0)
            np.testing.assert_allclose(memories[0], trace.memories[-1], atol=2e-3)
            assert starts[seen[:, 0] == 0].all()


def test_windows_with_large_errors_are_drawn_more_often_and_weigh_less():
    agent = filled(120, prioritized_replay=True, priority_alpha=1.0)
    drawn = windows(agent, 3000)
    has_last_reward = ((drawn["reward"] == 5) & (drawn["shares"] > 0)).any(axis=1)
    errors = np.where(drawn["reward"] == 5, 100.0, 1.0)
    agent.replay.buffer.update_priorities(drawn["indices"], errors, drawn["shares"])
    again = windows(agent, 3000)
    has_it_again = ((again["reward"] == 5) & (again["shares"] > 0)).any(axis=1)
    assert has_last_reward.mean() < 0.6 < 0.95 < has_it_again.mean()
    assert again["weights"][has_it_again].max() < 0.05 * again["weights"][~has_it_again].max()


def test_the_gradients_with_a_burn_in_stored_memories_and_n_step_returns():
    agent = fastrl.DDPG(counting(), **GRU)
    rng = np.random.default_rng(0)
    model = agent.networks.model
    nets = {name: rng.normal(0, 0.5, len(x)).astype("f") for name, x in agent.networks.nets.state_dict().items()}
    # Two windows: a burn-in of 2, then 3 steps and their successor. An episode begins in the second window.
    seen = rng.normal(size=(6, 2, 2)).astype("f")
    memories = rng.normal(size=(6, 2, 2, 2)).astype("f")
    starts = np.array([[1, 1], [0, 0], [0, 0], [0, 1], [0, 0], [0, 0]], bool)
    used = np.float32([[1, 0], [1, 1], [0, 0]])
    lengths = np.array([[2, 1], [1, 2], [1, 1]])
    steps = {"actions": rng.normal(size=(3, 2, 1)), "rewards": rng.normal(size=(3, 2)), "discounts": rng.random((3, 2))}
    steps |= {"shares": used / used.mean(), "weights": used / used.mean() * [1, 0.5]}
    steps["return_lengths"] = lengths[..., None] == [1, 2]

    def unrolled(spec, flat, network, warmed_by):
        """The burn-in's weights stay as they are while the others are varied."""
        stored = memories[:, :, network].astype(float)
        for window in range(2):
            rows = seen[:2, window].copy()
            trace = spec.trace(warmed_by, agent.run.actor.scaling, rows, 1, stored[:2, window], np.array([False, True]))
            stored[2, window] = trace.next_memories[-1]
        return reference.unroll(spec, flat, seen[2:], starts[2:] | (np.arange(4) == 0)[:, None], stored[2:])

    def q(flat, actions, part, name):
        size = model.critic.size
        inputs = np.dstack([seen[2:][part], unrolled(model.summary, flat[size:], 1, nets[name][size:])[part], actions])
        return reference.forward(model.critic, flat[:size], inputs.reshape(6, -1))[0].reshape(3, 2)

    def actions(flat, name):
        return np.tanh(unrolled(model.actor, flat, 0, nets[name]))

    next_actions = actions(nets["actor_target"], "actor_target")[1:]
    next_values = q(nets["critics_target"], next_actions, np.s_[1:], "critics_target")
    bootstrap = np.take_along_axis(next_values, np.arange(3)[:, None] + lengths - 1, axis=0)
    targets = steps["rewards"] + steps["discounts"] * bootstrap
    losses = {
        "critics": lambda flat: (
            steps["weights"] * (q(flat, steps["actions"], np.s_[:-1], "critics") - targets) ** 2
        ).mean(),
        "actor": lambda flat: -q(nets["critics"], actions(flat, "actor")[:-1], np.s_[:-1], "critics")[used > 0].mean(),
    }
    columns = steps | {"observations": seen, "memories": memories}
    rows = {name: column.reshape(-1, *column.shape[2:]) for name, column in columns.items()} | {"starts": starts}
    scalars = ActorCriticScalars(AdamScalars(0.0), AdamScalars(0.0), 0.0, None, None)
    changed, _ = take_step(DDPGStep(model), DDPGState, nets, rows, scalars)
    for name, loss in losses.items():  # Adam's first moment is a tenth of the first gradient.
        np.testing.assert_allclose(10 * changed[f"{name}_mean"], reference.gradient(loss, nets[name]), atol=2e-5)


def test_a_cue_just_before_a_multiple_of_the_sequence_length_is_learned_with_every_option(tmp_path):
    settings = {"recurrent": "gru", "recurrent_size": 8, "sequence_length": 6, "hidden": (), "value_hidden": (32,)}
    settings |= {"n_step": 2, "prioritized_replay": True, "param_noise": True, "learning_rate": 0.005, "gamma": 0.9}
    env = late_cue()
    agent = fastrl.TD3(env, total_steps=4000, learning_starts=200, num_envs=4, gradient_steps=16, **settings)
    iterate(agent, 6).save(tmp_path / "agent")
    assert_same_run(iterate(fastrl.load(tmp_path / "agent", env=env), 2), iterate(agent, 2))
    assert fastrl.evaluate(agent.learn().policy, env).mean > 0.9
    assert agent.history[-1]["param_noise_gap"] > 0


def test_every_step_of_a_format_1_replay_is_kept():
    file = FOLDER / "td3-lstm.h5"
    old = read_tree(file, ["agent"])["parts"]["replay"]
    expected = []
    for pieces in (old["finished"]["content"]["rows"], old["open"]):
        used = pieces["weights"] > 0
        columns = (
            pieces["obs"][:, :-1],
            pieces["action"],
            pieces["reward"],
            pieces["discount"] == 0,
            pieces["obs"][:, 1:],
        )
        expected += np.dstack(columns)[used].tolist()
    rows = CASES["td3-lstm"].load(file).state_dict()["parts"]["replay"]["rows"]["content"]["rows"]
    before = rows["obs"][rows["previous"]]
    found = np.column_stack([before, rows["action"], rows["reward"], rows["terminated"], rows["obs"]])[~rows["first"]]
    assert len(expected) > 20
    assert sorted(found.tolist()) == sorted(expected)
    assert rows["memories"][~rows["first"]].any(axis=2).all()
