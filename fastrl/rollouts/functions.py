"""A user's function in the place of a policy."""

import contextlib
import dataclasses
import inspect
import reprlib
import warnings
from collections.abc import Callable

import numpy as np
from gymnasium import Space, spaces

from fastrl._base import checks
from fastrl.envs.compiled_stepper import CompiledStepper
from fastrl.envs.layout import decoded, row_of
from fastrl.envs.masks import Mask, MaskCodec
from fastrl.envs.results import SUCCESS_KEY
from fastrl.envs.source import EnvSource
from fastrl.envs.spaces import Action, ActionCodec, ActionLeaf, Observation
from fastrl.envs.steppers import Stepper
from fastrl.rollouts.scores import Evaluation, successes_of
from fastrl.rollouts.stepped_engine import ENDLESS_EPISODE_STEPS, reset_seeds

PolicyFunction = Callable[..., Action]
MaskedFunction = Callable[[Observation, Mask], Action]


class Chooser:
    """Asks a function of (observation, mask) for actions, and checks them. Errors call it by `name`."""

    def __init__(
        self, function: MaskedFunction, observation_space: Space, action_space: Space, name: str, remedy: str = ""
    ) -> None:
        """`remedy` follows the complaint about a forbidden action."""
        self._function = function
        self.observation_space = observation_space
        self._actions = ActionCodec(action_space)
        self._masks = MaskCodec(action_space)
        self._name = name
        self._remedy = remedy
        self._has_warned = False

    def act(self, observations: np.ndarray, masks: np.ndarray) -> np.ndarray:
        """A flat action for each flat observation."""
        seen = decoded(self.observation_space, observations)
        rows = np.concatenate([self._choice(row_of(seen, row), masks[row, None]) for row in range(len(observations))])
        for leaf in self._actions.leaves:
            self._check_box(leaf, rows[:, leaf.columns])
        return rows

    def _choice(self, observation: Observation, allowed: np.ndarray) -> np.ndarray:
        action = self._function(observation, self._masks.by_part(allowed.copy(), ()) if allowed.size else None)
        try:
            row = self._actions.encode(action, ())
        except (TypeError, ValueError) as error:
            raise ValueError(f"{self._name} chose {reprlib.repr(action)}, but {error}") from None
        if not allowed.all() and not self._masks.allows(allowed, row):
            raise ValueError(f"{self._name} chose {reprlib.repr(action)}, which the mask forbids{self._remedy}")
        return row

    def _check_box(self, leaf: ActionLeaf, values: np.ndarray) -> None:
        """Many environments clip actions themselves, so one beyond the bounds is only warned of."""
        box = leaf.space
        if self._has_warned or not isinstance(box, spaces.Box):
            return
        stored = leaf.decode(values, (len(values),)).reshape(values.shape) if box.dtype.kind == "f" else values
        if (outside := (stored < box.low.ravel()) | (stored > box.high.ravel())).any():
            problem = f"{values[outside][0]:g}, which is outside {box}; actions are not clipped"
        elif box.dtype.kind != "f" and (fractional := values != np.rint(values)).any():
            problem = f"{values[fractional][0]:g}, but {box} holds only whole numbers"
        else:
            return
        self._has_warned = True
        warnings.warn(f"{self._name} chose {problem}", stacklevel=2)


def _takes_mask(function: PolicyFunction) -> bool:
    try:
        signature = inspect.signature(function)
    except ValueError:  # Some that are written in C have none.
        return False
    keywords = {"mask": None} if "mask" in signature.parameters else {}
    try:
        signature.bind(None, **keywords)
    except TypeError:
        raise TypeError(
            f"a function as policy must take (observation) or (observation, mask), but this takes {signature}"
        ) from None
    return bool(keywords)


def chooser_for(function: PolicyFunction, observation_space: Space, action_space: Space) -> Chooser:
    """For the function that is being scored. Only one with a parameter `mask` is given the mask."""
    both = observation_space, action_space
    if _takes_mask(function):
        return Chooser(lambda observation, mask: function(observation, mask=mask), *both, "the function")
    remedy = "; give it a parameter named mask, which is true for each allowed action"
    return Chooser(lambda observation, _: function(observation), *both, "the function", remedy)


def envs_for_function(source: EnvSource) -> int:
    """As few as can be, so that a function that remembers sees one episode after another."""
    return source.fixed_num_envs or (1 if source.compiled else max(1, source.workers))


def _reset(stepper: Stepper, streams: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if not isinstance(stepper, CompiledStepper):
        return stepper.reset(reset_seeds(streams))
    stepper.episodes.streams[: len(streams)] = streams  # The kernel that plays a policy takes them as they are.
    return stepper.reset([])


def _play_wave(stepper: Stepper, chooser: Chooser, streams: np.ndarray, limit: int | None) -> tuple[np.ndarray, ...]:
    """An episode for each stream, side by side: their returns, lengths and logged successes."""
    count = len(streams)
    returns = np.zeros(count)
    lengths = np.zeros(count, np.int64)
    logged = np.full(count, np.nan)
    observations, masks = _reset(stepper, streams)
    active = np.arange(stepper.num_envs) < count
    last = limit or ENDLESS_EPISODE_STEPS
    for age in range(1, last + 1):
        playing = np.flatnonzero(active)
        chosen = chooser.act(observations[playing], masks[playing])
        actions = chosen[:1].repeat(stepper.num_envs, axis=0)  # A vector environment steps the idle ones too.
        actions[playing] = chosen
        step = stepper.step(actions, active, cut=age == last)
        returns[playing] += step.rewards[playing]
        lengths[playing] = age
        logged[playing] = step.info[playing, 0]
        active &= ~(step.terminated | step.truncated)
        if not active.any():
            return returns, lengths, logged
        observations = step.observations
        masks = step.masks
    if limit is None:
        warnings.warn(f"an episode was cut after {last:,} steps; set max_episode_steps", stacklevel=2)
    return returns, lengths, logged


def evaluate_function(
    function: PolicyFunction,
    source: EnvSource,
    streams: np.ndarray,
    max_episode_steps: int | None,
    num_envs: int | None,
    threads: int,
) -> Evaluation:
    """An episode for each of the environment's random `streams`."""
    limit = None if max_episode_steps is None else checks.integer("max_episode_steps", max_episode_steps, 1)
    if env := source.compiled:
        limit = limit or env.max_episode_steps
        if limit < env.max_episode_steps:  # It logs some values only in a step that it knows to be the last.
            source.compiled = dataclasses.replace(env, max_episode_steps=limit)
    count = source.check_num_envs(envs_for_function(source) if num_envs is None else num_envs)
    with contextlib.closing(source.open(count, [SUCCESS_KEY], threads)) as stepper:
        stepper.keep_precision()
        chooser = chooser_for(function, *stepper.spaces)
        waves = [_play_wave(stepper, chooser, streams[i : i + count], limit) for i in range(0, len(streams), count)]
    returns, lengths, logged = map(np.concatenate, zip(*waves, strict=True))
    return Evaluation(returns, lengths, source.engine, successes=successes_of(logged))
