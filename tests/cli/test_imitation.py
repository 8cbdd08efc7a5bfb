import json
from pathlib import Path

import numpy as np

import fastrl
from fastrl.training.agent import Agent
from fastrl.training.settings import presets_of
from tests.algorithms.imitation import recorded, small
from tests.arrays.support import run_page
from tests.storage.demonstrations import files
from tests.training.support import assert_same_run

SMALL = "CartPole-v1 --no-preset --learner ppo --hidden 8 --num-envs 16 --rollout-steps 16 --batch-size 64 --epochs 2"
SMALL += " --critic-hidden 8 --critic-batch-size 32 --total-steps 512 --quiet --demonstrations expert.h5"
CODED = f"{SMALL} --recognition-hidden 8 --recognition-batch-size 64"


def test_record_train_and_repeat(cli):
    small().policy.save("policy.h5")
    status, out, _ = cli("record policy.h5 --env CartPole-v1 --episodes 5 --stochastic --out expert.h5")
    assert (status, out[:42]) == (0, "saved expert.h5: Demonstrations(5 episodes")
    assert cli(f"train gail {SMALL} --demonstration-episodes 2 --out a")[0] == 0
    assert cli("train --config a/config.toml --out b --quiet")[0] == 0
    assert_same_run(fastrl.load("a"), fastrl.load("b"))
    assert len(fastrl.load("a").run.attachments["demonstrations"]()["timesteps"]) == 2
    assert {"reward/env", "reward/critic"} <= set(Path("a/metrics.csv").read_text().splitlines()[0].split(","))


def test_recording_replaces_a_file_only_when_told_to(cli):
    small().save("agent.h5")
    before = Path("agent.h5").read_bytes()
    Path("other.h5").write_bytes(before)
    refusal = "error: other.h5 exists; give another --out, or --overwrite\n"
    assert cli("record agent.h5 --out other.h5")[::2] == (2, refusal)
    assert Path("other.h5").read_bytes() == before
    assert [cli(f"record agent.h5 {flags}")[0] for flags in ("", "", "--overwrite --episodes 2")] == [0, 2, 0]
    assert len(fastrl.load_demonstrations("agent-demonstrations.h5").lengths) == 2


def test_codes_and_levels(cli):
    recorded().save("expert.h5")
    status, out, _ = cli(f"train infogail {CODED} --out info")
    assert (status, out.count("return")) == (0, 2)
    expected = fastrl.evaluate(fastrl.load_policy("info").with_code(1), "CartPole-v1", episodes=4).returns.tolist()
    assert json.loads(cli("eval info --code 1 --episodes 4 --json")[1])["returns"] == expected
    assert "choose one" in cli("record info")[2]
    assert cli("record info --code 0 --episodes 1")[0] == 0
    flags = "--codes 2,2 --code-interval 3,6 --level-starts 0,1,0 --critic-scale 1;linear:0,1;2"
    assert cli(f"train hgail {CODED} {flags} --out levels")[0] == 0
    assert fastrl.load("levels").settings.critic_scale == (1, "linear:0,1", 2)
    assert cli("resume levels --total-steps 768 --quiet")[0] == cli("record levels --episodes 1")[0] == 0


def test_bad_demonstrations_are_one_line_and_leave_no_run_folder(cli):
    assert "GAIL needs demonstrations" in cli("train gail CartPole-v1 --out a")[2]
    assert f"No such file or directory: {str(Path.cwd() / 'expert.h5')!r}" in cli(f"train gail {SMALL} --out a")[2]
    files.hgail("expert.h5", observations=np.zeros((10, 3)))
    status, _, err = cli(f"train gail {SMALL} --out a")
    assert (status, err.count("\n"), "do not fit the environment" in err) == (2, 1, True)
    assert not Path("a").exists()


def test_the_presets_are_valid():
    assert presets_of("gail")
    for env in presets_of("gail"):
        assert fastrl.GAIL(env, demonstrations=recorded(env)).preset == env


def test_the_page_runs(cli, monkeypatch):
    monkeypatch.setattr(fastrl.GAIL, "learn", lambda agent, *_, **__: agent)
    monkeypatch.setattr(Agent, "learn", lambda agent, steps=1, learn=Agent.learn: learn(agent, steps))
    files.hgail_parameters("itr_100.npz")
    assert "with_code" in run_page("imitation.md")
