"""fastrl video."""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click
import gymnasium
import numpy as np
from tqdm import tqdm

from fastrl._base import checks
from fastrl._base.extras import how_to_install
from fastrl._base.values import shown_return
from fastrl.cli.options import Arguments, deterministic_option, env_kwargs_option, env_option, max_episode_steps_option
from fastrl.cli.paths import ANY_PATH, EXISTING_PATH, shown
from fastrl.cli.saved_policies import code_option, opponent_option, saved_policy, task_option
from fastrl.envs.games.source import GameSource
from fastrl.envs.source import EnvSource
from fastrl.envs.spaces import Options
from fastrl.policies.policy import Policy
from fastrl.policies.team import TeamPolicy
from fastrl.rollouts.games.evaluation import Contest, evaluate_games, source_class_for
from fastrl.rollouts.scores import MatchEvaluation
from fastrl.rollouts.single import rollout
from fastrl.runs.display import Thinned, every, prepare_mujoco, without_display
from fastrl.runs.video import MAX_FRAME_RATE, check_video_path, video_writer

DEFAULT_FPS = 30
# For an environment without a time limit, which a good policy may never leave.
MAX_FILMED_STEPS = 1000
Show = Callable[[np.ndarray], object]


@contextlib.contextmanager
def _drawing(policy: Policy, env_id: str, env_kwargs: Options) -> Iterator[Any]:
    source_class = source_class_for(policy, None) if isinstance(policy, TeamPolicy) else EnvSource
    source = source_class(
        env_id, {key: value for key, value in env_kwargs.items() if key != "render_mode"}, "gymnasium"
    )
    source.preprocess_atari(policy.observation_space)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*not in the possible render_modes")
            with source.single(rendered=True) as env:
                yield env
    except gymnasium.error.DependencyNotInstalled as error:
        raise ValueError(f"{error}. The video extra has pygame: {how_to_install('video')}") from None
    except (TypeError, NotImplementedError) as error:
        if isinstance(error, TypeError) and "'render_mode'" not in str(error):
            raise
        raise ValueError(f"{source.name} cannot draw: it needs render_mode='rgb_array' and a render() method") from None


def _film_episode(policy: Policy, env: gymnasium.Env, stride: int, show: Show, **options: Any) -> str:
    episode = rollout(policy, Thinned(env, stride), render=show, **options)
    return f"return {shown_return(episode.rewards.sum(dtype=float))} in {len(episode)} steps"


def _film_game(policy: Policy, env: Any, stride: int, show: Show, **options: Any) -> str:
    wanted = every(stride)

    def watch() -> None:
        if next(wanted) and (frame := env.render()) is not None:
            show(np.array(frame))

    result = evaluate_games(policy, GameSource(env), Contest(1, first_seat=options["seed"], **options), watch=watch)
    seat = f" as {result.seats[0]}" if isinstance(result, MatchEvaluation) else ""
    return f"return {shown_return(result.mean)}{seat} in {result.lengths[0]} steps"


def _film(policy: Policy, env: Any, out: Path, seeds: range, fps: float | None, **options: Any) -> None:
    own_pace = getattr(env, "metadata", {}).get("render_fps")
    pace = checks.real("fps", (own_pace or DEFAULT_FPS) if fps is None else fps, 0.1, 10_000)
    stride = math.ceil(pace / MAX_FRAME_RATE)
    is_game = isinstance(policy, TeamPolicy)
    if options["max_episode_steps"] is None and (is_game or not (env.spec and env.spec.max_episode_steps)):
        options["max_episode_steps"] = MAX_FILMED_STEPS
    if not is_game:
        prepare_mujoco(env)
    play = _film_game if is_game else _film_episode
    with video_writer(out, pace / stride) as add, tqdm(unit=" frames", disable=None, leave=False) as bar:
        for seed in seeds:
            bar.write(play(policy, env, stride, lambda frame: (add(frame), bar.update()), seed=seed, **options))


@click.command()
@click.argument("path", type=EXISTING_PATH)
@click.option("--out", type=ANY_PATH, help="A .gif or .mp4 file.  [default: video.gif in the run folder, or PATH.gif]")
@click.option("--episodes", type=click.IntRange(1), default=1, show_default=True)
@click.option("--seed", type=int, default=0, show_default=True, help="That of the first episode; the others count up.")
@deterministic_option
@max_episode_steps_option
@click.option("--fps", type=float, help="Steps shown in a second.  [default: the environment's own pace]")
@task_option
@code_option
@opponent_option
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
    opponent: str | None,
    **choices: object,
) -> None:
    """Film the policy of a run folder or file. Needs no display.

    Episode k is the one that fastrl.rollout plays with the seed SEED + k. If the environment has no time limit,
    episodes end after 1,000 steps by default. Above 50 steps a second, some steps are skipped. Memory use does not grow
    with the length of the video.

    MuJoCo draws with coarser shadows and no multisampling, for speed. Without a display it uses OSMesa or EGL, or
    whatever MUJOCO_GL names. Choose the size with --env-kwargs '{"width": 320, "height": 240}'.
    """
    out = out or (path / "video.gif" if path.is_dir() else path.with_suffix(".gif"))
    check_video_path(out)
    with without_display():
        policy, arguments = saved_policy(path, **choices)
        options: Arguments = {"deterministic": deterministic, "max_episode_steps": max_episode_steps}
        if isinstance(policy, TeamPolicy):
            options["opponent"] = opponent
        elif opponent is not None:
            raise ValueError("--opponent is for the policies of IPPO, MAPPO and SelfPlay")
        with _drawing(policy, arguments["env"], arguments["env_kwargs"] or {}) as env:
            _film(policy, env, out, range(seed, seed + episodes), fps, **options)
    click.echo(f"saved {shown(out)}")
