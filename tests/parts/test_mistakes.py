"""Each mistake in a user's algorithm is named, with its line. Every case changes one piece of the example's text."""

import re
import runpy
from pathlib import Path

import pytest

from fastrl.algorithms import catalog
from tests.tasks.off_policy import Masked

SOURCE = (Path(__file__).parents[2] / "examples" / "munchausen_dqn.py").read_text().replace('"mdqn"', '"faulty"')
TINY = {"hidden": (), "layer_norm": False, "learning_starts": 0, "train_every": 4, "gradient_steps": 1, "batch_size": 5}
RETURN = "return State(trained, target), metrics"
DEFINE = "return MunchausenStep(network), State(parts.Adam.start(weights), target=weights)"
LOSS = "batch.mean(tf.square(errors_of(weights)))"
BONUS = "tf.maximum(scaled_log_prob, -settings.bonus_limit)"
AGENT = "class MunchausenDQN"
SETTINGS = "class MunchausenSettings"
STEP = "def __call__"
# What is replaced, by what, the message, and the text of the line to blame unless that is the changed one.
MISTAKES = [
    ("@dataclasses.dataclass(frozen=True)\n", "@dataclasses.dataclass\n", "frozen=True", STEP),
    (DEFINE, DEFINE.replace("MunchausenStep(network)", "MunchausenStep"), "an instance"),
    (DEFINE, DEFINE.replace("MunchausenStep(network)", "lambda *_: None"), "an instance"),
    (DEFINE, DEFINE.replace("(network)", "([network])"), "make a list a tuple"),
    (DEFINE, "return MunchausenStep(network)", "a step and its first state"),
    (DEFINE, "return MunchausenStep(network), [weights]", "NamedTuple"),
    (DEFINE, DEFINE.replace("start(weights)", "start(self.new_critic()[1])"), "first field"),
    (DEFINE, DEFINE.replace("start(weights)", "start(network)"), "flat vector"),
    (DEFINE, DEFINE.replace("=weights", "=None"), "target.*an array or a number"),
    (DEFINE, DEFINE.replace("=weights", "=weights + float('inf')"), "finite"),
    (DEFINE, DEFINE.replace("=weights", "=wieghts"), "NameError"),
    ("def define(", "def build_step(", "needs the method define", AGENT),
    ('name = "faulty"', "pass", "needs a line such as", AGENT),
    ('"faulty"', '"dqn"', "taken by fastrl.DQN", "@parts.register"),
    ('"faulty"', '"My Algorithm"', "lower-case", "@parts.register"),
    ("= MunchausenSettings\n", "= dict\n", "settings_class must be", AGENT),
    ("@dataclasses.dataclass(frozen=True, kw_only=True)\n", "", "needs the decorator", AGENT),
    ('("value_loss", "bonus")', '("steps", "bonus")', "'steps'", AGENT),
    ('("value_loss", "bonus")', '("bonus")', "a tuple of names", AGENT),
    ("bonus_limit: float", "gamma: float", "exists already"),
    ("bonus_limit: float", "seeds: float", "something else"),
    ("bonus_limit: float", "policy: float", "something else"),
    ("bonus_limit: float", "Limit: float", "lower case"),
    ("bonus_limit: float", "bonus_limit", "annotated", "bonus_limit ="),
    ("setting(0.9,", "setting(9.0,", "its default must be at most 1"),
    ("batch_size = 64", "batchsize = 64", "did you mean 'batch_size'", SETTINGS),
    ("batch_size = 64", "batch_size = 0.5", "batch_size must be an integer", SETTINGS),
    (BONUS, "(scaled_log_prob if settings.bonus_limit > 0 else 0)", "tf.where"),
    (BONUS, "__import__('numpy').maximum(scaled_log_prob, -1)", "NumPy cannot"),
    (BONUS, "tf.random.normal([5])", "random numbers"),
    (BONUS, "__import__('numpy').random.default_rng().normal()", "something else than"),
    (BONUS, "tf.Variable(1.0)", "neither trained nor saved"),
    (BONUS, "settings.batch_size", "field of the step"),
    (BONUS, "batch.payoffs", "only actions, rewards"),
    (BONUS, "tf.zeros(3)", "[Dd]imensions must be equal", "targets = batch.rewards"),
    ("(state.target, batch.observations)", "(state.q, batch.observations)", "`weights` may be meant"),
    ("(state.target, batch.observations)", "(state.target, batch.actions)", r"shape \(rows, 4\)"),
    ("(state.target, batch.observations)", "(state.target, batch.observations, batch.actions)", "no actions"),
    (LOSS, "tf.square(errors_of(weights))", "must be one number"),
    (LOSS, "batch.mean(errors_of(weights)[:, None] - targets)", r"broadcast to \(5, 5\)"),
    (LOSS, "batch.mean(errors_of(state.q.weights))", "no gradient"),
    (LOSS, "batch.mean(tf.stop_gradient(errors_of(weights)))", "no gradient"),
    ("lambda weights: batch.mean(tf.square(errors_of(weights)))", "tf.reduce_mean(q)", "a function from weights"),
    ("))), settings)", "))), 1e-3)", "the step's settings"),
    ("trained, loss = state.q", "trained = loss = state.q", "weights", "target = state.target +"),
    (RETURN, "return State(trained, target)", "a State and a dict"),
    (RETURN, "return (trained, target), metrics", "a State and a dict"),
    (RETURN, "return State(trained, target), loss", "dict of metrics"),
    (RETURN, "return State(trained, target[:3]), metrics", r"turns target from .*\(10,\) into .*\(3,\)"),
    (RETURN, "return State(trained, tf.cast(target, tf.float64)), metrics", "into float64"),
    (RETURN, "return State(trained.weights, target), metrics", "turns q from an Adam"),
    (RETURN, "return State(state.q, target), metrics", "leaves q as it was"),
    ('"bonus": tf.reduce_mean(bonus)', '"bonus": bonus', "one number as 'bonus'", RETURN),
    ('"bonus": tf.reduce_mean(bonus)', '"extra": loss', "`metrics` lists", RETURN),
]


@pytest.fixture
def changed(tmp_path, monkeypatch):
    """Gives the file, and a function that trains its algorithm."""

    def write(old, new):
        assert SOURCE.count(old) == 1
        (path := tmp_path / "mine.py").write_text(SOURCE.replace(old, new))

        def train(env="CartPole-v1", **settings):
            return runpy.run_path(str(path))["MunchausenDQN"](env, **TINY | settings).learn(8)

        return path, train

    yield write
    catalog.REGISTERED.pop("faulty", None)


def pointer(path, text):
    (number,) = [i for i, line in enumerate(path.read_text().splitlines(), 1) if text in line]
    return f"({path}, line {number}: "


@pytest.mark.parametrize("mistake", MISTAKES, ids=[mistake[2] for mistake in MISTAKES])
def test_an_error_points_at_the_line(mistake, changed):
    old, new, message, *blamed = mistake
    path, train = changed(old, new)
    with pytest.raises((TypeError, ValueError)) as raised:
        train()
    assert re.search(message, str(raised.value))
    assert pointer(path, *blamed or [new]) in str(raised.value)


def test_priorities_need_errors(changed):
    path, train = changed(', "errors": errors_of(state.q.weights)', "")
    with pytest.raises(ValueError, match=r"prioritized_replay needs .*'errors'") as raised:
        train(prioritized_replay=True)
    assert pointer(path, RETURN) in str(raised.value)


@pytest.mark.parametrize(
    ("old", "new", "arguments", "message", "blamed"),
    [
        ("settings.tau", "0.01", {"tau": 0.5}, "tau does nothing", STEP),
        ("batch.next_masks", "batch.masks", {"env": Masked(), "n_step": 1}, "never reads batch.next_masks", STEP),
        ("batch.mean(", "tf.reduce_mean(", {"prioritized_replay": True}, "nothing undoes the bias", STEP),
        (BONUS, "tf.math.cumprod(scaled_log_prob)", {}, "runs in TensorFlow.*Cumprod", "cumprod"),
    ],
)
def test_what_would_be_dropped_or_slow_gets_a_warning(old, new, arguments, message, blamed, changed, plain_graphs):
    path, train = changed(old, new)
    with pytest.warns(UserWarning, match=message) as caught:
        assert train(**arguments).updates == 2
    assert any(pointer(path, blamed) in str(each.message) for each in caught)


def test_a_name_is_taken_by_another_class_but_not_by_the_same_one_again(changed):
    path, _ = changed("n_step = 3", "n_step = 2")
    runpy.run_path(str(path))
    again = runpy.run_path(str(path))["MunchausenDQN"]
    assert catalog.KNOWN["faulty"] is again
    path, _ = changed(AGENT, "class Other")
    with pytest.raises(ValueError, match=r"taken by .*MunchausenDQN"):
        runpy.run_path(str(path))
