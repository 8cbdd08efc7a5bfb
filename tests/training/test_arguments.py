"""A setting that would do nothing is named."""

import warnings

import gymnasium
import numpy as np
import pytest

import fastrl
from fastrl.algorithms.catalog import ALGORITHMS
from fastrl.cli import main
from fastrl.envs.registry import compiled_ids
from fastrl.training.fields import declared
from fastrl.training.settings import presets_of
from tests.training.support import assert_same_run, iterate, small_es, small_ppo

EXPERT = {"demonstrations": fastrl.Demonstrations(np.zeros((9, 4)), np.zeros(9))}


def new_agent(algorithm, **settings):
    env = "Pendulum-v1" if algorithm in ("DDPG", "TD3", "SAC") else "CartPole-v1"
    extra = {"GAIL": EXPERT, "ES": {"noise_table_size": 100_000}}.get(algorithm, {})
    return getattr(fastrl, algorithm)(env, preset=False, **extra | settings)


@pytest.mark.parametrize(
    ("algorithm", "idle", "remedy"),
    [
        ("DQN", {"priority_alpha": 0.6}, {"prioritized_replay": True}),
        ("NPO", {"max_kl": 0.02}, {"optimizer": "penalized"}),
        ("GAIL", {"clip_range": 0.1}, {"learner": "ppo"}),
        ("ES", {"grow_policy": True}, {"initial_policy": small_es().policy}),
        ("PPO", {"workers": 1}, {"engine": "gymnasium"}),
        ("PPO", {"sequence_length": 8}, {"recurrent": "gru"}),
        ("PPO", {"adversarial_step_size": 0.02}, {"adversarial_iterations": 1}),
        ("DDPG", {"ou_theta": 0.2}, {"action_noise": "ou"}),
        ("TD3", {"param_noise_std": 0.1}, {"param_noise": True}),
        ("SAC", {"imitation_coef": 1.0}, {"expert": lambda observation: [0.0]}),
        ("HAPG", {"epochs": 3}, {"baseline": "network"}),
    ],
)
def test_a_setting_without_what_it_needs_is_named(algorithm, idle, remedy):
    with pytest.warns(UserWarning, match=f"^{next(iter(idle))} does nothing") as caught:
        new_agent(algorithm, **idle)
    assert len(caught) == 1
    with warnings.catch_warnings(action="error"):
        new_agent(algorithm, **idle, **remedy).close()


def test_a_resumed_or_repeated_run_is_not_warned_of_its_stored_values(tmp_path):
    with pytest.warns(UserWarning, match="priority_alpha"):
        new_agent("DQN", priority_alpha=0.5).save(tmp_path / "agent")
    with warnings.catch_warnings(action="error"):
        fastrl.load(tmp_path / "agent").learn(64)
        fastrl.NPO("CartPole-v1", **vars(fastrl.NPO("CartPole-v1").settings))
    with pytest.warns(UserWarning, match="priority_beta does nothing"):
        fastrl.load(tmp_path / "agent", priority_beta=1)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_no_preset_has_an_idle_setting_or_lacks_its_length(name):
    for values in presets_of(name).values():
        settings = ALGORITHMS[name].settings_class(**values)
        needs = {key: declared(settings)[key].metadata["needs"] for key in values}
        assert [key for key, need in needs.items() if need and not need.is_met(settings)] == []
        assert "total_steps" in values


@pytest.mark.parametrize("name", ALGORITHMS)
def test_a_preset_that_is_named_like_an_id_has_its_environment(name):
    of_extras = ("ALE/", "PongNoFrameskip-", "MiniGrid-")  # Registered only once their package is imported.
    ids = {each.partition("/")[0] for each in presets_of(name) if "-v" in each and not each.startswith(of_extras)}
    assert ids <= gymnasium.registry.keys() | set(compiled_ids())


@pytest.mark.parametrize("name", ["learning_starts", "eval_every", "checkpoint_every"])
def test_a_step_beyond_the_run_is_named_once(name, tmp_path):
    agent = new_agent("DQN", **{name: 500})
    with pytest.warns(UserWarning, match=f"{name}=500 is never reached in a run of 128 steps"):
        agent.learn(128, out=tmp_path)
    with warnings.catch_warnings(action="error"):
        agent.learn(64, out=tmp_path)
        new_agent("DQN", **{name: 500}, total_steps=600).learn(64, out=tmp_path / "longer")


def test_env_kwargs_drop_the_preset_aloud_and_it_can_be_asked_for(tmp_path):
    task = {"env": "Pendulum-v1", "env_kwargs": {"g": 9.0}}
    with pytest.warns(UserWarning, match="not applied; ask for it with preset='Pendulum-v1'"):
        assert fastrl.PPO(**task).preset is None
    with warnings.catch_warnings(action="error"):
        assert fastrl.PPO(**task, preset=False).preset is None
        assert fastrl.PPO(**task, preset="Pendulum-v1").settings == fastrl.PPO("Pendulum-v1").settings
    with pytest.raises(ValueError, match="did you mean 'Pendulum-v1'"):
        fastrl.PPO(**task, preset="Pendulum")
    flags = "--preset-name CartPole-v1 --total-steps 1 --noise-table-size 100000 --eval-episodes 0 --quiet"
    main([*f"train es Acrobot-v1 {flags} --out".split(), str(tmp_path)])
    assert fastrl.load(tmp_path).preset == "CartPole-v1"


def test_short_calls_of_learn_follow_the_presets_schedule():
    agent = fastrl.PPO("CartPole-v1")
    total_steps = agent.settings.total_steps
    for _ in range(12):
        agent.learn(1024)
    assert agent.settings.total_steps == total_steps
    assert agent.history[-1]["learning_rate"] > 0.5 * agent.history[0]["learning_rate"]
    longer = iterate(fastrl.PPO("CartPole-v1"), 1, steps=10 * total_steps)
    assert longer.settings.total_steps == 10 * total_steps


def test_another_algorithms_setting_is_told_from_a_typo(capsys, tmp_path):
    with pytest.raises(TypeError, match="no setting 'tau'; it belongs to DDPG, DQN, SAC, TD3"):
        fastrl.PPO("CartPole-v1", tau=0.1)
    (tmp_path / "config.toml").write_text('algorithm = "ppo"\ntau = 0.1')
    for words in (["ppo", "CartPole-v1", "--tau", "0.1"], ["--config", str(tmp_path / "config.toml")]):
        with pytest.raises(SystemExit):
            main(["train", *words])
        assert "it belongs to d" in capsys.readouterr().err


def test_an_assigned_setting_takes_effect_and_is_stored(tmp_path):
    agent = iterate(small_ppo(), 1)
    agent.learning_rate = 1e-6
    agent.save(tmp_path / "agent")
    assert iterate(agent, 1).history[-1]["learning_rate"] == agent.learning_rate == 1e-6
    assert_same_run(iterate(fastrl.load(tmp_path / "agent"), 1), agent)


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("hidden", (3,), "fixed"),
        ("num_envs", 3, "fastrl.load"),
        ("baseline", "linear", "fixed"),
        ("epochs", 0, "least"),
    ],
)
def test_what_cannot_be_set_is_refused_or_warned_of_and_changes_nothing(name, value, reason):
    agent = small_ppo()
    with pytest.raises(ValueError, match=reason):
        agent.set(learning_rate=0.5, **{name: value})
    with pytest.warns(UserWarning, match=f"agent.{name} has no effect: .*{reason}"):
        setattr(agent, name, value)
    assert_same_run(iterate(agent, 1), iterate(small_ppo(), 1))


@pytest.mark.parametrize(
    ("algorithm", "name"),
    [
        *(("DQN", name) for name in ("num_envs", "gradient_steps", "n_step", "batch_size", "eval_episodes")),
        *(("ES", name) for name in ("num_envs", "min_steps", "population", "noiseless_episodes")),
        ("REPS", "min_steps"),
        ("PPO", "epochs"),
        ("HAPG", "inner_updates"),
        ("GAIL", "cloning_epochs"),
    ],
)
def test_a_billion_is_refused_with_the_limit(algorithm, name):
    with pytest.raises(ValueError, match=f"{name}.*(at most|memory)"):
        new_agent(algorithm, **{name: 10**9})


@pytest.mark.filterwarnings("error")
def test_every_setting_but_the_seed_is_a_record_and_no_wish():
    """As in the config that `fastrl tune` writes."""
    settings = vars(fastrl.PPO("CartPole-v1").settings).copy()
    del settings["seed"]
    assert fastrl.PPO("CartPole-v1", preset=False, **settings).settings.recurrent_size == settings["recurrent_size"]
