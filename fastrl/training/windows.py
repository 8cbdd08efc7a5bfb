"""Replay for recurrent networks: windows at any offset, with stored states and a burn-in (Kapturowski et al. 2019).

Each critic has a recurrent network of its own, and the replay stores every network's memory at every step, in 16 bits.
A window starts from those memories, refreshes them over `burn_in` steps without a gradient, and then learns from
`sequence_length` steps. It may run on into the next episode, where the memories start empty. The memory sees every
observation, even where DQN then takes a random action.

An episode's first observation counts towards `batch_size`. In episodes shorter than `sequence_length`, it also counts
towards `buffer_size`.

With priorities, a window's priority is 0.9 of its largest error plus 0.1 of its mean error.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastrl._base.states import checked_like
from fastrl._base.treefile import Tree
from fastrl._ext.rollout import Batch
from fastrl.arrays import PrioritizedReplayBuffer, ReplayBuffer
from fastrl.arrays.replay.schema import Fields
from fastrl.arrays.replay.stacks import Frames
from fastrl.networks.spec import InputScaling, NetworkSpec

# A window's priority is this much its largest error, and otherwise its mean one.
LARGEST_ERROR_SHARE = 0.9
_HALF_MAX = float(np.finfo(np.float16).max)
_PIECES_AT_ONCE = 1024
Columns = dict[str, np.ndarray]


class Remembering(NamedTuple):
    """The networks whose memories are stored, as they are now. All have one size of memory."""

    networks: list[tuple[NetworkSpec, np.ndarray]]
    scaling: InputScaling

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.networks), self.networks[0][0].memory_size

    def after(self, rows: np.ndarray, memories: np.ndarray, follows: np.ndarray) -> np.ndarray:
        """Their memories after each row. It starts from its own `memories`, unless it `follows` the row before."""
        traces = [
            spec.trace(weights, self.scaling, rows, 1, memories[:, i], follows)
            for i, (spec, weights) in enumerate(self.networks)
        ]
        return np.stack([trace.next_memories for trace in traces], axis=1)


class WindowShape(NamedTuple):
    """A window has `burn_in` steps that only warm the memories, `length` to learn from, and those of their returns."""

    burn_in: int
    length: int
    n_step: int

    @property
    def observations(self) -> int:
        return self.burn_in + self.length + self.n_step


class _Steps(NamedTuple):
    """Rows, environment after environment."""

    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray
    next_observations: np.ndarray
    begins: np.ndarray  # an episode
    envs: np.ndarray
    masks: np.ndarray | None = None  # None allows everything
    next_masks: np.ndarray | None = None


class WindowBuffer:
    """Each environment's observations form one stream, through all its episodes, so every step is in as many windows.

    A row holds an observation, the memories before it, the step that led to it, and the number of the row before.
    `fields` declares "obs", "action" and any "mask". With `alpha`, windows are drawn by priority.
    """

    def __init__(
        self,
        steps: int | None,
        fields: Fields,
        shape: WindowShape,
        remembering: Callable[[], Remembering],
        *,
        num_envs: int,
        gamma: float,
        alpha: float | None,
        seed: int,
        frames: Frames | None = None,
    ) -> None:
        self._shape = shape
        self.gamma = gamma
        self._remembering = remembering
        fields = {
            **fields,
            "reward": ((), np.float32),
            "terminated": ((), bool),
            "first": ((), bool),  # of its episode, so that no step led to it
            "memories": (remembering().shape, np.float16),
            "previous": ((), np.int64),
        }
        # First observations take rows too.
        capacity = steps and max(steps, shape.length) + max(steps // shape.length, 1)
        self._rows = ReplayBuffer(capacity, fields, seed=seed, frames=frames)
        if alpha is not None:
            self._rows = PrioritizedReplayBuffer(capacity, fields, alpha=alpha, seed=seed, frames=frames)
        self._added = 0
        self._streams = {
            "newest": np.full(num_envs, -1, np.int64),
            "goes_on": np.zeros(num_envs, bool),
            "memories": np.zeros((num_envs, *remembering().shape), np.float32),
        }

    def __len__(self) -> int:
        return len(self._rows)

    def add(self, batch: Batch) -> None:
        envs, times = np.nonzero(batch.valid.T)
        columns = batch.observations, batch.samples, batch.rewards, batch.terminated, batch.next_observations
        begins = batch.episode_steps[times, envs] == 0
        steps = _Steps(*(column[times, envs] for column in columns), begins, envs)  # type: ignore[call-arg]
        if batch.masks.size:
            steps = steps._replace(masks=batch.masks[times, envs], next_masks=batch.next_masks[times, envs])
        self._append(steps)

    def _append(self, steps: _Steps) -> None:
        envs = steps.envs
        if not len(envs):
            return
        streams = self._streams
        resumes = np.diff(envs, prepend=-1) != 0
        begins = steps.begins | (resumes & ~streams["goes_on"][envs])
        carried = streams["memories"][envs] * ~begins[:, None, None]
        memories = self._remembering().after(steps.observations, carried, ~(begins | resumes))

        arrivals = np.cumsum(1 + begins) - 1
        count = int(arrivals[-1]) + 1
        rows = {name: np.zeros((count, *shape), dtype) for name, (shape, dtype) in self._rows.fields.items()}
        rows["obs"][arrivals[begins] - 1] = steps.observations[begins]
        rows["first"][arrivals[begins] - 1] = True
        rows["obs"][arrivals] = steps.next_observations
        if "mask" in rows:
            rows["mask"][arrivals[begins] - 1] = True if steps.masks is None else steps.masks[begins]
            rows["mask"][arrivals] = True if steps.next_masks is None else steps.next_masks
        rows["action"][arrivals] = steps.actions
        rows["reward"][arrivals] = steps.rewards
        rows["terminated"][arrivals] = steps.terminated
        rows["memories"][arrivals] = memories.clip(-_HALF_MAX, _HALF_MAX)
        rows["previous"] = self._added + np.arange(count) - 1
        rows["previous"][(arrivals - begins)[resumes]] = streams["newest"][envs[resumes]]
        self._rows.add(**rows)

        is_last = np.append(resumes[1:], True)
        streams["newest"][envs[is_last]] = self._added + arrivals[is_last]
        streams["memories"][envs[is_last]] = memories[is_last]
        streams["goes_on"][envs[is_last]] = True
        self._added += count

    def end_episodes(self) -> None:
        """What is added next does not follow from the steps so far."""
        self._streams["goes_on"][:] = False

    def _windows_to(self, last: Columns) -> tuple[Columns, np.ndarray]:
        """As (batches, time, windows, ...), and which of those rows are there. The others repeat the oldest."""
        oldest = self._added - len(self._rows)
        rows = [last]
        held = [np.ones_like(last["first"])]
        for _ in range(self._shape.observations - 1):
            previous = rows[-1]["previous"]
            held.append(held[-1] & (oldest <= previous) & (previous < self._added))
            rows.append(self._rows.get(np.where(held[-1], previous, oldest) % len(self._rows)))
        windows = {name: np.stack([row[name] for row in reversed(rows)], axis=1) for name in self._rows.fields}
        return windows, np.stack(held[::-1], axis=1)

    def _returns(self, is_step: np.ndarray, rewards: np.ndarray, terminated: np.ndarray) -> Columns:
        """Of up to n_step steps from each. They wrap around only in the last rows, from which nothing is learned."""
        n_step = self._shape.n_step
        returns = np.zeros(is_step.shape)
        discounts = np.ones(is_step.shape)
        lengths = np.zeros(is_step.shape, np.int64)
        goes_on = np.ones_like(is_step)
        for k in range(n_step):
            goes_on &= np.roll(is_step, -k, axis=1)
            returns += goes_on * discounts * np.roll(rewards, -k, axis=1)
            discounts *= np.where(goes_on, self.gamma * ~np.roll(terminated, -k, axis=1), 1)
            lengths += goes_on
        ends = {"return_lengths": lengths[..., None] == np.arange(1, n_step + 1)} if n_step > 1 else {}
        return {"reward": returns, "discount": discounts, **ends}

    def sample(self, rows: int, *, beta: float, batches: int) -> Columns:
        """Minibatches of as many windows as have `rows` steps to learn from. They are interleaved, time first.

        "obs", "mask", "memories" and "starts" cover whole windows, and the other columns the steps after the burn-in.
        """
        burn_in, length, _ = self._shape
        count = max(rows // length, 1)
        if isinstance(self._rows, PrioritizedReplayBuffer):
            last = self._rows.sample(count, beta=beta, batches=batches)
        else:
            last = self._rows.sample(count, batches=batches)
        windows, held = self._windows_to(last)
        starts = windows["first"].copy()
        starts[:, 0] = True
        starts[:, 1:] |= ~held[:, :-1]

        arrivals = {name: column[:, burn_in + 1 :] for name, column in windows.items()}
        is_step = ~starts[:, burn_in + 1 :]
        counts = is_step & (np.arange(is_step.shape[1]) < length)[:, None]
        shares = counts / np.maximum(counts.mean(axis=(1, 2), keepdims=True), 1e-9)
        columns = {
            "obs": windows["obs"],
            "memories": windows["memories"].astype(np.float32),
            "action": arrivals["action"],
            **self._returns(is_step, arrivals["reward"], arrivals["terminated"]),
            "shares": shares,
            "weights": shares * last["weights"][:, None] if "weights" in last else shares,
        }
        if "mask" in windows:
            columns["mask"] = windows["mask"]
        flat = {name: column.reshape(batches, -1, *column.shape[3:]) for name, column in columns.items()}
        return flat | {"starts": starts} | ({"indices": last["indices"]} if "indices" in last else {})

    def update_priorities(self, indices: np.ndarray, errors: np.ndarray, shares: np.ndarray) -> None:
        """From the error and the share of each row of the minibatches that had those `indices`."""
        assert isinstance(self._rows, PrioritizedReplayBuffer)
        shape = len(indices), -1, indices.shape[1]
        counts = shares.reshape(shape) > 0
        errors = errors.reshape(shape)
        mean = errors.sum(axis=1, where=counts) / np.maximum(counts.sum(axis=1), 1)
        largest = errors.max(axis=1, where=counts, initial=errors.min())
        self._rows.update_priorities(indices, LARGEST_ERROR_SHARE * largest + (1 - LARGEST_ERROR_SHARE) * mean)

    def state_dict(self) -> Tree:
        return {"rows": self._rows.state_dict(), "streams": checked_like(self._streams, self._streams)}

    def load_state_dict(self, state: Tree) -> None:
        if "finished" in state:
            self._load_format_1(state)
            return
        streams = checked_like(self._streams, state["streams"], "the replay's streams")
        self._rows.load_state_dict(state["rows"])
        self._added = state["rows"]["content"]["added"]
        self._streams = streams

    def _load_format_1(self, state: Tree) -> None:
        """It holds padded pieces of episodes, and no memories. Each piece becomes an episode that a limit ended."""
        length = self._shape.length
        own = self._rows.fields
        fields = {
            "obs": ((length + 1, *own["obs"].shape), own["obs"].dtype),
            "action": ((length, *own["action"].shape), own["action"].dtype),
            **dict.fromkeys(("reward", "discount", "weights"), ((length,), np.dtype(np.float32))),
        }
        finished = ReplayBuffer(state["finished"]["settings"]["capacity"], fields)
        finished.load_state_dict(state["finished"])
        oldest_first = np.roll(np.arange(len(finished)), -state["finished"]["content"]["added"])
        unfinished = ReplayBuffer(None, fields)
        unfinished.add(**state["open"])
        self._rows.clear()
        self._added = 0
        self._streams["newest"][:] = -1
        for buffer, order in ((finished, oldest_first), (unfinished, np.arange(len(unfinished)))):
            for start in range(0, len(order), _PIECES_AT_ONCE):
                self._append(_steps_of_pieces(buffer.get(order[start : start + _PIECES_AT_ONCE])))
        self.end_episodes()


def _steps_of_pieces(pieces: Columns) -> _Steps:
    at = piece, time = np.nonzero(pieces["weights"])
    observations = pieces["obs"]
    return _Steps(
        observations[at],
        pieces["action"][at],
        pieces["reward"][at],
        terminated=pieces["discount"][at] == 0,
        next_observations=observations[piece, time + 1],
        begins=time == 0,
        envs=np.zeros_like(piece),
    )
