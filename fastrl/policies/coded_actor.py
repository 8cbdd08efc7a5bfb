"""How the levels of a policy with codes act together."""

import dataclasses
import functools
import itertools
from typing import NamedTuple

import numpy as np

from fastrl._ext.rollout import Workspace
from fastrl.policies.actor import Actor, Acts

_NO_MEMORIES = np.zeros((0, 0), np.float32)


class Decision(NamedTuple):
    """What a level above the lowest did at one step, with a row for each environment."""

    chose: np.ndarray
    samples: np.ndarray  # the code in force: the index of a categorical one
    log_probs: np.ndarray  # 0 where it did not choose
    code: np.ndarray  # as the level below sees it


@dataclasses.dataclass(frozen=True, eq=False)
class CodedActor(Actor):
    """The lowest level's actor, which takes observations alone and gets its code from those `above`.

    Its memory holds, for each of those in turn, the steps until it chooses again and then its code.
    """

    above: tuple[Actor, ...] = ()
    intervals: tuple[int | None, ...] = ()

    @property
    def needs_python(self) -> bool:
        return True

    @functools.cached_property
    def starts(self) -> list[int]:
        return list(itertools.accumulate((1 + actor.action_size for actor in self.above), initial=0))

    @property
    def state_size(self) -> int:
        return self.starts[-1]

    def new_workspace(self, *, rows: int = 0) -> Workspace:
        work = max((actor.spec.new_work() for actor in (self, *self.above)), key=np.size)
        memories = np.zeros((rows, self.state_size), np.float32)
        return super().new_workspace()._replace(work=work, memories=memories)

    def decide(
        self,
        rows: np.ndarray,
        masks: np.ndarray,
        streams: np.ndarray | None,
        workspace: Workspace,
        packed: np.ndarray | None = None,
    ) -> tuple[Acts, list[Decision]]:
        """The actions, and what each level above decided on the way down to them. Advances workspace.memories."""
        bare = workspace._replace(memories=_NO_MEMORIES)
        code = rows[:, :0]
        decisions: list[Decision] = []
        for actor, interval, start in reversed(list(zip(self.above, self.intervals, self.starts, strict=False))):
            wait = workspace.memories[:, start]
            samples = workspace.memories[:, start + 1 : start + 1 + actor.action_size]
            chose = wait <= 0
            log_probs = np.zeros(len(rows), np.float32)
            if chose.any():
                inputs = np.concatenate([rows[chose], code[chose]], axis=1, dtype=np.float32)
                draws = None if streams is None else streams[chose]
                acts = actor.act(inputs, np.zeros((len(inputs), 0), bool), draws, bare)
                samples[chose] = acts.samples
                log_probs[chose] = acts.log_probs
                wait[chose] = interval or 1
                if streams is not None:
                    streams[chose] = draws
            wait -= interval is not None
            held = samples.copy()
            code = held if actor.spec.log_stds else held == np.arange(actor.head.edges[-1])
            decisions.insert(0, Decision(chose, held, log_probs, code))
        inputs = np.concatenate([rows, code], axis=1, dtype=np.float32)
        return super().act(inputs, masks, streams, bare, packed), decisions

    def act(
        self,
        rows: np.ndarray,
        masks: np.ndarray,
        streams: np.ndarray | None,
        workspace: Workspace,
        packed: np.ndarray | None = None,
    ) -> Acts:
        return self.decide(rows, masks, streams, workspace, packed)[0]
