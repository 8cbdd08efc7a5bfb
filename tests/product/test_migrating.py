"""Whatever docs/migrating.md names in a fastrl column exists."""

import ast
import functools
import importlib
import inspect
import re
from pathlib import Path

import pytest

import fastrl
from fastrl.algorithms.catalog import ALGORITHMS
from fastrl.arrays import batching, integers, shapes
from fastrl.policies.queries import OUTPUTS
from fastrl.training.fields import fields_of
from tests.training.support import iterate, small_es

PAGE = Path(__file__).resolve().parents[2] / "docs" / "migrating.md"
AGENTS = list(ALGORITHMS.values())
ROOTS = {name: [getattr(fastrl, name)] for name in fastrl.__all__} | {
    "agent": AGENTS,
    "policy": [fastrl.Policy],
    "arrays": [fastrl.arrays],
    "rewards": [importlib.import_module("fastrl.rewards")],
    "envs.wrappers": [importlib.import_module("fastrl.envs.wrappers")],
    "batching": [batching],
    "integers": [integers],
    "shapes": [shapes],
}


def fastrl_column(page):
    """The code in each table's second column."""
    found = []
    for table in re.findall(r"(?:^\|.*\n)+", page, re.MULTILINE):
        header, _, *rows = (re.findall(r"([^|]*)\|", line[1:]) for line in table.splitlines())
        assert header[1].strip() == "fastrl", header
        for row in rows:
            assert len(row) == len(header), row
            found += re.findall("`(.+?)`", row[1])
    return found


@functools.cache
def common_metrics():
    return set(iterate(small_es(eval_every=1, eval_episodes=1), 1).history[-1])


def resolve(path):
    """The public objects that a dotted name can mean."""
    if path in ROOTS:
        return ROOTS[path]
    owner, _, name = path.rpartition(".")
    if not owner or name.startswith("_"):
        return []
    return [getattr(each, name) for each in resolve(owner) if name in getattr(each, "__all__", dir(each))]


def takes(owner, name, value=None):
    """Whether a function or class has that argument. An algorithm must also accept any literal value."""
    settings = {field.name: field for field in fields_of(owner.settings_class)} if owner in AGENTS else {}
    if name in settings:
        if value is not None and not isinstance(value, ast.Name):
            try:
                settings[name].metadata["check"](name, ast.literal_eval(value))
            except (TypeError, ValueError):
                return False
        return True
    # An algorithm passes the arguments that are not settings on to its parents.
    functions = [parent.__init__ for parent in owner.__mro__[:-1]] if owner in AGENTS else [owner]
    parameters = [each for function in functions for each in inspect.signature(function).parameters.values()]
    return any(each.name == name and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in parameters)


def exists(code):
    match ast.parse(code).body[0]:
        case ast.Assign([ast.Name(name)], value):
            return any(takes(agent, name, value) for agent in AGENTS)
        case ast.Expr(ast.Name(name)):
            return name in fastrl.__all__ or any(takes(agent, name) for agent in AGENTS)
        case ast.Expr(ast.Subscript(ast.Name("metrics"), ast.Constant(name))):
            return name in common_metrics()
        case ast.Expr(ast.Attribute() as path):
            return bool(resolve(ast.unparse(path)))
        case ast.Expr(ast.Call(function, positional, keywords)):
            path = ast.unparse(function)
            if path == "policy.query" and not set(ast.literal_eval(positional[1])) <= set(OUTPUTS):
                return False
            return any(all(takes(owner, each.arg, each.value) for each in keywords) for owner in resolve(path))
    return False


def test_every_name_in_a_fastrl_column_exists():
    names = fastrl_column(PAGE.read_text(encoding="utf-8"))
    assert len(names) > 250
    assert [name for name in names if not exists(name)] == []


@pytest.mark.parametrize(
    ("real", "stale"),
    [
        ("VPG", "A2C"),
        ("rollout_steps", "n_steps"),
        ("agent.steps", "agent.num_timesteps"),
        ("agent.save", "agent.__init__"),
        ("shapes.one_hot", "shapes.np"),
        ("rewards.RND.score", "rewards.RND.bonus"),
        ("evaluate(policy, env, episodes=1)", "evaluate(policy, env, n_eval_episodes=1)"),
        ("DQN(tau=1)", "PPO(tau=1)"),
        ('loss="vanilla"', 'loss="plain"'),
        ('ES(optimizer="sgd")', 'HAPG(optimizer="sgd")'),
        ('policy.query(obs, ["prob"])', 'policy.query(obs, ["neglogp"])'),
        ('metrics["episode_return"]', 'metrics["ep_rew_mean"]'),
    ],
)
def test_a_stale_name_is_noticed(real, stale):
    page = f"| Theirs | fastrl |\n|---|---|\n| `ignored` | `{real}`, `{stale}` |\n"
    assert [name for name in fastrl_column(page) if not exists(name)] == [stale]
