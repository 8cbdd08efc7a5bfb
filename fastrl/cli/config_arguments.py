"""From a config file, and what was typed beside it, to the arguments of an agent."""

import warnings
from pathlib import Path

import click

from fastrl._base.errors import FileFormatError
from fastrl.algorithms.catalog import ALGORITHMS, KNOWN
from fastrl.cli.imports import algorithm_named
from fastrl.cli.options import Arguments, SettingType
from fastrl.runs.config import Config, config_file, read_config
from fastrl.storage.environments import merged
from fastrl.training.fields import Field, declared


def setting_value(field: Field, value: object) -> object:
    """A file's value, read as the setting's flag would be, and checked."""
    try:
        converted = SettingType(field.type).convert(value, None, None)
    except click.BadParameter as error:
        raise ValueError(f"{field.name}: {error.message}") from None
    field.metadata["check"](field.name, converted)
    return converted


def checked_config(path: Path, algorithm: str | None = None) -> Config:
    """With every setting known to its algorithm, and read as its flag would be."""
    if (named := read_config(path).algorithm) is not None:
        try:
            algorithm_named(named)
        except ValueError as error:
            raise FileFormatError(f"cannot read {config_file(path)}: {error}") from None
    fields = {name: declared(each.settings_class) for name, each in KNOWN.items()}
    config = read_config(path, fields, algorithm)
    for name, value in config.settings.items():
        try:
            config.settings[name] = setting_value(fields[str(config.algorithm)][name], value)
        except (ValueError, TypeError) as error:
            raise FileFormatError(f"cannot read {config_file(path)}: {error}") from None
    return config


def agent_arguments(config: Config, typed: Arguments, env_flag: str = "") -> Arguments:
    """What was typed wins. Whatever would import a module must be typed."""
    for name in config.not_stored:
        if name not in typed:
            raise ValueError(
                f"the run's {name[:80]} could not be stored in its config; give it on the command line,"
                " or take it out of not_stored to do without"
            )
    if "env" not in typed and config.env is None:
        raise ValueError("ENV is missing: give an environment id such as CartPole-v1, or a --config that has one")
    if "env" not in typed and ":" in str(config.env):
        raise ValueError(
            f"the config's env {config.env!r:.200} would import a module, which no file may do;"
            f" to allow it, add to the command: {env_flag}{config.env!r:.200}"
        )
    if config.search:
        warnings.warn("the config's [search] table does nothing here; it is for `fastrl tune`", stacklevel=2)
    if config.subclass:
        parent = KNOWN[str(config.algorithm)].__name__
        if config.algorithm in ALGORITHMS or config.subclass != parent:
            warnings.warn(f"the config is of the subclass {config.subclass!r:.80}, but trains {parent}", stacklevel=2)
    stored = {name: getattr(config, name) for name in ("env", "env_kwargs", "engine", "workers", "preset")}
    if config.env and typed.get("env", config.env).rpartition(":")[2] != config.env.rpartition(":")[2]:
        stored |= {"env_kwargs": None, "engine": None}  # They belong to the other id.
    if "env_kwargs" in typed:
        typed = typed | {"env_kwargs": merged(stored["env_kwargs"], typed["env_kwargs"])}
    return {name: value for name, value in stored.items() if value is not None} | config.settings | typed
