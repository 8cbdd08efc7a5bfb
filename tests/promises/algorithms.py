"""What each algorithm of the first release shows of itself before any training, as plain data."""

import json
import tomllib
from pathlib import Path

import fastrl
from fastrl.algorithms.catalog import ALGORITHMS
from fastrl.cli.commands import commands
from tests.promises.cases import CASES, GOALS, POLE, SWING, pole_expert

PINNED = Path(__file__).with_name("format_1") / "algorithms.json"
NAMES = sorted({case.algorithm for case in CASES.values()})
ENVS = {"DDPG": SWING, "TD3": SWING, "SAC": SWING, "TENPO": GOALS}
COMMANDS = commands.commands
# Without those that other tests register.
TRAIN_COMMANDS = {name: COMMANDS["train"].commands[name] for name in ALGORITHMS}


def env_of(name):
    return ENVS.get(name, POLE)


def default_agent(name):
    required = pole_expert() if "GAIL" in name else {}
    if name == "TENPO":
        required = {"tasks": [{"goal": [2, 0]}, {"goal": [0, 2]}]}
    return getattr(fastrl, name)(env_of(name), preset="plain", **required)


def settings_of(agent):
    """As JSON gives them back, with an object's class in its place."""
    return json.loads(json.dumps(vars(agent.settings), default=lambda value: type(value).__name__))


def presets_of(name):
    """Read as data, since some of their environments need an extra."""
    files = Path(fastrl.__file__).parent.rglob(f"presets/{name.lower()}.toml")
    return {env: preset for file in files for env, preset in tomllib.loads(file.read_text(encoding="utf-8")).items()}


def flags_of(parameters):
    """The kind of value that each takes."""
    kinds = {"path": "Path"}  # The first release had a plain function for paths.
    return {
        flag: kinds.get(each.type.name, each.type.name)
        for each in parameters
        for flag in (*each.opts, *each.secondary_opts)
    }


def describe(name):
    algorithm = getattr(fastrl, name)
    with default_agent(name) as agent:
        return {
            "name": algorithm.name,
            "defaults": settings_of(agent),
            "presets": presets_of(name),
            "subclass_of": [other for other in NAMES if issubclass(algorithm, getattr(fastrl, other))],
            "instance_of": [other for other in NAMES if isinstance(agent, getattr(fastrl, other))],
            "attributes": [each for each in dir(agent) if not each.startswith("_")],
            "flags": flags_of(TRAIN_COMMANDS[algorithm.name].params),
        }
