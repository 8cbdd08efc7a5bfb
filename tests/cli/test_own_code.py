"""Users' networks and loss terms on the command line."""

import fastrl
from tests.cli.support import refusal

MODULE = """
import fastrl
from fastrl.graphs.library import tf

def residual(layers, observation):
    x = layers.dense("in", observation, 4)
    return x + layers.dense("skip", tf.tanh(x), 4)

def broken(layers, observation):
    return observation + layers.dense("in", observation, 3)

DECAY = fastrl.LossTerm("decay", lambda policy, batch: tf.reduce_sum(tf.square(policy.weights["in/w"])), 0.1)
"""
TRAIN = "train ppo CartPole-v1 --no-preset --num-envs 1 --rollout-steps 16 --total-steps 16 --eval-episodes 1 --quiet"
CODE = "--network my_nets:residual --loss-terms my_nets:DECAY"


def test_flags_name_code_and_no_file_does(cli, tmp_path):
    (tmp_path / "my_nets.py").write_text(MODULE)
    assert cli(f"{TRAIN} {CODE} --out run")[0] == 0
    assert "loss/decay" in (tmp_path / "run" / "metrics.csv").read_text()
    assert cli("eval run --episodes 1")[0] == 0
    assert "--network MODULE:NAME" in refusal(cli("resume run --total-steps 32"))
    assert cli(f"resume run --total-steps 32 --quiet {CODE}")[0] == 0
    assert "give it on the command line" in refusal(cli("train --config run"))
    assert cli(f"train --config run --quiet --out again {CODE}")[0] == 0
    assert (fastrl.load_policy("again").weights == fastrl.load_policy("run").weights).all()

    assert cli(f"{TRAIN} {CODE} --seeds 0,1 --jobs 1 --out seeds")[0] == 0
    assert cli(f"resume seeds --total-steps 32 --jobs 1 --quiet {CODE}")[0] == 0
    assert (fastrl.load_policy("seeds/seed-0").weights == fastrl.load_policy("run").weights).all()

    (tmp_path / "named.toml").write_text('algorithm = "ppo"\nenv = "CartPole-v1"\nnetwork = "my_nets:residual"')
    assert "type --network MODULE:FUNCTION" in refusal(cli("train --config named.toml"))
    assert "my_nets.py, line 10: return observation +" in refusal(cli(f"{TRAIN} --network my_nets:broken"))
    assert "did you mean 'residual'" in refusal(cli(f"{TRAIN} --network my_nets:residal"))
    assert "no module 'nowhere'" in refusal(cli(f"{TRAIN} --network nowhere:residual"))
    assert "expected MODULE:NAME" in refusal(cli(f"{TRAIN} --network my_nets.py:residual"))
