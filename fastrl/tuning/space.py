"""Which settings a study searches: the algorithm's built-in ones, as a config's [search] table changes them."""

import dataclasses
import math
import tomllib
from collections.abc import Collection, Iterator, Mapping
from importlib import resources

from fastrl._base import checks
from fastrl._base.treefile import Tree
from fastrl.algorithms.catalog import ALGORITHMS
from fastrl.policies.policy import actor_of
from fastrl.policies.team import TeamPolicy, shared_policies
from fastrl.training import warm_start
from fastrl.training.agent import AnyAgent
from fastrl.training.arguments import require_known
from fastrl.training.fields import declared
from fastrl.training.own_code import CODE_SETTINGS
from fastrl.training.settings import RunSettings
from fastrl.tuning.dimensions import Choices, Dimension, Reader, dimension_of
from fastrl.tuning.trials import FOLDER_SETTINGS

# What the sampler has drawn, by setting.
Draws = dict[str, float]
# The key of a [search] table that says whether the algorithm's own space is searched too.
BUILT_IN = "built_in"
_NEVER_SEARCHED = {
    **dict.fromkeys(("seed", "total_steps", "eval_episodes", "opponents", "tasks"), "all trials must share it"),
    **dict.fromkeys(("threads", "runner", "log_info", *FOLDER_SETTINGS), "it does not change what is learned"),
    **dict.fromkeys(("demonstrations", "initial_policy", "expert", *CODE_SETTINGS), "it names a file or code"),
}


@dataclasses.dataclass(frozen=True)
class Space:
    dimensions: dict[str, Dimension]
    untuned: Tree  # The values that the same settings have without a search.

    @property
    def size(self) -> float:
        return math.prod(float(dimension.size) for dimension in self.dimensions.values())

    def settings_of(self, draws: Draws) -> Tree:
        return {name: self.dimensions[name].value_of(draw) for name, draw in draws.items()}

    def holds(self, draws: Mapping[str, object]) -> bool:
        is_whole = draws.keys() == self.dimensions.keys()
        return is_whole and all(dimension.holds(draws[name]) for name, dimension in self.dimensions.items())

    def untuned_draws(self) -> Draws | None:
        """None if the untuned settings lie outside the space."""
        draws = {name: dimension.draw_of(self.untuned[name]) for name, dimension in self.dimensions.items()}
        found = {name: draw for name, draw in draws.items() if draw is not None}
        return found if len(found) == len(draws) else None


def built_in_entries(algorithm: type[AnyAgent]) -> Tree:
    """Its [search] table, before anything is known of the task."""
    family = next((name for name, each in ALGORITHMS.items() if each in algorithm.__mro__), "other")
    groups = tomllib.loads((resources.files("fastrl") / "tuning" / "spaces.toml").read_text(encoding="utf-8"))
    entries: Tree = {}
    for group in groups.values():
        if family in group.pop("algorithms"):
            entries |= group
    return entries


def _has_gaussian_actions(agent: AnyAgent) -> bool:
    policy = agent.run.policy
    policies = [each.policy for each in shared_policies(policy)] if isinstance(policy, TeamPolicy) else [policy]
    return any(actor_of(each).spec.log_stds for each in policies)


def _task_obstacle(agent: AnyAgent, name: str) -> str | None:
    """Why no trial on this task could make use of the setting."""
    initial_policy = agent.run.initial_policy
    if initial_policy and not getattr(agent.settings, "grow_policy", False):
        inherited = {*warm_start.settings_of(initial_policy, declared(agent.settings)), "initial_log_std"}
        if name in inherited and name not in ("observation_clip", "min_observation_std"):
            return "initial_policy decides it"
    if name == "initial_log_std" and not _has_gaussian_actions(agent):
        return "the policy has no Gaussian actions"
    if name == "max_episode_steps" and not agent.run.source.time_limit:
        return "it would also cut the episodes that score a trial"
    return _NEVER_SEARCHED.get(name)


def _obstacle(settings: RunSettings, changes: Tree, name: str) -> str | None:
    """Why the setting is refused, or does nothing, after the changes."""
    try:
        changed = dataclasses.replace(settings, **changes)
    except (TypeError, ValueError) as error:
        return str(error)
    need = declared(changed)[name].metadata["needs"]
    switched_off: dict[str, str] = getattr(changed, "switched_off", dict)()
    if switch := switched_off.get(name):
        return f"it does nothing with {switch}"
    return f"it does nothing without {need.what}" if need and not need.is_met(changed) else None


def _built_in(agent: AnyAgent, left_out: Collection[str], read: Reader) -> Iterator[tuple[str, Dimension]]:
    """Those that apply to the task and go with the other settings."""
    settings = agent.settings
    fields = declared(settings)
    for name, entry in built_in_entries(type(agent)).items():
        if name not in fields or name in left_out or _task_obstacle(agent, name):
            continue
        untuned = getattr(settings, name)
        try:
            dimension = dimension_of(fields[name], entry, read, untuned).including(untuned)
        except (TypeError, ValueError):  # A user's algorithm may mean something else by the name.
            continue
        usable = [value for value in dimension.samples if not _obstacle(settings, {name: value}, name)]
        if len(usable) > 1:
            yield name, Choices.of(usable) if isinstance(dimension, Choices) else dimension


def _require_use(settings: RunSettings, name: str, dimensions: Mapping[str, Dimension]) -> None:
    """The setting must work with the untuned values, or else with some value of another searched setting."""
    companies = [{other: value} for other, each in dimensions.items() if other != name for value in each.samples]
    values = [value for value in dimensions[name].samples if value != getattr(settings, name)]
    tried = (company | {name: value} for company in [{}, *companies] for value in values)
    if all(_obstacle(settings, changes, name) for changes in tried):
        raise ValueError(f"{name} cannot be searched: {_obstacle(settings, {name: values[0]}, name)}")


def normalized(table: Tree) -> Tree:
    """With its keys as the settings' names. Like a config's other keys, they may be spelled as flags are."""
    entries: Tree = {}
    for key, entry in table.items():
        name = key.replace("-", "_").lower()
        if name in entries:
            raise ValueError(f"the key {name[:80]!r} is given twice")
        entries[name] = entry
    return entries


def space_for(agent: AnyAgent, table: Tree, fixed: Collection[str], read: Reader) -> Space:
    """`agent` has the untuned settings, `table` is a `normalized` [search] table, and no `fixed` one is searched."""
    entries = dict(table)
    has_built_in = checks.boolean(BUILT_IN, entries.pop(BUILT_IN, True))
    require_known(agent.name, agent.settings_class, entries)
    settings = agent.settings
    dimensions = dict(_built_in(agent, {*fixed, *entries}, read)) if has_built_in else {}
    wanted = [name for name, entry in entries.items() if entry is not False and name not in fixed]
    for name in wanted:
        if obstacle := _task_obstacle(agent, name):
            raise ValueError(f"{name} cannot be searched: {obstacle}")
        dimensions[name] = dimension_of(declared(settings)[name], entries[name], read, getattr(settings, name))
    for name in wanted:
        _require_use(settings, name, dimensions)
    dimensions = dict(sorted(dimensions.items()))  # So that the order of a table's lines does not change a study.
    return Space(dimensions, {name: getattr(settings, name) for name in dimensions})
