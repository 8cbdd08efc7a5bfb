import importlib
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import fastrl
import tests.toy_envs  # noqa: F401  Registers its ids before a test swaps the registry.
from tests.cli.support import TINY, refusal
from tests.training.support import assert_same_run, iterate


def test_train_eval_and_resume(cli):
    status, out, err = cli(f"train es Pendulum-v1 {TINY} --total-steps 3200 --seed 5 --out run")
    assert status == 0
    assert "compiled engine" in err
    assert re.search(r"3,200/3,200 steps, return -\d+\.\d \(latest -\d+\.\d\), [\d,]+ steps/s", err)
    assert re.fullmatch(r"saved run.checkpoint.h5 after 3,200 steps\nreturn -.* over 20 episodes .*\n", out)

    result = json.loads(cli("eval run --episodes 3 --seed 2 --json --engine gymnasium")[1])
    expected = fastrl.evaluate(fastrl.load_policy("run"), "Pendulum-v1", episodes=3, seed=2, engine="gymnasium")
    assert (result["returns"], result["mean"]) == (expected.returns.tolist(), expected.mean)

    assert "--total-steps extends it" in cli("resume run")[2]
    assert cli("resume run --total-steps 6400 --quiet --eval-episodes 0")[::2] == (0, "")
    cli(f"train es Pendulum-v1 {TINY} --total-steps 6400 --seed 5 --out whole")
    assert_same_run(fastrl.load("run"), fastrl.load("whole"))


def test_flags_reach_the_settings_and_the_preset_fills_the_rest(cli):
    flags = "--hidden 8 --num-envs 2 --rollout-steps 32 --batch-size 32 --epochs 2 --total-steps 1"
    flags += " --learning-rate linear:1e-3,1e-4 --max-grad-norm none --no-normalize-rewards"
    assert "preset Pendulum-v1" in cli(f"train PPO Pendulum-v1 {flags}")[2]
    settings = fastrl.load("runs/ppo-Pendulum-v1-1").settings
    assert (settings.hidden, settings.max_grad_norm, settings.normalize_rewards) == ((8,), None, False)
    assert (settings.learning_rate, settings.gamma) == ("linear:1e-3,1e-4", fastrl.PPO("Pendulum-v1").settings.gamma)


def test_each_run_gets_a_folder_of_its_own(cli):
    line = f"train es CartPole-v1 {TINY} --total-steps 1"
    assert [cli(line)[0], cli(line)[0], cli(f"{line} --out runs/es-CartPole-v1-1")[0]] == [0, 0, 2]
    assert sorted(os.listdir("runs")) == ["es-CartPole-v1-1", "es-CartPole-v1-2"]


def test_an_env_in_a_module_beside_the_user(cli, monkeypatch):
    monkeypatch.setattr("gymnasium.envs.registration.registry", registry := dict(sys.modules["gymnasium"].registry))
    monkeypatch.setattr("gymnasium.registry", registry)
    Path("beside.py").write_text("import gymnasium\ngymnasium.register('Mine-v0', 'tests.toy_envs:Counter')")
    status, out, _ = cli(f'train es beside:Mine-v0 {TINY} --total-steps 1 --env-kwargs {{"length":7}}')
    assert (status, "return 7.0" in out) == (0, True)


def test_list_and_help(cli):
    assert re.search(r"(?s)ppo .*Acrobot-v1.*Compiled.*MountainCarContinuous-v0", cli("list")[1])
    assert re.search(r"--clip-range[^[]*\[default:\s+0\.2\]", cli("train ppo --help")[1])
    assert fastrl.__version__ in cli("--version")[1]
    assert cli("")[0] == 2


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("trian ppo CartPole-v1", "did you mean 'train'"),
        ("train pppo CartPole-v1", "did you mean 'ppo'"),
        ("train ppo Cartpol-v1", "did you mean 'CartPole-v1'"),
        ("train ppo CartPole-v1 --learning-rat 1", "--learning-rate"),
        ("train ppo CartPole-v1 --total_steps 1", "--total-steps"),
        ("train ppo CartPole-v1 --activation rleu", "did you mean '"),
        ("train ppo CartPole-v1 --gamma 2", "gamma must be at most 1"),
        ("train ppo CartPole-v1 --gamma nan", "gamma must be finite"),
        ("train ppo CartPole-v1 --total-steps 1.5", "whole number"),
        ("train ppo CartPole-v1 --total-steps inf", "whole number"),
        ("train ppo CartPole-v1 --hidden 64x64", "such as 64,64"),
        ("train ppo CartPole-v1 --env-kwargs g=1", "JSON"),
        ('train ppo CartPole-v1 --env-kwargs {"g":1}', "'g'"),
        ("train ppo CartPole-v1 --initial-policy absent.h5", "absent.h5"),
        ("train ppo CartPole-v1 --out junk.h5/run", "junk.h5"),
        ("train ppo", "ENV"),
        ("train es CartPole-v1 --population 3", "even"),
        ("eval absent", "does not exist"),
        ("eval .", "checkpoint.h5"),
        ("eval junk.h5", "not a fastrl file"),
        ("resume junk.h5", "--out"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(cli, line, message):
    Path("junk.h5").write_text("junk")
    status, out, err = cli(line)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err
    assert os.listdir() == ["junk.h5"]


def test_failures_of_the_environment(cli):
    line = f'train es tests.toy_envs:Faulty-v0 {TINY} --env-kwargs {{"fault":"%s"}}'
    status, _, err = cli(line % "reward")
    assert (status, "NaN or infinite reward" in err.splitlines()[-1]) == (1, True)
    with pytest.raises(KeyError, match="gearbox"):  # Users need the traceback of their own code.
        cli(line % "raise")


@pytest.mark.parametrize(
    ("number", "status", "flags"),
    [(signal.SIGINT, 130, ""), (signal.SIGTERM, -signal.SIGTERM, "--engine gymnasium --workers 1")],
)
def test_a_signal_to_the_process_group_saves_the_run(tmp_path, number, status, flags):
    command = [sys.executable, "-m", "fastrl", *f"train es CartPole-v1 {TINY} --total-steps 1e12 {flags}".split()]
    log = tmp_path / "metrics.csv"

    def as_in_a_terminal():  # A test run in the background would hand down an ignored SIGINT.
        os.setsid()
        signal.signal(signal.SIGINT, signal.default_int_handler)

    with subprocess.Popen([*command, "--out", tmp_path], stderr=subprocess.PIPE, preexec_fn=as_in_a_terminal) as child:
        try:
            while child.poll() is None and not (log.exists() and log.read_text().count("\n") > 2):
                time.sleep(0.01)
            os.killpg(child.pid, number)
            assert b"Traceback" not in child.communicate(timeout=60)[1]
        finally:
            child.kill()
    assert child.returncode == status
    saved = fastrl.load(tmp_path, workers=0)
    assert saved.updates == log.read_text().count("\n") - 1 >= 2
    unbroken = fastrl.ES("CartPole-v1", engine=saved.engine, preset=False, **vars(saved.settings))
    assert_same_run(saved, iterate(unbroken, saved.updates))


def test_the_command_offered_after_ctrl_c_names_what_loading_cannot(cli, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(fastrl.ES, "iterate", interrupt)
    status, _, err = cli(f"train es tests.toy_envs:Counter-v0 {TINY} --out a&b")
    assert (status, "fastrl resume 'a&b' --env tests.toy_envs:Counter-v0" in err) == (130, True)


def test_a_terminal_gets_a_bar(cli, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True, raising=False)
    err = cli(f"train es Pendulum-v1 {TINY} --total-steps 3200")[2]
    assert re.search(r"\r100%\|.*return -\d+\.\d \(latest -\d+\.\d\), [\d,]+ steps/s", err)


@pytest.mark.parametrize(("flag", "notices"), [("", 1), ("--quiet", 0)])
def test_a_compilation_is_announced(cli, monkeypatch, flag, notices):
    Path("fresh.py").write_text("from fastrl._ext.jit import kernel\n\n@kernel\ndef twice(x):\n    return 2 * x\n")
    monkeypatch.syspath_prepend(os.getcwd())
    monkeypatch.delitem(sys.modules, "fresh", raising=False)
    twice, iteration = importlib.import_module("fresh").twice, fastrl.ES.iterate
    monkeypatch.setattr(fastrl.ES, "iterate", lambda *arguments: twice(1) and iteration(*arguments))
    out, err = cli(f"train es Pendulum-v1 {TINY} --total-steps 3200 {flag}")[1:]
    assert (out.count("compiling"), err.count("compiling the kernel 'twice'")) == (0, notices)


def test_a_name_after_the_preset_switch_points_to_the_right_flag(cli):
    assert "write --preset-name" in refusal(cli("train ppo CartPole-v1 --preset plain"))


def test_help_has_only_the_summary_of_an_algorithm(cli):
    summary, details, *_ = (part.split()[:4] for part in fastrl.SAC.__doc__.split("\n\n"))
    shown = " ".join(cli("train sac --help")[1].split())
    assert " ".join(summary) in shown
    assert " ".join(details) not in shown
