"""fastrl export."""

import subprocess
import sys
from pathlib import Path

import pytest
from gymnasium.spaces import Box, Discrete, Tuple

import fastrl
from fastrl._base.treefile import write_tree
from fastrl.policies.coded import CodedPolicy
from fastrl.policies.policy import tree_of
from fastrl.policies.team import TeamPolicy
from tests.cli.support import TINY, refusal

SEEN = Box(-1, 1, (2,))


def small(observations=SEEN, **settings):
    return fastrl.Policy(observations, Discrete(2), hidden=(3,), **settings)


def is_export_of(policy):
    policy.export("expected.c")
    return Path("out.c").read_bytes() == Path("expected.c").read_bytes()


def test_a_run_and_its_best_policy(cli):
    assert cli(f"train es CartPole-v1 {TINY} --total-steps 600 --eval-every 200 --threads 1 --out run")[0] == 0
    for path in ("run", "run/best.h5"):
        assert cli(f"export {path} --out out.c") == (0, "saved out.c\n", "")
        assert is_export_of(fastrl.load_policy(path))
    assert "--out must end in .onnx or .c" in refusal(cli("export run --out run/checkpoint.h5"))
    assert "--agent is for" in refusal(cli("export run --out out.c --agent 0"))


def test_an_agent_of_a_team(cli):
    team = TeamPolicy({"left": small(), 1: small(seed=1, recurrent="gru")})
    team.save("team.h5")
    assert "choose one with --agent" in refusal(cli("export team.h5 --out out.c"))
    assert "left" in refusal(cli("export team.h5 --out out.c --agent lefty"))
    with pytest.raises(ValueError, match="export each policy_for"):
        team.export("out.c")
    assert not Path("out.c").exists()
    assert "has memory" in cli("export team.h5 --out out.c --agent 1")[1]
    assert is_export_of(team.policy_for(1))


def test_a_task_and_a_code(cli):
    policies = [small(), small(seed=1)]
    write_tree("tasks.h5", "policy", {"tasks": [{"policy": tree_of(policy)} for policy in policies]})
    assert "choose one with --task" in refusal(cli("export tasks.h5 --out out.c"))
    cli("export tasks.h5 --out out.c --task 1")
    assert is_export_of(policies[1])
    coded = CodedPolicy([small(Tuple([SEEN, Discrete(2)])), small()], [None])
    coded.save("coded.h5")
    cli("export coded.h5 --out out.c --code 1")
    assert is_export_of(coded.with_code(1))


def test_a_users_network_goes_to_onnx_with_a_mask_and_without_tensorflow(tmp_path):
    onnx = pytest.importorskip("onnx")
    fastrl.Policy(SEEN, Discrete(2), network=lambda layers, x: x * layers.dense("gate", x, 2)).save(tmp_path / "own.h5")
    code = "import sys; sys.modules['tensorflow'] = None; from fastrl.cli import main; main(sys.argv[1:])"
    line = ["export", tmp_path / "own.h5", "--mask-input", "--out", tmp_path / "own.onnx"]
    subprocess.run([sys.executable, "-c", code, *line], check=True)
    assert [each.name for each in onnx.load(tmp_path / "own.onnx").graph.input] == ["observation", "mask"]
