"""Command-line options, derived from the settings dataclasses."""

import contextlib
import dataclasses
import json
import reprlib
import types
import typing
from collections.abc import Callable
from typing import Any, TypeVar

import click

from fastrl._base import checks
from fastrl.cli.imports import imported
from fastrl.envs.source import ENGINES
from fastrl.envs.spaces import Options
from fastrl.runs.config import parse_env_kwargs
from fastrl.training.fields import fields_of
from fastrl.training.own_code import CODE_SETTINGS

# Keyword arguments by name, as flags and config files give them.
Arguments = dict[str, Any]
_Command = TypeVar("_Command", bound=Callable[..., None])


class NamedCommands(click.Group):
    """Takes its commands in any case, and suggests the nearest to an unknown one."""

    noun = "command"

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if not args[0].startswith("-") and not ctx.resilient_parsing:
            args = [checks.choice(self.noun, args[0].lower(), self.commands), *args[1:]]
        return super().resolve_command(ctx, args)


def _whole_number(text: str) -> int:
    with contextlib.suppress(ValueError):
        return int(text)
    if not float(text).is_integer():  # Such as 1e6.
        raise ValueError(text)
    return int(float(text))


def _whole_if_possible(value: object) -> object:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _list_from(text: str, item: type) -> tuple[object, ...]:
    with contextlib.suppress(ValueError, RecursionError):
        if item is not int and isinstance(items := json.loads(text), list | dict):
            return tuple(items) if isinstance(items, list) else (items,)
    if "{" in text:  # Not to be cut at its commas.
        raise ValueError(text)
    read = _whole_number if item is int else str.strip
    return tuple(read(part) for part in text.strip("()[]").split(",") if part.strip())


class SettingType(click.ParamType):
    """Reads a flag's text, or a config file's value, as the first type in an annotation that fits."""

    def __init__(self, annotation: object) -> None:
        is_union = typing.get_origin(annotation) in (types.UnionType, typing.Union)
        self.kinds: tuple[Any, ...] = typing.get_args(annotation) if is_union else (annotation or types.NoneType,)
        names = {int: "integer", float: "number", tuple: "list", bool: "boolean"}
        self.name = names.get(typing.get_origin(self.kinds[0]) or self.kinds[0], "text")

    def _from_toml(self, value: object) -> object:
        """People write 1e6 for a count, and 64 for a list of one."""
        if self.name == "list" and typing.get_args(self.kinds[0])[0] is int:
            return tuple(map(_whole_if_possible, value if isinstance(value, list | tuple) else [value]))
        if self.name == "list" and isinstance(value, list | dict):
            return tuple(value) if isinstance(value, list) else (value,)
        return _whole_if_possible(value) if self.name == "integer" else value

    def convert(self, value: object, param: click.Parameter | None, ctx: click.Context | None) -> object:
        if not isinstance(value, str):
            return self._from_toml(value)
        if value.lower() == "none" and types.NoneType in self.kinds:
            return None
        for kind in self.kinds:
            with contextlib.suppress(ValueError):
                if typing.get_origin(kind) is tuple:
                    return _list_from(value, typing.get_args(kind)[0])
                if kind is bool and value.lower() in ("true", "false"):
                    return value.lower() == "true"
                if kind in (int, float, str):
                    return _whole_number(value) if kind is int else kind(value)
        if typing.get_origin(self.kinds[0]) is Callable:
            return value  # Its setting's own check says that only a flag can name code.
        self.fail(f"expected {self._expected()}, got {reprlib.repr(value)}", param, ctx)

    def _expected(self) -> str:
        if self.name == "list":
            return "a list such as 64,64" if typing.get_args(self.kinds[0])[0] is int else "a list as a,b or as JSON"
        return {"integer": "a whole number", "boolean": "true or false"}.get(self.name, "a number")


class _CodeType(click.ParamType):
    """Imports what the user has typed. No file's text may come here."""

    name = "module:name"

    def convert(self, value: object, param: click.Parameter | None, ctx: click.Context | None) -> object:
        module, _, attribute = str(value).partition(":")
        if not all(word.isidentifier() for word in (*module.split("."), attribute)) or module.endswith(".py"):
            self.fail(f"expected MODULE:NAME, such as nets:residual for nets.py; got {reprlib.repr(value)}", param, ctx)
        if (found := imported(module)) is None:
            self.fail(f"there is no module {module!r} in this folder or among the installed ones", param, ctx)
        members = vars(found)
        if attribute not in members:
            self.fail(f"{module} has no {attribute!r}; {checks.suggestion(attribute, members)}", param, ctx)
        return members[attribute]


def flag_type(field: dataclasses.Field[object]) -> click.ParamType:
    return _CodeType() if field.name in CODE_SETTINGS else SettingType(field.type)


def _setting_option(field: dataclasses.Field[object]) -> click.Option:
    flag = field.name.replace("_", "-")
    default = field.default
    shown = (",".join(map(str, default)) or '""') if isinstance(default, tuple) else str(default).lower()
    about = f"{field.metadata['help']}  [default: {shown}]"
    if field.type is bool:
        return click.Option([f"--{flag}/--no-{flag}"], default=None, help=about)
    return click.Option([f"--{flag}"], type=flag_type(field), help=about)


def setting_options(settings_class: type) -> list[click.Option]:
    return [_setting_option(field) for field in fields_of(settings_class)]


def typed_values(context: click.Context, values: Arguments) -> Arguments:
    """Those that the user gave, so that presets apply to the rest."""
    typed = click.core.ParameterSource.COMMANDLINE
    return {name: value for name, value in values.items() if context.get_parameter_source(name) is typed}


def _read_env_kwargs(_: click.Context, __: click.Parameter, text: str | None) -> Options | None:
    try:
        return None if text is None else parse_env_kwargs(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


quiet_option = click.option("--quiet", is_flag=True, help="Show no progress.")
env_option = click.option("--env", metavar="ID", help="The environment, where the file cannot name it.")
env_kwargs_option = click.option(
    "--env-kwargs", metavar="JSON", callback=_read_env_kwargs, help="The environment's arguments."
)
cluster_option = click.option(
    "--cluster",
    metavar="local|auto|HOST:PORT",
    help="Use Ray for several seeds, or for the environments of ES and the on-policy algorithms.",
)
jobs_option = click.option(
    "--jobs", type=click.IntRange(1), help="The most seeds to train at once.  [default: as many as the cores hold]"
)
deterministic_option = click.option(
    "--deterministic/--stochastic", default=True, help="Take the likeliest actions (the default), or sample."
)
max_episode_steps_option = click.option("--max-episode-steps", type=int, help="Cut episodes at this length.")


def env_options(command: _Command) -> _Command:
    for option in (
        click.option("--workers", type=int, help="Processes for an environment that is not compiled."),
        click.option("--engine", metavar="|".join(ENGINES), help="gymnasium forces the original environment."),
        env_kwargs_option,
    ):
        command = option(command)
    return command
