import tomllib

import numpy as np
import pytest

import fastrl
from fastrl.cli import main
from fastrl.networks.spec import InputScaling, NetworkSpec
from fastrl.rewards import RND, Autoencoder
from fastrl.rewards.diversity import CrossEntropy
from fastrl.rewards.fitting import padded_table
from fastrl.rewards.novelty import SquaredError
from tests.references import networks as reference
from tests.rewards.support import TINY, started, steps_to
from tests.training.support import assert_same_run, iterate
from tests.updates.support import gradient_of

ROWS = np.random.default_rng(0).normal(3, 2, (11, 6)).astype(np.float32)
STANDARDISED = (ROWS - ROWS.mean(axis=0)) / ROWS.std(axis=0)


def test_the_autoencoder_scores_its_mean_squared_error_and_can_give_negative_outputs():
    source = started(Autoencoder(standardize=False), 6)
    rebuilt = reference.forward(
        NetworkSpec(6, (3,), 6, "relu"), source.state_dict()["network"]["weights"], STANDARDISED
    )[0]
    assert rebuilt.min() < 0
    np.testing.assert_allclose(source.score(steps_to(ROWS)), np.square(rebuilt - STANDARDISED).mean(axis=1), rtol=1e-4)


def test_rnd_scores_its_mean_squared_error_and_standardises_it():
    state = (raw := started(RND(standardize=False), 6)).state_dict()
    guess = reference.forward(NetworkSpec(6, (64, 32, 32), 10, "lrelu"), state["network"]["weights"], STANDARDISED)[0]
    target = reference.forward(NetworkSpec(6, (64,), 10, "lrelu"), state["target"], STANDARDISED)[0]
    errors = np.square(guess - target).mean(axis=1)
    np.testing.assert_allclose(raw.score(steps_to(ROWS)), errors, rtol=1e-4)
    np.testing.assert_equal(raw.state_dict(), state)
    np.testing.assert_allclose(
        started(RND(), 6).score(steps_to(ROWS)), (errors - errors.mean()) / errors.std(), atol=1e-4
    )


def test_without_minibatches_training_is_one_adam_step_and_the_target_never_moves(eager):
    source = started(RND(learning_rate=0.01, batch_size=None), 6)
    before = source.state_dict()
    source.train(steps_to(ROWS))
    started(RND(), 6, seed=1).train(steps_to(ROWS))  # Another one leaves it alone.
    after = source.state_dict()
    assert after["network"]["updates"] == 1
    assert np.abs(after["network"]["weights"] - before["network"]["weights"]).max() == pytest.approx(0.01, rel=0.01)
    np.testing.assert_array_equal(after["target"], before["target"])


@pytest.mark.parametrize("kind", [Autoencoder, RND])
def test_familiar_states_earn_less(kind):
    source = started(kind(standardize=False, epochs=300, learning_rate=0.01), 6)
    familiar, new = steps_to(ROWS[:4]), steps_to(ROWS[4:])
    before = source.score(familiar)
    source.train(familiar)
    assert source.score(familiar).max() < min(before.min(), source.score(new).min()) / 10


@pytest.mark.parametrize("kind", [Autoencoder, RND])
def test_constant_and_single_observations_earn_nothing(kind):
    for rows in (np.full((5, 1), 255, np.uint8), np.ones((1, 1))):
        assert not started(kind(), 1).score(steps_to(rows)).any()


def test_the_losses_and_their_gradients(eager):
    rng, spec = np.random.default_rng(0), NetworkSpec(6, (4,), 3, "lrelu")
    columns = {"targets": rng.normal(size=(11, 3)), "labels": rng.integers(3, size=11), "importance": rng.random(11)}
    table, flat = padded_table(ROWS, InputScaling.identity(6), columns), spec.initial_weights(rng, 1.0)

    def squared(flat):
        return np.square(reference.forward(spec, flat, ROWS)[0] - columns["targets"]).mean()

    def cross_entropy(flat):
        choices = reference.Categorical(reference.forward(spec, flat, ROWS)[0], (3,))
        return -(choices.log_prob(columns["labels"][:, None]) * columns["importance"]).mean()

    for objective, expected in ((SquaredError(spec), squared), (CrossEntropy(spec), cross_entropy)):
        gradient, loss, _ = gradient_of(objective, table, flat)
        assert loss == pytest.approx(expected(flat), rel=1e-5)
        np.testing.assert_allclose(gradient, reference.gradient(expected, flat), atol=1e-4)


def test_rows_of_another_width_and_a_source_that_was_not_started_are_refused():
    with pytest.raises(ValueError, match="rows of 7 numbers"):
        started(RND(), 7).score(steps_to(ROWS))
    agent = fastrl.PPO("CartPole-v1", reward_sources=[given := RND()])
    for use in (given.state_dict, lambda: given.score(steps_to(ROWS)), lambda: given.train(steps_to(ROWS))):
        with pytest.raises(ValueError, match=r"agent.reward_sources\['rnd'\]"):
            use()
    assert agent.reward_sources["rnd"] is not given  # So one description serves many agents.


def test_built_in_sources_are_data_in_flags_configs_and_checkpoints(tmp_path, eager):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in TINY.items() if type(value) is int]
    sources = '["autoencoder", {"kind": "rnd", "scale": 0.5, "hidden": [4], "normalize": true, "batch_size": null}]'
    command = ["train", "ppo", "CartPole-v1", "--no-preset", "--hidden=4", *flags, "--reward-sources", sources]
    quiet, first, second = ["--quiet", "--eval-episodes=0"], tmp_path / "a", tmp_path / "b"
    main([*command, *quiet, "--total-steps=32", f"--out={first}"])
    stored = tomllib.loads((first / "config.toml").read_text())["settings"]["reward_sources"]
    assert [(each["kind"], each["batch_size"]) for each in stored] == [("autoencoder", 256), ("rnd", "none")]
    main(["train", "--config", str(first / "config.toml"), *quiet, f"--out={second}"])

    objects = [Autoencoder(), RND(scale=0.5, hidden=(4,), normalize=True, batch_size=None)]
    agent = fastrl.PPO("CartPole-v1", **TINY, reward_sources=objects, total_steps=32, eval_episodes=0)
    iterate(agent, 1).save(tmp_path / "half")
    resumed = fastrl.load(tmp_path / "half", reward_sources=objects).learn()
    assert_same_run(resumed, fastrl.load(first))
    assert_same_run(resumed, fastrl.load(second))
    assert {"reward/env", "reward/rnd", "reward/autoencoder", "rnd/loss"} < resumed.history[-1].keys()
    with pytest.raises(ValueError, match="'rnd' cannot be changed"):
        fastrl.load(first, reward_sources="rnd")
