"""The defaults that follow the task and the run's budget, where no preset applies. Their rules are data."""

import dataclasses
import functools
import math
import tomllib
from collections.abc import Collection, Mapping
from importlib import resources

from gymnasium import Space, spaces

from fastrl._base import checks
from fastrl._base.treefile import Tree
from fastrl.training import fields
from fastrl.training.run import Run

# As a preset's name, it asks for the defaults that the settings declare.
PLAIN = "plain"
MIN_ROLLOUT_STEPS = 16
# The rules were chosen for networks without images or memory, which learn from scratch and from their own steps.
UNTRIED = ("initial_policy", "convolutions", "recurrent", "expert", "demonstrations")


@dataclasses.dataclass(frozen=True)
class Rule:
    """Settings for some algorithms, where all of its conditions hold."""

    name: str
    algorithms: list[str]
    settings: Tree
    actions: str | None = None  # as `kind_of` names them
    at_least: Mapping[str, int] = dataclasses.field(default_factory=dict)  # as `sizes_of` names them
    min_steps: int | None = None
    max_steps: int | None = None
    unless: Collection[str] = ()  # settings that go with its own, so that a user who gives one gets none of these

    @property
    def follows_budget(self) -> bool:
        return self.min_steps is not None or self.max_steps is not None

    def suits_task(self, run: Run) -> bool:
        sizes = sizes_of(run)
        is_large_enough = all(sizes[name] >= least for name, least in self.at_least.items())
        return is_large_enough and self.actions in (None, kind_of(run.envs.spaces[1]))

    def suits_budget(self, steps: int, is_final: bool) -> bool:
        """A rule for long runs may hold a schedule, and so needs a run whose end is known."""
        is_long_enough = self.min_steps is None or (is_final and steps >= self.min_steps)
        return is_long_enough and (self.max_steps is None or steps <= self.max_steps)

    def values(self, num_envs: int) -> Tree:
        """Its `iteration_steps` are shared among the environments."""
        values = dict(self.settings)
        if steps := values.pop("iteration_steps", None):
            values["rollout_steps"] = rollout_steps_for(steps, num_envs)
        return values


def rollout_steps_for(iteration_steps: int, num_envs: int) -> int:
    return max(math.ceil(iteration_steps / num_envs), MIN_ROLLOUT_STEPS)


def kind_of(space: Space) -> str:
    """One of "discrete", "continuous" and "mixed"."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = space.values() if isinstance(space, spaces.Dict) else space
        kinds = {kind_of(part) for part in parts}
        return kinds.pop() if len(kinds) == 1 else "mixed"
    return "continuous" if isinstance(space, spaces.Box) else "discrete"


def sizes_of(run: Run) -> dict[str, int]:
    """A discrete space counts its choices. Episodes without a known limit count as short."""
    inputs, outputs = (spaces.flatdim(space) if space.is_np_flattenable else 0 for space in run.envs.spaces)
    return {"inputs": inputs, "outputs": outputs, "episode_steps": run.source.time_limit or 0}


@functools.cache
def all_rules() -> dict[str, Rule]:
    """Where two give the same setting, the later one wins."""
    text = (resources.files("fastrl") / "algorithms" / "defaults.toml").read_text(encoding="utf-8")
    return {name: Rule(name, **table) for name, table in tomllib.loads(text).items()}


def rules_for(algorithm: str, settings: object, chosen: Collection[str]) -> list[Rule]:
    if any(getattr(settings, name, None) is not None for name in UNTRIED):
        return []
    given = {name for name in chosen if getattr(settings, name) is not None}
    own = (rule for rule in all_rules().values() if algorithm in rule.algorithms)
    return [rule for rule in own if given.isdisjoint(rule.unless)]


class SuitedDefaults:
    """Gives a run the values of its rules, for all settings but the `chosen` ones.

    With total_steps among those, that is done once. Otherwise each call of `learn` tells the budget, so the rules that
    follow it are state, with the values that they replace.
    """

    def __init__(self, run: Run, rules: list[Rule], chosen: Collection[str]) -> None:
        self._run = run
        self._rules = rules
        self._chosen = set(chosen)
        self._replaced: Tree = {}
        run.after_opening.append(self._follow_task)

    def _values_of(self, rules: Collection[Rule]) -> Tree:
        settings = self._run.settings
        values = {name: value for rule in rules for name, value in rule.values(settings.num_envs).items()}
        return {name: value for name, value in values.items() if name in vars(settings) and name not in self._chosen}

    def _follow_task(self) -> None:
        run = self._run
        suited = [rule for rule in self._rules if rule.suits_task(run)]
        run.change_settings(**self._values_of([rule for rule in suited if not rule.follows_budget]))
        self._rules = [rule for rule in suited if rule.follows_budget]
        self._replaced = {name: getattr(run.settings, name) for name in self._values_of(self._rules)}
        if "total_steps" in self._chosen:
            run.change_settings(**self._changes_for(run.settings.total_steps))
            self._rules = []
            self._replaced = {}

    def _changes_for(self, target: int) -> Tree:
        settings = self._run.settings
        is_final = target <= settings.total_steps
        budget = max(target, settings.total_steps)
        values = self._replaced | self._values_of([rule for rule in self._rules if rule.suits_budget(budget, is_final)])
        return {name: values[name] for name in self._replaced if values[name] != getattr(settings, name)}

    def follow_budget(self, target: int) -> None:
        """For a run that is about to train up to that many steps."""
        changes = self._changes_for(target)
        if changes and self._run.steps:
            replaced = self._replaced
            self._run.set(**changes)
            self._replaced = replaced  # It was not the user who set them.
        elif changes:
            self._run.settle(**changes)

    def leave_alone(self, names: Collection[str]) -> None:
        """The user has given these settings a value."""
        self._replaced = {name: value for name, value in self._replaced.items() if name not in names}

    def state_dict(self) -> Tree:
        names = [rule.name for rule in self._rules] if self._replaced else []
        return {"rules": names, "replaced": dict(self._replaced)}

    def load_state_dict(self, state: Tree) -> None:
        """A file from before there were rules has none, and so keeps its settings."""
        known = all_rules()
        rules = [known[checks.choice("rule", name, known)] for name in fields.names("rules", state.get("rules", ()))]
        replaced = state.get("replaced", {})
        followed = {name for rule in rules if rule.follows_budget for name in rule.values(1)}
        if not (isinstance(replaced, dict) and replaced.keys() <= followed):
            raise ValueError(f"the replaced defaults must be among {sorted(followed)}, got {replaced!r:.80}")
        checked = dataclasses.replace(self._run.settings, **replaced)
        self._rules = rules
        self._chosen = set()
        self._replaced = {name: getattr(checked, name) for name in replaced}
