"""From an agent's arguments to its settings, with a warning for whatever would do nothing."""

import warnings
from collections.abc import Collection, Mapping

from gymnasium import Space

import fastrl
from fastrl._base import checks
from fastrl._base.treefile import Tree
from fastrl.envs.registry import is_minigrid
from fastrl.envs.source import EnvSource
from fastrl.policies.images import side_asked_for
from fastrl.training.defaults import PLAIN, rollout_steps_for
from fastrl.training.fields import Change, declared
from fastrl.training.settings import RunSettings, presets_of

_BESIDE_SETTINGS = ("env_kwargs", "engine", "workers", "cluster", "preset")
# The name of the preset for every Atari game, and the network of the algorithms that have none.
_ATARI = "atari"
_ATARI_NETWORK = {"convolutions": "nature", "hidden": (512,), "activation": "relu", "normalize_observations": False}
# Likewise for MiniGrid. Its views are declared as pixels up to 255, but hold codes up to 10.
_MINIGRID = "minigrid"
_MINIGRID_SCALE = {"image_scale": 10.0}


class StoredCount(int):
    """A num_envs that gives way to an environment object of another size."""


def owners_of(name: str) -> list[str]:
    """The algorithms that have that setting."""
    classes = {public: getattr(getattr(fastrl, public), "settings_class", None) for public in dir(fastrl)}
    return [public for public, settings_class in classes.items() if settings_class and name in declared(settings_class)]


def require_known(algorithm: str, settings_class: type, names: Collection[str]) -> None:
    known = declared(settings_class)
    for name in sorted(set(names) - known.keys()):
        owners = owners_of(name)
        hint = f"it belongs to {', '.join(owners)}" if owners else checks.suggestion(name, [*known, *_BESIDE_SETTINGS])
        raise TypeError(f"{algorithm} has no setting {name!r}; {hint}")


def require_changeable(settings: RunSettings, changes: Mapping[str, object], soonest: Change) -> None:
    """A group of settings may have a `check_change(changes)`, which refuses what its fields alone would allow."""
    fields = declared(settings)
    for name, value in changes.items():
        change = fields[name].metadata["change"]
        if change >= soonest or fields[name].metadata["check"](name, value) == getattr(settings, name):
            continue
        if change == Change.ON_LOAD:
            raise ValueError(f"{name} cannot change in a living agent; save it, and use fastrl.load(path, {name}=...)")
        raise ValueError(f"{name} is fixed once a run has begun; start a new one, perhaps with initial_policy=")
    for group in type(settings).__mro__:
        if check_change := vars(group).get("check_change"):
            check_change(settings, changes)


def choose_observations(source: EnvSource, engine: str, trained_on: Space | None, given: Tree) -> None:
    """They follow a policy that was `trained_on` some. For a new one, an Atari game gets its standard preprocessing."""
    prepares_images = given.get("image_size") is not None or given.get("frame_stack", 1) != 1
    if trained_on is not None or (engine == "auto" and not prepares_images):
        source.preprocess_atari(trained_on)
    source.part_order = trained_on


def is_plain(preset: object) -> bool:
    return isinstance(preset, str) and preset == PLAIN


def chosen_preset(algorithm: str, preset: object, source: EnvSource, given: Tree) -> tuple[str | None, Tree]:
    """Its name and its settings. `preset` is the name, or whether to take that of the environment's id.

    One that is named ID/SWITCH goes first where that setting is `given` as True.
    """
    if is_plain(preset) or not (isinstance(preset, str) or checks.boolean("preset, unless it is a name,", preset)):
        return None, {}
    presets = presets_of(algorithm)
    if isinstance(preset, str):
        if not presets:
            raise ValueError(f"preset is {preset!r:.80}, but {algorithm} has none")
        return preset, presets[checks.choice("preset", preset, presets)]
    if source.engine == _ATARI and _ATARI in presets:  # No env_kwargs make the defaults suit a game better.
        game = source.id if source.id in presets else _ATARI
        return game, presets[game]
    variants = [f"{source.id}/{name}" for name, value in given.items() if value is True]
    name = next((each for each in (*variants, *_preset_names(source)) if each in presets), None)
    return (None, {}) if name is None or source.kwargs else (name, presets[name])


def _preset_names(source: EnvSource) -> list[str | None]:
    return [source.id, _MINIGRID] if is_minigrid(source.id) else [source.id]


def warn_of_dropped_preset(algorithm: str, preset: object, source: EnvSource) -> None:
    if not preset or isinstance(preset, str) or not source.kwargs or source.engine == _ATARI:
        return
    if name := next((each for each in _preset_names(source) if each in presets_of(algorithm)), None):
        warnings.warn(
            f"env_kwargs change the task, so the preset of {source.id} is not applied; ask for it with"
            f" preset={name!r} (--preset-name {name}), or pass preset=False (--no-preset)",
            stacklevel=3,
        )


def _sees_images(given: Tree) -> bool:
    shaping = (
        given.get("convolutions"),
        given.get("image_size"),
        given.get("frame_stack", 1),
        given.get("join_after", 0),
    )
    choosing = (given.get(name) is not None for name in ("network", "image_keys", "channel_axis"))
    return side_asked_for(*shaping) is not None or any(choosing)


def with_suitable_network(settings_class: type[RunSettings], usual: Tree, given: Tree, source: EnvSource) -> Tree:
    """An Atari game gets convolutions, also without a preset. A network of the user's own replaces any."""
    if source.engine == _ATARI and "convolutions" in declared(settings_class):
        usual = _ATARI_NETWORK | usual
    if is_minigrid(source.id) and _sees_images(given) and "image_scale" in declared(settings_class):
        usual = _MINIGRID_SCALE | usual
    return usual | {"convolutions": None} if given.get("network") and "convolutions" in usual else usual


def fitted_to_envs(settings_class: type[RunSettings], given: Tree, source: EnvSource) -> Tree:
    """Defaults for an environment object, which fixes num_envs: an iteration keeps about its usual size."""
    num_envs = source.fixed_num_envs
    if num_envs is None or "num_envs" in given:
        return {}
    defaults = vars(settings_class())
    if "rollout_steps" not in defaults:
        return {"num_envs": num_envs}
    iteration_steps = defaults["rollout_steps"] * defaults["num_envs"]
    return {"num_envs": num_envs, "rollout_steps": rollout_steps_for(iteration_steps, num_envs)}


def wishes_among(settings: RunSettings, given: Collection[str], usual: Mapping[str, object]) -> set[str]:
    """The given settings that somebody chose. `usual` has any values that replace the defaults.

    A checkpoint, a run's config or `vars(agent.settings)` gives every setting, so there the usual values say nothing.
    """
    fields = declared(settings)
    is_record = declared(RunSettings).keys() <= {*given, "seed"}  # The config of a tuning's winner has no seed.
    wishes = set()
    for name in given:
        value = getattr(settings, name)
        usual_value = usual.get(name, fields[name].default)
        is_unset = value is None or value is False
        if value != usual_value or not (is_record or is_unset):
            wishes.add(name)
    return wishes


def warn_of_idle(settings: RunSettings, wishes: Collection[str], stacklevel: int) -> None:
    """The settings may have a `switched_off()`, which gives for some of them the switch that makes them idle."""
    switched_off: dict[str, str] = getattr(settings, "switched_off", dict)()
    for name, field in declared(settings).items():
        need = field.metadata["needs"]
        if name in wishes and name in switched_off:
            warnings.warn(f"{name} does nothing with {switched_off[name]}", stacklevel=stacklevel + 1)
        elif name in wishes and need and not need.is_met(settings):
            warnings.warn(f"{name} does nothing without {need.what}", stacklevel=stacklevel + 1)


def delaying_updates(settings: RunSettings) -> set[str]:
    """A run that ends before this setting's step learns nothing, which its user must hear of whoever chose it."""
    switched_off: dict[str, str] = getattr(settings, "switched_off", dict)()
    return ({"learning_starts"} & declared(settings).keys()) - switched_off.keys()


def beyond_the_run(settings: RunSettings, wishes: Collection[str], steps: int) -> list[str]:
    """The settings that name a step which a run of that length does not reach."""
    steps_named = [name for name, field in declared(settings).items() if field.metadata["is_step"] and name in wishes]
    return [name for name in steps_named if (getattr(settings, name) or 0) > steps]
