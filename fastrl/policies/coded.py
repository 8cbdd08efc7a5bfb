"""A policy that also sees a code, with the levels above it that choose the codes."""

import itertools
import reprlib
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from fastrl._base import checks
from fastrl._base.treefile import Tree
from fastrl.envs.spaces import ObservationCodec, layout, numeric
from fastrl.policies.coded_actor import CodedActor
from fastrl.policies.policy import Policy, actor_of, architecture_of, tree_of

MAX_LEVELS = 8
MAX_CODES = 4096
MAX_INTERVAL = 2**24  # A state counts steps in float32.


def _require_a_ladder(levels: Sequence[Policy]) -> None:
    checks.integer("the number of levels", len(levels), 2, MAX_LEVELS)
    for level in levels:
        actor = actor_of(level)
        if isinstance(level, CodedPolicy) or actor.state_size or actor.needs_python:
            raise ValueError("each level must be a policy without codes, memory, images or an expert")
    for below, level in itertools.pairwise(levels):
        space = level.action_space
        actor = actor_of(level)
        categorical = isinstance(space, spaces.Discrete) and space.start == 0
        if not (categorical or (actor.spec.log_stds and len(space.shape or ()) == 1)):
            raise ValueError(f"a level that chooses codes must be categorical or Gaussian, got {level}")
        if layout(below.observation_space) != layout(spaces.Tuple([levels[-1].observation_space, space])):
            raise ValueError(f"a level must see an observation and a code from {space}, got {below}")


class CodedPolicy(Policy):
    """What InfoGAIL and HGAIL train: `levels[0]` acts on an observation and a code, which `levels[1]` chooses.

    `act` takes the code from the caller. With `step`, and so in `fastrl.evaluate`, the levels choose it: level i + 1
    every `intervals[i]` steps, or once an episode where that is None. The weights and statistics are level 0's.
    """

    _actor: CodedActor

    def __init__(self, levels: Sequence[Policy], intervals: Sequence[int | None]) -> None:
        if not isinstance(levels, list | tuple) or not all(isinstance(level, Policy) for level in levels):
            raise TypeError(f"levels must be a list of policies, got {reprlib.repr(levels)}")
        _require_a_ladder(levels)
        if not isinstance(intervals, list | tuple) or len(intervals) != len(levels) - 1:
            raise ValueError(f"intervals must be a list of {len(levels) - 1}, got {reprlib.repr(intervals)}")
        steps = tuple(None if n is None else checks.integer("each interval", n, 1, MAX_INTERVAL) for n in intervals)
        vars(self).update(vars(levels[0]))
        self._levels = tuple(levels)
        own = actor_of(levels[0])
        self._observation_space = levels[-1].observation_space
        self._observations = ObservationCodec(self._observation_space)
        above = tuple(map(actor_of, levels[1:]))
        self._actor = CodedActor(
            own.spec, own.head, own.weights, own.scaling, images=own.images, above=above, intervals=steps
        )

    @property
    def levels(self) -> tuple[Policy, ...]:
        """From the lowest up. All but the top one act on pairs of an observation and a code."""
        return self._levels

    @property
    def intervals(self) -> tuple[int | None, ...]:
        return self._actor.intervals

    @property
    def code_space(self) -> spaces.Space:
        return self._levels[1].action_space

    def act(
        self,
        observation: object,
        *,
        code: ArrayLike | None = None,
        rng: np.random.Generator | None = None,
        mask: ArrayLike | None = None,
    ) -> Any:
        """The action under `code`: one code, or one for each observation of a batch."""
        if code is None:
            raise ValueError(
                f"this policy needs a code from {self.code_space}: use act(observation, code=...) or with_code(...),"
                " or let it choose with action, state = policy.step(observation, state)"
            )
        batch_shape = self._observations.batch_shape(observation)
        codes = self._checked(code, batch_shape)
        masks = self._masks.for_query(mask, observation, batch_shape)
        allowed = self._masks.by_part(masks, batch_shape) if masks.size else None
        return self._levels[0].act((observation, codes), rng=rng, mask=allowed)

    def with_code(self, code: ArrayLike) -> Policy:
        """An ordinary policy with that code built in."""
        lowest = self._levels[0]
        size = self._observations.size
        shift, scale, clip = self._actor.scaling
        inputs = ObservationCodec(self.code_space).encode(self._checked(code, ()))[0]
        parts = lowest.named_weights
        first = self._actor.spec.layers[0].name
        seen = np.clip((inputs - shift[size:]) * scale[size:], -clip, clip)
        parts[f"{first}/b"] = parts[f"{first}/b"] + seen @ parts[f"{first}/w"][-len(seen) :]
        parts[f"{first}/w"] = parts[f"{first}/w"][: -len(seen)]
        policy = Policy(self._observation_space, self._action_space, **architecture_of(lowest))
        policy = policy.with_weights(np.concatenate([part.ravel() for part in parts.values()]))
        mean = lowest.observation_mean[:size]
        std = lowest.observation_std[:size]
        return policy.with_observation_stats(mean, std, clip=None if np.isinf(clip) else clip)

    def _checked(self, code: ArrayLike, batch_shape: tuple[int, ...]) -> np.ndarray:
        space = self.code_space
        codes = numeric("code", code)
        shape = batch_shape + (space.shape or ())
        fits = np.isin(codes, np.arange(space.n)) if isinstance(space, spaces.Discrete) else np.abs(codes) < 1e30
        if codes.shape not in (space.shape, shape) or not fits.all():
            each = f", or one for each of {batch_shape} observations" if batch_shape else ""
            raise ValueError(f"code must be in {space}{each}; got {reprlib.repr(code)}")
        return np.broadcast_to(codes, shape)

    def query(self, *arguments: object, **options: object) -> NoReturn:
        """Refused: query `with_code(code)` or one of `levels`."""
        raise ValueError("this policy needs a code; query policy.with_code(code), or one of policy.levels")

    def with_weights(self, weights: ArrayLike) -> "CodedPolicy":
        return CodedPolicy([self._levels[0].with_weights(weights), *self._levels[1:]], self.intervals)

    def with_observation_stats(self, mean: ArrayLike, std: ArrayLike, *, clip: float | None = 5.0) -> "CodedPolicy":
        lowest = self._levels[0].with_observation_stats(mean, std, clip=clip)
        return CodedPolicy([lowest, *self._levels[1:]], self.intervals)

    def _to_tree(self) -> Tree:
        return {"levels": [tree_of(level) for level in self._levels], "intervals": self.intervals}

    def __reduce__(self) -> tuple[Callable[..., Policy], tuple[object, ...]]:
        return CodedPolicy, (self._levels, self.intervals)

    def __repr__(self) -> str:
        codes = ", ".join(str(level.action_space) for level in self._levels[1:])
        return f"CodedPolicy({self._observation_space}, {self._action_space}, codes from {codes})"
