"""Command-line options, derived from the settings dataclasses."""

import ast
import contextlib
import dataclasses
import json
import types
import typing
from typing import Any

import click

from fastrl.algorithms.core.settings import arguments_of
from fastrl.envs.source import ENGINES


def _whole_number(text: str) -> int:
    with contextlib.suppress(ValueError):
        return int(text)
    if not float(text).is_integer():  # Such as 1e6.
        raise ValueError(text)
    return int(float(text))


class SettingType(click.ParamType):
    """Reads text as the first type in an annotation that fits."""

    def __init__(self, annotation: Any) -> None:
        self.kinds = typing.get_args(annotation) if isinstance(annotation, types.UnionType) else (annotation,)
        names = {int: "integer", float: "number", tuple: "list"}
        self.name = names.get(typing.get_origin(self.kinds[0]) or self.kinds[0], "text")

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not isinstance(value, str):
            return value
        if value.lower() == "none" and types.NoneType in self.kinds:
            return None
        for kind in self.kinds:
            with contextlib.suppress(ValueError):
                if typing.get_origin(kind) is tuple:
                    read = _whole_number if typing.get_args(kind)[0] is int else str.strip
                    return tuple(read(part) for part in value.strip("()[]").split(",") if part.strip())
                if kind in (int, float, str):
                    return _whole_number(value) if kind is int else kind(value)
        expected = {"integer": "a whole number", "list": "a list such as 64,64"}.get(self.name, "a number")
        self.fail(f"expected {expected}, got {value!r}", param, ctx)


def _setting_option(field: dataclasses.Field[Any]) -> click.Option:
    flag, default = field.name.replace("_", "-"), field.default
    shown = (",".join(map(str, default)) or "none") if isinstance(default, tuple) else str(default).lower()
    about = f"{field.metadata['help']}  [default: {shown}]"
    if field.type is bool:
        return click.Option([f"--{flag}/--no-{flag}"], default=None, help=about)
    return click.Option([f"--{flag}"], type=SettingType(field.type), help=about)


def setting_options(settings_class: Any) -> list[click.Option]:
    return [_setting_option(field) for field in arguments_of(settings_class)]


def typed_values(context: click.Context, values: dict[str, Any]) -> dict[str, Any]:
    """Those that the user gave, so that presets apply to the rest."""
    typed = click.core.ParameterSource.COMMANDLINE
    return {name: value for name, value in values.items() if context.get_parameter_source(name) is typed}


def _read_env_kwargs(_: click.Context, __: click.Parameter, text: str | None) -> dict[str, Any] | None:
    if text is None:
        return None
    for read in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if isinstance(value := read(text), dict):
                return value
    raise click.BadParameter(f"""expected a JSON object such as '{{"g": 9.81}}', got {text!r}""")


def env_options(command: Any) -> Any:
    for option in (
        click.option("--workers", type=int, help="Processes for an environment that is not compiled."),
        click.option("--engine", metavar="|".join(ENGINES), help="gymnasium forces the original environment."),
        click.option("--env-kwargs", metavar="JSON", callback=_read_env_kwargs, help="The environment's arguments."),
    ):
        command = option(command)
    return command
