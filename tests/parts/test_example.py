"""Munchausen DQN, and a continuous algorithm, from the public parts alone."""

import dataclasses
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastrl
from examples import munchausen_dqn
from examples.munchausen_dqn import MunchausenDQN
from fastrl import parts
from fastrl._ext import bursts
from fastrl.parts import tf
from tests.cli.support import cli, refusal  # noqa: F401
from tests.references import off_policy as reference
from tests.tasks.off_policy import Masked
from tests.training.support import assert_same_run

SMALL = {"hidden": (8,), "learning_starts": 64, "total_steps": 640}
FLAGS = "--hidden 8 --learning-starts 64 --total-steps 128 --eval-episodes 0 --threads 1 --quiet"


def test_it_is_short_and_uses_only_public_names():
    lines = Path(munchausen_dqn.__file__).read_text().splitlines()
    assert len(lines) < 120
    imports = {line for line in lines if "import " in line and line.startswith(("import fastrl", "from fastrl"))}
    assert imports == {"import fastrl", "from fastrl import parts", "from fastrl.parts import tf"}


def test_it_plays_in_bursts_in_the_kernel_and_resumes_exactly(tmp_path, monkeypatch):
    calls = []
    play = bursts.collect_and_update
    monkeypatch.setattr(bursts, "collect_and_update", lambda *arguments: calls.append(1) or play(*arguments))
    agent = MunchausenDQN("CartPole-v1", **SMALL, temperature="linear:0.1,0.01", runner="kernel").learn(320)
    agent.save(tmp_path / "agent")
    twin = fastrl.load(tmp_path / "agent")
    assert type(twin) is MunchausenDQN
    assert_same_run(twin.learn(callback=lambda *_: None), agent.learn())
    assert len(calls) == 2
    assert -0.9 <= agent.history[-1]["bonus"] < 0


def test_it_learns_the_munchausen_values_of_what_is_allowed():
    """At the fixed point, the gap below the best action is what the reward loses, over 1 - bonus_scale."""
    settings = {"hidden": (16,), "learning_starts": 64, "n_step": 1, "tau": 0.2, "gamma": 0.5, "epsilon": 1.0}
    agent = MunchausenDQN(Masked(), **settings, bonus_scale=0.5, bonus_limit=9, learning_rate="linear:1e-2,1e-4")
    policy = agent.learn(3200).policy
    seen = (np.eye(3) - policy.observation_mean) / policy.observation_std
    q = reference.outputs(agent.run.actor.spec, policy.weights, seen.clip(-5, 5))
    assert_allclose(q[1, :2], [-1, 1], atol=0.03)
    # All first actions are as good, and lead to the value 1, not the forbidden 2.
    assert_allclose(q[0], 0.5 - 0.5 * 0.03 * np.log(3), atol=0.03)


def gated(layers, observation):
    x = layers.dense("in", observation, 6)
    return x * tf.sigmoid(layers.dense("gate", x, 6))


def test_it_takes_a_network_and_loss_terms_of_the_users(tmp_path):
    term = fastrl.LossTerm("size", lambda policy, batch: tf.reduce_sum(policy.weights["in/w"] ** 2), 100.0)
    settings = {"learning_starts": 64, "total_steps": 640, "learning_rate": 0.01, "runner": "kernel"}
    agent = MunchausenDQN("CartPole-v1", network=gated, loss_terms=[term], **settings).learn(320)
    assert agent.history[-1]["loss/size"] < 0.1 * agent.history[0]["loss/size"]
    agent.save(tmp_path / "agent")
    twin = fastrl.load(tmp_path / "agent", network=gated, loss_terms=agent.loss_terms)
    assert_same_run(twin.learn(), agent.learn())


def test_priorities_follow_its_errors():
    agent = MunchausenDQN("CartPole-v1", **SMALL, prioritized_replay=True).learn(128)
    assert len(set(agent.state_dict()["parts"]["replay"]["content"]["priorities"]["masses"])) > 100


def test_a_subclass_that_is_not_registered_does_not_pass_for_it(tmp_path, cli):  # noqa: F811
    class Variant(MunchausenDQN):
        pass

    Variant("CartPole-v1", **SMALL).learn(0, out=tmp_path / "run")
    with pytest.warns(UserWarning, match="goes on as MunchausenDQN; .*algorithm=Variant"):
        fastrl.load(tmp_path / "run")
    assert type(fastrl.load(tmp_path / "run", algorithm=Variant)) is Variant
    assert "subclass" in cli("train --config run --total-steps 64 --learning-starts 0 --eval-episodes 0 --quiet")[2]


def test_the_commands_reach_it_only_by_a_typed_import(tmp_path, run_python):
    # With a version, the processes of the seeds find the step's program on disk and need no TensorFlow.
    version = "MunchausenStep.cache_version = State.cache_version = '1'"
    (tmp_path / "mine.py").write_text(
        Path(munchausen_dqn.__file__).read_text().replace("if __name__", f"{version}\nif __name__")
    )
    script = f"""
        import sys
        from fastrl.cli import main

        def run(line):
            try:
                main(line.split())
            except SystemExit as stop:
                print("exit", stop.code)

        sys.stderr = sys.stdout
        for line in sys.argv[1:]:
            run(line.replace("FLAGS", "{FLAGS}"))
        print("imported", "mine" in sys.modules)
    """
    printed = run_python(
        script,
        "--import mine list",
        "--import mine train mdqn CartPole-v1 FLAGS --bonus-scale 0.5 --out a",
        "--import mine resume a --total-steps 192 --temperature 0.2 --quiet",
        "--import mine train --config a --seeds 0,1 --total-steps 32 --learning-starts 40 --jobs 2 --out b --quiet",
    )
    assert "exit" not in printed
    assert "\n  mdqn\n" in printed
    agent = fastrl.load(tmp_path / "a")
    assert (agent.steps, agent.bonus_scale, agent.temperature) == (192, 0.5, 0.2)
    assert fastrl.load(tmp_path / "b" / "seed-1").bonus_scale == 0.5

    lines = "train mdqn CartPole-v1", "resume a", "resume b", "train --config a", "eval a --episodes 1"
    printed = run_python(script, *lines)
    assert printed.count("--import MODULE") == printed.count("exit") == 4
    assert printed.endswith("imported False")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--import nowhere list", "no module 'nowhere'"),
        ("--import examples/munchausen_dqn.py list", "such as examples.munchausen_dqn"),
        ("train ppo CartPole-v1 --import mine", "before the command"),
    ],
)
def test_a_wrong_import_is_explained(line, message, cli):  # noqa: F811
    assert message in refusal(cli(line))


class State(NamedTuple):
    actor: parts.Adam
    critic: parts.Adam
    noise_seen: float


@dataclasses.dataclass(frozen=True)
class BanditStep:
    actor: parts.Network
    critic: parts.Network

    def __call__(self, state, batch, settings):
        def value_loss(weights):
            return batch.mean(tf.square(self.critic(weights, batch.observations, batch.actions)[:, 0] - batch.rewards))

        def policy_loss(weights):
            actions = tf.tanh(self.actor(weights, batch.observations))
            return -tf.reduce_mean(self.critic(state.critic.weights, batch.observations, actions))

        critic, loss = state.critic.minimize(value_loss, settings, learning_rate=0.01)
        actor = tf.cond(batch.number > 200, lambda: state.actor.minimize(policy_loss, settings)[0], lambda: state.actor)
        return State(actor, critic, state.noise_seen + tf.reduce_mean(tf.square(batch.noise))), {"loss": loss}


class Bandit(parts.OffPolicyAgent):
    name = "bandit"
    settings_class = parts.ContinuousSettings
    metrics = ("loss",)

    def define(self, network, weights):
        critic, critic_weights = self.new_critic()
        return BanditStep(network, critic), State(parts.Adam.start(weights), parts.Adam.start(critic_weights), 0)


def test_a_continuous_algorithm_has_a_critic_noise_and_a_count_for_each_optimiser(tmp_path):
    agent = Bandit(
        "Pendulum-v1", hidden=(16,), value_hidden=(5,), learning_starts=64, action_noise_std=0.5, runner="kernel"
    ).learn(640)
    state = agent.state_dict()["learner"]["nets"]
    assert (state["critic"]["updates"], state["actor"]["updates"]) == (640, 440)
    assert len(state["critic"]["weights"]) == (4 + 1) * 5 + 6
    assert_allclose(state["noise_seen"], 640, rtol=0.02)
    assert not np.array_equal(agent.policy.weights, Bandit("Pendulum-v1", hidden=(16,)).policy.weights)
    agent.save(tmp_path / "agent")
    with pytest.raises(ValueError, match=r"^the run was trained by .*--import MODULE.*algorithm=Bandit"):
        fastrl.load(tmp_path / "agent")
    assert_same_run(fastrl.load(tmp_path / "agent", algorithm=Bandit).learn(128), agent.learn(128))
