"""Atari games with the standard preprocessing, which ale-py's vector environment does on threads of its own.

An observation is (4, 84, 84) bytes by default, and an episode's first stack is padded with zeros. The rewards of the
frames in a step are summed. FIRE replaces the first action after a lost life, because a policy that has not learned to
serve would stand still until the time limit.
"""

import dataclasses
import functools
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode

from fastrl._base import checks
from fastrl._base.extras import import_extra
from fastrl.envs.spaces import Action, ActionCodec, Info, Options
from fastrl.envs.steppers import Step, Stepper

_ENTRY_POINT = "ale_py.env:AtariEnv"
_MAX_STACK = 64  # A screen has more rows than this.
_STANDARD_FRAMESKIP = 4
_FRAMES_PER_SECOND = 60
_FIRE = 1  # Its index in every game that has it.
_CONTINUOUS_FIRE = (0, 0, 1)
_LARGEST_INT32 = 2**31 - 1
_share = functools.partial(checks.real, minimum=0, maximum=1)
# The arguments of ale-py's vector environment that env_kwargs may give. Its C++ trusts their values.
_CHECKS: dict[str, Callable[[str, Any], object]] = {
    "frameskip": functools.partial(checks.integer, minimum=1, maximum=1000),
    "stack_num": functools.partial(checks.integer, minimum=1, maximum=_MAX_STACK),
    "img_height": functools.partial(checks.integer, minimum=1, maximum=1024),
    "img_width": functools.partial(checks.integer, minimum=1, maximum=1024),
    "noop_max": functools.partial(checks.integer, maximum=10_000),
    "max_num_frames_per_episode": functools.partial(checks.integer, minimum=1, maximum=_LARGEST_INT32),
    "repeat_action_probability": _share,
    "continuous_action_threshold": _share,
    **dict.fromkeys(("grayscale", "maxpool", "use_fire_reset", "full_action_space", "continuous"), checks.boolean),
}
# Those that fastrl carries out itself.
_SWITCHES = {"reward_clipping": True, "episodic_life": False, "fire_after_lost_life": True}
# Those of a single game that the vector environment lacks.
_ONLY_RAW = ("mode", "difficulty", "obs_type", "render_mode", "sound_obs")
# The screen as the player sees it.
_SCREEN = {"img_height": 210, "img_width": 160, "grayscale": False, "stack_num": 1}


class NoPreprocessingError(ValueError):
    """The vector environment cannot play this task."""


@dataclasses.dataclass(frozen=True)
class Game:
    """`reward_clipping` and `episodic_life` change only what training learns from, and never a score."""

    id: str
    options: Options  # of the vector environment
    reward_clipping: bool
    episodic_life: bool
    fire_after_lost_life: bool

    @property
    def time_limit(self) -> int:
        return -(-self.options["max_num_frames_per_episode"] // self.options["frameskip"])


class _Games:
    """ale-py's vector environment, which also serves after a lost life."""

    def __init__(self, game: Game, count: int, threads: int, mode: AutoresetMode, **replaced: object) -> None:
        options: Options = game.options | replaced
        pixels = options.get("stack_num", 4) * options.get("img_height", 84) * options.get("img_width", 84)
        checks.fits_in_memory(f"{count:,} Atari games", count * (2**21 + 16 * pixels))
        vector = import_extra("ale_py.vector_env", "atari", "an Atari game").AtariVectorEnv
        # Its own clipping would hide the score, and its own episodic_life restarts the whole game.
        self._envs = vector(
            num_envs=count, num_threads=min(threads, count), autoreset_mode=mode, reward_clipping=False, **options
        )
        self.spaces = self._envs.single_observation_space, self._envs.single_action_space
        has_fire = any(action.name == "FIRE" for action in self._envs.ale.get_action_set())
        self._serves = game.fire_after_lost_life and has_fire
        self._fire = _CONTINUOUS_FIRE if options.get("continuous") else _FIRE
        self.lives = np.zeros(count, np.int32)
        self.lost_life = np.zeros(count, bool)

    def reset(self, seeds: Sequence[int]) -> np.ndarray:
        frames, info = self._envs.reset(seed=np.resize(seeds, len(self.lives)))
        self.lives = info["lives"]
        self.lost_life = np.zeros_like(self.lost_life)
        return frames

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, Info]:
        if self._serves and self.lost_life.any():
            actions = actions.copy()
            actions[self.lost_life] = self._fire
        frames, points, terminated, truncated, info = self._envs.step(actions)
        self.lost_life = (info["lives"] < self.lives) & ~(terminated | truncated)
        self.lives = info["lives"]
        return frames, points, terminated, truncated, info

    def close(self) -> None:
        self._envs.close()


def is_atari(spec: EnvSpec) -> bool:
    return spec.entry_point == _ENTRY_POINT


def is_preprocessed(space: gymnasium.Space) -> bool:
    """Whether it is a stack of frames, as opposed to a game's screen or its memory."""
    return isinstance(space, spaces.Box) and len(space.shape) > 2 and space.shape[0] <= _MAX_STACK


def game_of(spec: EnvSpec | None, env_kwargs: Mapping[str, object]) -> Game:
    if spec is None or not is_atari(spec):
        raise ValueError("engine='atari' needs the id of an Atari game, such as 'ALE/Pong-v5'")
    # An id without a frame skip is one that leaves it to the preprocessing.
    skip = {"frameskip": _STANDARD_FRAMESKIP} if spec.kwargs.get("frameskip", 1) == 1 else {}
    given = {**spec.kwargs, **skip, **env_kwargs}
    if given.get("max_num_frames_per_episode") is None:
        given["max_num_frames_per_episode"] = _LARGEST_INT32
    given.pop("disable_env_checker", None)
    rom = checks.choice("game", given.pop("game"), import_extra("ale_py.roms", "atari", spec.id).get_all_rom_ids())
    switches = {name: checks.boolean(name, given.pop(name, default)) for name, default in _SWITCHES.items()}
    steps = given.pop("max_episode_steps", spec.max_episode_steps)
    for name, value in given.items():
        checks.choice("key in env_kwargs", name, (*_CHECKS, *_SWITCHES, *_ONLY_RAW))
        if name in _ONLY_RAW or (name == "frameskip" and isinstance(value, tuple | list)):
            raise NoPreprocessingError(f"{spec.id} cannot be preprocessed with {name}={reprlib.repr(value)}")
    if spec.additional_wrappers:
        raise NoPreprocessingError(f"{spec.id} cannot be preprocessed, since it has wrappers of its own")
    options: Options = {name: _CHECKS[name](name, value) for name, value in given.items()}
    if steps not in (None, -1):
        frames = checks.integer("max_episode_steps", steps, 1) * options["frameskip"]
        options["max_num_frames_per_episode"] = min(frames, options["max_num_frames_per_episode"])
    return Game(spec.id, {"game": rom, **options}, **switches)


class AtariStepper(Stepper):
    def __init__(self, game: Game, num_envs: int, info_keys: Sequence[str], threads: int) -> None:
        self._game = game
        self._games = _Games(game, num_envs, threads, AutoresetMode.SAME_STEP)
        super().__init__(num_envs, self._games.spaces, info_keys, game.time_limit)

    def close(self) -> None:
        self._games.close()

    def _reset(self, seeds: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        return self._games.reset(seeds).reshape(self.num_envs, -1), self._open_masks()

    def _step(self, actions: np.ndarray, active: np.ndarray | None, cut: bool) -> Step:
        count = self.num_envs
        frames, points, terminated, truncated, info = self._games.step(self._actions.decode(actions, (count,)))
        ended = terminated | truncated
        observations = successors = frames.reshape(count, -1)
        if ended.any():
            successors = np.where(ended[:, None], info["final_obs"].reshape(count, -1), observations)
        valid = np.ones(count, bool) if active is None else active.copy()
        rewards = np.where(valid, points, 0.0)
        ends = terminated & valid, truncated & valid
        masks = self._open_masks(), self._open_masks()
        return Step(successors, rewards, *ends, valid, observations, self._blank_info(), *masks, self._blank_kept())

    def for_training(self, step: Step) -> Step:
        rewards = np.sign(step.rewards) if self._game.reward_clipping else step.rewards
        terminated = step.terminated | self._games.lost_life if self._game.episodic_life else step.terminated
        return step._replace(rewards=rewards, terminated=terminated)


class SingleGame(gymnasium.Env):
    """One preprocessed game with its raw rewards.

    The vector environment cannot render, so for pictures a second one in colour plays the same seed and actions.
    """

    def __init__(self, game: Game, render_mode: str | None = None) -> None:
        self.render_mode = render_mode
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": _FRAMES_PER_SECOND / game.options["frameskip"]}
        self.spec = EnvSpec(game.id, functools.partial(SingleGame, game), max_episode_steps=game.time_limit)
        self._games = _Games(game, 1, 1, AutoresetMode.NEXT_STEP)
        self._in_colour = _Games(game, 1, 1, AutoresetMode.NEXT_STEP, **_SCREEN) if render_mode else None
        self._screen: np.ndarray | None = None
        self.observation_space, self.action_space = self._games.spaces
        self._actions = ActionCodec(self.action_space)

    def reset(self, *, seed: int | None = None, options: Options | None = None) -> tuple[np.ndarray, Info]:
        super().reset(seed=seed)
        # Both games need one seed, and take only an int32.
        drawn = seed if seed is not None and seed <= _LARGEST_INT32 else int(self.np_random.integers(_LARGEST_INT32))
        if self._in_colour:
            self._screen = self._in_colour.reset([drawn])[0, 0]
        frames = self._games.reset([drawn])
        return frames[0], {"lives": int(self._games.lives[0])}

    def step(self, action: Action) -> tuple[np.ndarray, float, bool, bool, Info]:
        if self._np_random is None:
            raise gymnasium.error.ResetNeeded("call reset before step")
        actions = self._actions.decode(self._actions.encode(action, ()), (1,))
        frames, points, terminated, truncated, info = self._games.step(actions)
        if self._in_colour:
            self._screen = self._in_colour.step(actions)[0][0, 0]
        return frames[0], float(points[0]), bool(terminated[0]), bool(truncated[0]), {"lives": int(info["lives"][0])}

    def render(self) -> Any:
        return self._screen

    def close(self) -> None:
        for envs in filter(None, (self._games, self._in_colour)):
            envs.close()
