"""What `train` and `tune` share: a command for each algorithm, which takes a config file and a preset."""

import inspect

import click

from fastrl._base.paths import full_path
from fastrl.cli.config_arguments import checked_config
from fastrl.cli.imports import algorithm_named
from fastrl.cli.options import Arguments, NamedCommands, typed_values
from fastrl.training.arguments import owners_of

preset_option = click.option(
    "--preset/--no-preset", help="Use the id's tuned settings, if it has any.  [default: true]"
)
preset_name_option = click.option(
    "--preset-name",
    metavar="NAME",
    help="Use that preset, whatever the environment. 'plain' keeps to the defaults listed here, which otherwise adapt"
    " to the task and to --total-steps.",
)


def summary_of(algorithm: type) -> str:
    """The first paragraph of its docstring. The rest is for the API reference."""
    return inspect.cleandoc(algorithm.__doc__ or "").partition("\n\n")[0]


class AlgorithmCommands(NamedCommands):
    noun = "algorithm"

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """A config file can name the algorithm, whose command then reads the rest."""
        if args and args[0].lower() not in self.commands:
            words = [word for arg in args for word in (arg.split("=", 1) if arg.startswith("--config=") else [arg])]
            if words[-1] == "--config" or (args[0].lower().endswith(".toml") and "--config" not in words):
                raise ValueError(f"to {self.name} from a file, write: fastrl {self.name} --config FILE")
            if "--config" in words:
                config = checked_config(full_path(words[words.index("--config") + 1]))
                args = [str(config.algorithm), *args]
            elif not args[0].startswith("-") and not ctx.resilient_parsing:
                algorithm_named(args[0].lower())
        return super().parse_args(ctx, args)


class AlgorithmCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        has_switch = "--preset" in args  # Parsing empties the list.
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            setting = error.option_name.removeprefix("--").removeprefix("no-").replace("-", "_")
            owners = [owner.lower() for owner in owners_of(setting)]
            if owners and self.name not in owners:  # Otherwise it is only misspelt.
                commands = ", ".join(owners)
                raise ValueError(f"{self.name} has no option {error.option_name}; it belongs to {commands}") from None
            raise
        except click.UsageError as error:
            if has_switch and "extra argument" in error.message:
                raise click.UsageError(f"{error.message}; to name a preset, write --preset-name NAME", ctx) from None
            raise


def typed_arguments(context: click.Context, values: Arguments) -> Arguments:
    """The agent's arguments that the user gave as flags."""
    typed = typed_values(context, values)
    if "preset_name" in typed:
        if typed.get("preset") is False:
            raise ValueError("give either --no-preset or --preset-name")
        typed["preset"] = typed.pop("preset_name")
    return typed
