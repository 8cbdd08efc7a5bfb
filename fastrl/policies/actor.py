"""A policy in the form that the kernels run. Its arguments have been checked."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastrl._base.buffers import aligned_zeros
from fastrl._base.errors import NonFiniteError
from fastrl._ext import heads, side_by_side
from fastrl._ext.heads import Head
from fastrl._ext.network import Network
from fastrl._ext.rollout import Workspace
from fastrl.networks.spec import InputScaling, NetworkSpec
from fastrl.policies.images import Frames, Image

_NO_STREAM = np.zeros(0, np.uint64)


class Acts(NamedTuple):
    samples: np.ndarray
    actions: np.ndarray
    log_probs: np.ndarray


def new_acts(rows: int, action_size: int) -> Acts:
    return Acts(np.empty((rows, action_size), np.float32), np.empty((rows, action_size)), np.empty(rows, np.float32))


def require_finite_output(finite: bool) -> None:
    if not finite:
        raise NonFiniteError("the policy's output is NaN or infinite: its weights or inputs are too large")


@dataclasses.dataclass(frozen=True)
class RowByRow:
    """A Behaviour's `act` that treats each environment on its own, so that threads can share them."""

    for_envs: Callable[..., Acts]  # (a slice of the environments, and then the arguments of `act` for those)

    def __call__(self, *arguments: object) -> Acts:
        return self.for_envs(slice(None), *arguments)


class Behaviour(NamedTuple):
    """A way to choose actions while collecting, in the form that each engine needs."""

    kernel: Callable[..., tuple[int, int]]  # made with rollout.collect_with, unless it is `grouped`
    argument: tuple  # what that kernel's `behave` gets
    act: Callable[..., Acts]  # (rows, masks, ages, streams, workspace), with a row for each environment
    watch: Callable[..., None] | None = None  # (rows, acts, valid), called from Python after each step
    grouped: bool = False  # whether the kernel runs environments side by side
    single_threaded: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class Actor:
    spec: NetworkSpec
    head: Head
    weights: np.ndarray
    scaling: InputScaling
    # Appends inputs that only Python can compute to rows of observations.
    extend: Callable[[np.ndarray], np.ndarray] | None = None
    # Turns rows of observations into the network's inputs, where the two differ.
    frames: Frames | None = None
    # Those that the inputs start with. A network that has `spans` may leave some to a critic.
    images: tuple[Image, ...] = ()

    @property
    def own_images(self) -> tuple[Image, ...]:
        """Those that the network sees. A run puts its policy's parts before any that only a critic has."""
        return self.images[: len(self.spec.encoder.images)] if self.spec.encoder else ()

    @property
    def needs_python(self) -> bool:
        """Whether Python must run between an environment's steps."""
        return self.extend is not None or self.frames is not None

    @property
    def state_size(self) -> int:
        """What the actor carries from step to step: any recurrent memory, then any stack of frames."""
        return self.spec.memory_size + (self.frames.pixels if self.frames and self.frames.count > 1 else 0)

    @property
    def action_size(self) -> int:
        return len(self.head.edges) - 1

    @property
    def choice_counts(self) -> tuple[int, ...]:
        """The outputs for each entry of an action."""
        return tuple(np.diff(self.head.edges).tolist())

    @functools.cached_property
    def network(self) -> Network:
        return self.spec.for_kernel(self.scaling)

    @functools.cached_property
    def packed(self) -> np.ndarray:
        packed = self.spec.new_packed(1)
        self.spec.pack(self.weights, packed[0])
        return packed

    def new_workspace(self, *, rows: int = 0) -> Workspace:
        """A recurrent actor needs to know on how many `rows` it will act."""
        return Workspace(
            self.spec.new_work(),
            aligned_zeros((self.action_size,), np.float32),
            aligned_zeros((1,), np.uint64),
            np.zeros((rows, self.spec.memory_size), np.float32),
        )

    def act(
        self,
        rows: np.ndarray,
        masks: np.ndarray,
        streams: np.ndarray | None,
        workspace: Workspace,
        packed: np.ndarray | None = None,
    ) -> Acts:
        """Drawn from `streams` if given, else the likeliest. Advances workspace.memories."""
        if (self.spec.recurrent or len(workspace.memories)) and len(workspace.memories) != len(rows):
            raise ValueError(
                f"a recurrent policy needs a state for each of {len(rows)} rows, got {len(workspace.memories)}"
            )
        acts = new_acts(len(rows), self.action_size)
        weights = self.packed if packed is None else packed
        draws = np.zeros(len(rows), np.uint64) if streams is None else streams
        arguments = rows, masks, streams is not None, draws, workspace.work, workspace.memories
        require_finite_output(heads.act_rows(self.network, self.head, weights, *arguments, *acts))
        return acts

    @functools.cached_property
    def is_plain(self) -> bool:
        """Whether dense layers alone lead from an observation to an action."""
        return self.network.extras is None and not self.needs_python

    @functools.cached_property
    def _bound_kernel(self) -> tuple[Callable[..., bool], tuple[int, int], int]:
        """`act_once` on this actor, the shape of its work, and the size of an action."""
        kernel = functools.partial(heads.act_once, *self.network[:-1], *self.head, self.packed[0])
        return kernel, (3, self.spec.new_work().shape[1]), self.action_size

    def act_once(self, observation: np.ndarray, stream: np.ndarray | None) -> np.ndarray | None:
        """As `act`, sooner, for a plain actor and one flat observation. None if that or an output is not finite."""
        kernel, work_shape, action_size = self._bound_kernel
        work = np.zeros(work_shape, np.float32)  # New in each call, since threads may act at once.
        action = np.empty(action_size)
        return action if kernel(observation, _NO_STREAM if stream is None else stream, work, action) else None

    @property
    def sampling(self) -> Behaviour:
        """The behaviour of on-policy training."""

        def act(
            _: slice, rows: np.ndarray, masks: np.ndarray, ages: np.ndarray, streams: np.ndarray, workspace: Workspace
        ) -> Acts:
            return self.act(rows, masks, streams, workspace)

        return Behaviour(side_by_side.collect_sampled, (self.network, self.packed), RowByRow(act), grouped=True)
