"""fastrl record."""

from pathlib import Path
from typing import Any

import click

from fastrl.cli.options import deterministic_option, env_option, env_options, max_episode_steps_option
from fastrl.cli.paths import ANY_PATH, EXISTING_PATH, shown
from fastrl.cli.saved_policies import CHOICES, code_option, saved_policy, task_option
from fastrl.rollouts.recording import record_demonstrations
from fastrl.storage.checkpoints import checkpoint_file


@click.command()
@click.argument("path", type=EXISTING_PATH)
@click.option(
    "--out",
    type=ANY_PATH,
    help="A new file.  [default: demonstrations.h5 in the run folder, or PATH-demonstrations.h5]",
)
@click.option("--overwrite", is_flag=True, help="Replace that file if it exists.")
@click.option("--episodes", type=int, default=100, show_default=True)
@click.option("--seed", type=int, default=0, show_default=True)
@deterministic_option
@max_episode_steps_option
@task_option
@code_option
@env_option
@env_options
def record(path: Path, out: Path | None, overwrite: bool, **options: Any) -> None:
    """Write demonstrations by the policy of a run folder or file."""
    out = out or (path / "demonstrations.h5" if path.is_dir() else path.with_name(f"{path.stem}-demonstrations.h5"))
    if out.is_dir():
        raise ValueError(f"--out must name a file, but {shown(out)} is a folder")
    if out.exists() and out.samefile(checkpoint_file(path)):
        raise ValueError(f"--out must not be the policy's own file {shown(out)}")
    if out.exists() and not overwrite:
        raise ValueError(f"{shown(out)} exists; give another --out, or --overwrite")
    policy, arguments = saved_policy(path, **{name: options.pop(name) for name in CHOICES})
    demonstrations = record_demonstrations(policy, **arguments, **options)
    demonstrations.save(out)
    click.echo(f"saved {shown(out)}: {demonstrations}")
