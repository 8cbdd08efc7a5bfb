"""The commands by name, and `fastrl list`."""

import textwrap

import click

import fastrl
from fastrl._base.extras import how_to_install
from fastrl.algorithms.catalog import KNOWN
from fastrl.cli.compare import compare
from fastrl.cli.episodes import episodes
from fastrl.cli.evaluate import evaluate_command
from fastrl.cli.export import export
from fastrl.cli.imports import import_modules, import_option
from fastrl.cli.options import NamedCommands
from fastrl.cli.plot import plot
from fastrl.cli.record import record
from fastrl.cli.resume import add_setting_flags, resume
from fastrl.cli.train import add_algorithms, train
from fastrl.cli.tune import tune
from fastrl.cli.video import video
from fastrl.envs.registry import compiled_ids
from fastrl.envs.several_agents import installed_games
from fastrl.training.settings import presets_of


@click.group(
    cls=NamedCommands,
    commands=[train, resume, tune, evaluate_command, compare, plot, episodes, video, record, export],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(fastrl.__version__)
@import_option
def commands(modules: tuple[str, ...]) -> None:
    """Fast, trustworthy reinforcement learning on a CPU."""
    import_modules(modules)
    add_algorithms()
    add_setting_flags()


@commands.command("list")
def list_command() -> None:
    """Show the algorithms, their presets and the compiled environments."""
    click.echo("Algorithms and their presets (an environment's own applies by itself; --preset-name takes any):")
    for name in KNOWN:
        click.echo(f"  {name:9} {', '.join(presets_of(name))}".rstrip())
    click.echo("Compiled environments (any other Gymnasium id runs in Python):")
    for env_id in compiled_ids():
        click.echo(f"  {env_id}")
    click.echo("PettingZoo's environments, for ippo, mappo and selfplay:")
    for line in textwrap.wrap(", ".join(installed_games()), 110, break_on_hyphens=False):
        click.echo(f"  {line}")
    if not installed_games():
        click.echo(f"  none; {how_to_install('pettingzoo')}")
