"""The replay buffer of the off-policy algorithms: filling it, and drawing each iteration's minibatches."""

import collections
import math
import warnings
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from fastrl._base import checks
from fastrl._base.treefile import Tree
from fastrl._ext.rollout import Batch
from fastrl.arrays import TransitionBuffer
from fastrl.arrays.replay.ring import refresh_largest_priority
from fastrl.envs.masks import MaskCodec
from fastrl.graphs.seam import Outputs
from fastrl.rollouts.engines import Engine
from fastrl.training.exploration import Explorer
from fastrl.training.hindsight import count_reached_goals, goals_of, kept_info
from fastrl.training.replay_buffers import new_buffer
from fastrl.training.replay_settings import OffPolicySettings
from fastrl.training.run import Rollout, Run
from fastrl.training.samples import Cycle, Sample
from fastrl.training.windows import Remembering, WindowBuffer
from fastrl.updates.transitions import Minibatches

PRIORITY_FLOOR = 1e-6
BYTES_PER_SAMPLE = 2**26
# Of a batch, in the order of a burst's Window.
_WINDOW_FIELDS = (
    *("observations", "samples", "rewards", "next_observations"),
    *("terminated", "truncated", "next_masks", "masks"),
)
# From a buffer's fields to a step's columns.
COLUMNS = {
    "obs": "observations",
    "action": "actions",
    "reward": "rewards",
    "next_obs": "next_observations",
    "discount": "discounts",
    "weights": "weights",
    "next_mask": "next_masks",
    "mask": "masks",
    **{name: name for name in ("starts", "memories", "shares", "return_lengths")},
}


class Unfinished:
    """The latest steps, whose n-step returns still depend on those to come. Being only a copy, it stores nothing."""

    def __init__(self, run: Run[OffPolicySettings]) -> None:
        self._run = run
        self._batches: collections.deque[Batch] = collections.deque()
        run.keep_in_step(self._follow_settings)

    def _follow_settings(self) -> None:
        settings = self._run.settings
        self._size = (settings.n_step - 1) * settings.num_envs
        self._batches = collections.deque(self._batches, maxlen=max(settings.n_step - 1, 1))

    def add(self, batch: Batch) -> None:
        self._batches.append(batch)

    def rows(self) -> list[np.ndarray] | None:
        """As the first arrays of a burst's Window, or None if too few are known."""
        known = sum(batch.rewards.size for batch in self._batches)
        if not known or known < self._size:
            return None
        arrays = []
        for name in _WINDOW_FIELDS:
            steps = np.concatenate([getattr(batch, name) for batch in self._batches])
            rows = steps.reshape(known, *steps.shape[2:])[known - self._size :]
            arrays.append(rows.astype(np.float32) if name == "rewards" else rows)
        return arrays

    def end_episodes(self) -> None:
        self._batches.clear()

    def state_dict(self) -> Tree:
        return {}

    def load_state_dict(self, state: Tree) -> None:
        self._batches.clear()


class WarmUp:
    """Random actions until learning_starts, unless the policy was `pretrained`."""

    def __init__(self, run: Run[OffPolicySettings]) -> None:
        self._run = run
        self.pretrained = run.initial_policy is not None

    @property
    def goes_on(self) -> bool:
        return self._run.steps < self._run.settings.learning_starts and not self.pretrained

    def state_dict(self) -> Tree:
        return {"pretrained": self.pretrained}

    def load_state_dict(self, state: Tree) -> None:
        self.pretrained = state["pretrained"]


class Replay:
    """With recurrent networks, `remembering` gives them."""

    def __init__(
        self,
        run: Run[OffPolicySettings],
        engine: Engine,
        explorer: Explorer,
        remembering: Callable[[], Remembering] | None = None,
    ) -> None:
        self._run = run
        self._engine = engine
        self._holds_unmasked_steps = False
        self.explorer = explorer
        self._choices = MaskCodec(run.policy.action_space).size
        self._goals = goals_of(run, engine) if run.settings.hindsight else None
        self.buffer = new_buffer(run, self._choices, remembering, self._goals)
        run.add(self, "replay")
        self.warm_up = run.learned.add(WarmUp(run))
        self.unfinished = run.learned.add(Unfinished(run))
        run.keep_in_step(self._follow_settings)

    def _follow_settings(self) -> None:
        """The buffer holds single rewards, so another gamma or n_step holds for its old steps too."""
        run = self._run
        settings = run.settings
        checks.fits_in_memory(f"batch_size={settings.batch_size:,}", 64 * run.actor.spec.inputs * settings.batch_size)
        run.steps_per_iteration = None if settings.train_every % settings.num_envs else settings.train_every
        self.buffer.gamma = settings.gamma
        if isinstance(self.buffer, TransitionBuffer):
            self.buffer.n_step = settings.n_step

    def state_dict(self) -> Tree:
        return self.buffer.state_dict()

    def load_state_dict(self, state: Tree) -> None:
        if isinstance(self.buffer, TransitionBuffer):
            state = state | {"settings": state["settings"] | {"gamma": self.buffer.gamma, "n_step": self.buffer.n_step}}
        self.buffer.load_state_dict(state)

    def end_episodes(self) -> None:
        self.buffer.end_episodes()

    def fill(self, watch: Callable[..., None] | None = None, stops: Callable[[Batch], bool] | None = None) -> Cycle:
        """Explores up to the next multiple of train_every steps. `watch` is as in a Behaviour.

        `stops` gets each step of the environments as a batch of its own, and says whether to end there.
        """
        run = self._run
        cycle = Cycle(run, run.steps)
        end = (run.steps // run.settings.train_every + 1) * run.settings.train_every
        while run.steps < end:
            behaviour = self.explorer.behaviour(self.warm_up.goes_on)._replace(watch=watch)
            steps = 1 if stops else math.ceil((end - run.steps) / run.settings.num_envs)
            try:
                rollout = Rollout(*self._engine.collect(run.actor, steps, behaviour))
                self.store(rollout.batch)
            except BaseException:
                self.buffer.end_episodes()  # Whatever comes next does not follow from the stored steps.
                raise
            run.count(rollout)
            if stops and stops(rollout.batch):
                break
        cycle.end = run.steps
        return cycle

    def store_demonstrations(self, batches: Iterable[Batch], has_masks: bool) -> None:
        """The run's own steps do not go on from them."""
        for batch in batches:
            self.store(batch)
        self.end_episodes()
        self.unfinished.end_episodes()
        self._run.adopt_observation_stats()
        self._holds_unmasked_steps = not has_masks

    def store(self, batch: Batch) -> None:
        if self._holds_unmasked_steps and not batch.masks[batch.valid].all():
            self._holds_unmasked_steps = False
            warnings.warn(
                "the environment forbids some actions, but the demonstrations have no extra 'action_masks',"
                " so every action counts as allowed in their steps",
                stacklevel=2,
            )
        if isinstance(self.buffer, WindowBuffer):
            self.buffer.add(batch)
            return
        masks = {"mask": batch.masks, "next_mask": batch.next_masks} if self._choices else {}
        if not batch.masks.size:
            masks = dict.fromkeys(masks, np.ones((*batch.valid.shape, self._choices), bool))
        self.buffer.add(
            obs=batch.observations,
            next_obs=batch.next_observations,
            action=batch.samples,
            reward=batch.rewards,
            terminated=batch.terminated,
            truncated=batch.truncated,
            valid=None if batch.valid.all() else batch.valid,
            **masks,
            **kept_info(self._engine),
        )
        if self._goals:
            count_reached_goals(self._run, self._goals, batch)
        if self._run.source.compiled:
            self.unfinished.add(batch)

    def updates_earned(self, cycle: Cycle) -> int:
        """Counting the thresholds crossed keeps the ratio of updates to steps, however many environments there are."""
        settings = self._run.settings
        every = settings.train_every
        crossed = self._run.steps // every - max(int(cycle.start), settings.learning_starts - 1) // every
        return max(crossed, 0) * settings.gradient_steps

    def samples(self, cycle: Cycle, updates: int) -> Iterator[Sample]:
        """For that many updates after the cycle's steps. Usually one sample holds them all."""
        run = self._run
        settings = run.settings
        start = int(cycle.start)
        if not updates:
            return
        # The length is fixed, so that a step compiles once, and bounded, for large observations.
        longest = math.ceil(settings.num_envs / settings.train_every) * settings.gradient_steps
        length = min(longest, max(1, BYTES_PER_SAMPLE // (8 * settings.batch_size * run.actor.spec.inputs)))
        positions = start + np.arange(updates + 1) * (run.steps - start) // updates
        for first in range(0, updates, length):
            yield self._sample(positions[first : first + length + 1], length, cycle)

    def _sample(self, positions: np.ndarray, length: int, cycle: Cycle) -> Sample:
        run = self._run
        drawn = self.buffer.sample(
            run.settings.batch_size, beta=run.scheduled(run.settings.priority_beta), batches=length
        )
        if not run.source.may_give_masks:
            drawn = {name: column for name, column in drawn.items() if not name.endswith("mask")}
        columns = {column: drawn[field] for field, column in COLUMNS.items() if field in drawn}
        minibatches = Minibatches(columns, len(positions) - 1, run.updates)
        positions = positions[np.minimum(np.arange(length + 1), minibatches.count)]
        return Sample(run, minibatches, positions, cycle, [run.updates], drawn.get("indices"), drawn.get("mask"))

    def prioritize(self, sample: Sample, outputs: Outputs) -> None:
        """By the errors that the updates found, if priorities are kept."""
        if sample.indices is None:
            return
        count = sample.minibatches.count
        errors = outputs["errors"] + PRIORITY_FLOOR
        if isinstance(self.buffer, WindowBuffer):
            self.buffer.update_priorities(sample.indices[:count], errors, sample.minibatches.columns["shares"][:count])
        else:
            self.buffer.update_priorities(sample.indices[:count].ravel(), errors.ravel())

    def refresh_largest_priority(self) -> None:
        """New steps get the largest priority that any has had. From here on, only the present ones count for that."""
        assert isinstance(self.buffer, TransitionBuffer)
        refresh_largest_priority(self.buffer)
