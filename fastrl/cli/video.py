"""fastrl video."""

from pathlib import Path
from typing import Any

import click
import gymnasium

from fastrl._base.extras import how_to_install
from fastrl.cli.options import deterministic_option, env_kwargs_option, env_option, max_episode_steps_option
from fastrl.cli.saved_policies import saved_policies, task_option
from fastrl.envs.source import EnvSource
from fastrl.rollouts.single import rollout
from fastrl.runs.display import require_opengl, without_display
from fastrl.runs.video import check_video_path, video_writer

DEFAULT_FPS = 30
# For an environment without a time limit, which a good policy may never leave.
ENDLESS_EPISODE_STEPS = 1000


def _drawable(env: str, env_kwargs: dict[str, Any] | None) -> EnvSource:
    kwargs = {key: value for key, value in (env_kwargs or {}).items() if key != "render_mode"}
    return EnvSource(env, kwargs, "gymnasium")


@click.command()
@click.argument("path", type=click.Path(exists=True, path_type=Path))
@click.option("--out", type=Path, help="A .gif or .mp4 file.  [default: video.gif in the run folder, or PATH.gif]")
@click.option("--episodes", type=click.IntRange(1), default=1, show_default=True)
@click.option("--seed", type=int, default=0, show_default=True, help="That of the first episode; the others count up.")
@deterministic_option
@max_episode_steps_option
@click.option("--fps", type=float, help="Steps shown in a second.  [default: the environment's own pace]")
@task_option
@env_option
@env_kwargs_option
def video(
    path: Path,
    out: Path | None,
    episodes: int,
    seed: int,
    deterministic: bool,
    max_episode_steps: int | None,
    fps: float | None,
    **choices: Any,
) -> None:
    """Film the policy of a run folder or file. Needs no display."""
    out = out or (path / "video.gif" if path.is_dir() else path.with_suffix(".gif"))
    check_video_path(out)
    with without_display():
        (policy, arguments), *others = saved_policies(path, **choices).values()
        if others:
            raise ValueError(f"{path} has {len(others) + 1} tasks; choose one with --task, counted from 0")
        with _drawable(arguments["env"], arguments["env_kwargs"]).single(rendered=True) as env:
            if hasattr(env.unwrapped, "mujoco_renderer"):
                require_opengl()
            if max_episode_steps is None and not (env.spec and env.spec.max_episode_steps):
                max_episode_steps = ENDLESS_EPISODE_STEPS
            options: dict[str, Any] = {"deterministic": deterministic, "max_episode_steps": max_episode_steps}
            try:
                with video_writer(out, env.metadata.get("render_fps") or DEFAULT_FPS if fps is None else fps) as add:
                    for number in range(episodes):
                        episode = rollout(policy, env, seed=seed + number, render=add, **options)
                        click.echo(f"return {episode.rewards.sum(dtype=float):.1f} in {len(episode)} steps")
            except gymnasium.error.DependencyNotInstalled as error:
                raise ValueError(f"{error}. The video extra has pygame: {how_to_install('video')}") from None
    click.echo(f"saved {out}")
