"""How off-policy algorithms explore: the state of their noise, and the behaviour that the engines run with it."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastrl._base import checks
from fastrl._base.buffers import frozen
from fastrl._base.schedules import Numbers
from fastrl._base.states import checked_like
from fastrl._base.treefile import Tree
from fastrl._ext import exploration as kernels
from fastrl._ext.heads import CHOICES, TANH_GAUSSIAN
from fastrl._ext.rollout import Workspace
from fastrl.policies.actor import Actor, Acts, Behaviour, RowByRow, new_acts, require_finite_output
from fastrl.training.run import Run


class Exploration(NamedTuple):
    """How to act besides any parameter noise. See `_ext.exploration.Explorer`."""

    actor: Actor
    random_share: Numbers = 0.0
    mentor: Actor | None = None
    mentor_share: float = 0.0
    keep: float = 0.0  # of the last step's action noise
    spread: Numbers = 0.0  # of the new action noise
    samples: bool = False  # whether choices are drawn from the softmax of the outputs


Explore = Callable[[bool, int | np.ndarray], Exploration]


def _for_envs(explorer: kernels.Explorer, envs: slice) -> kernels.Explorer:
    """With views of those environments' noise."""
    packed = explorer.packed[envs] if len(explorer.perturbations) else explorer.packed
    perturbations = explorer.perturbations[envs]
    return explorer._replace(packed=packed, perturbations=perturbations, action_noise=explorer.action_noise[envs])


class Explorer:
    """Each environment's action noise and perturbation of the weights, and the perturbations' deviation `sigma`.

    `exploration(warming_up, steps)` is the algorithm's way to act after that many steps, or after each of several.
    """

    def __init__(self, run: Run, exploration: Explore, sigma: float = 0.2) -> None:
        self._run = run
        self.exploration = exploration
        self.sigma = sigma
        self._perturbed = np.zeros(0, np.float32)
        self._noise = self.new_noise(run.settings.num_envs)

    def perturb(self, perturbed: np.ndarray) -> None:
        """From now on, each episode has noise on the weights that are 1 in `perturbed`."""
        self._perturbed = perturbed
        self._noise = self.new_noise(self._run.settings.num_envs)

    def new_noise(self, rows: int) -> Tree:
        actor = self._run.actor
        shape = (rows if self._perturbed.size else 0, actor.spec.size)
        checks.fits_in_memory(f"parameter noise for {rows} environments", 8 * math.prod(shape))
        return {"weights": np.zeros(shape, np.float32), "actions": np.zeros((rows, actor.action_size))}

    @property
    def perturbation_size(self) -> int:
        return self._perturbed.size

    def behaviour(self, warming_up: bool = False, noise: Tree | None = None) -> Behaviour:
        """For the training environments or, leaving their noise alone, with other `noise`, which acting advances."""
        how = self.exploration(warming_up, self._run.steps)
        actor = how.actor
        noise = noise or self._noise
        packed = actor.spec.new_packed(len(noise["weights"])) if self._perturbed.size else actor.packed
        for row, perturbation in zip(packed, noise["weights"], strict=False):
            actor.spec.pack(actor.weights, row, frozen(perturbation, np.float32), self.sigma)
        explorer = kernels.Explorer(
            actor.network,
            actor.head,
            actor.weights,
            packed,
            noise["weights"],
            self._perturbed,
            np.float32(self.sigma),
            float(how.random_share),
            how.mentor.packed[0] if how.mentor else np.zeros(0, np.float32),
            float(how.mentor_share),
            noise["actions"],
            float(how.keep),
            float(how.spread),
            samples=how.samples or actor.head.kind == TANH_GAUSSIAN,
            # Continuous actions are uniform only in the warm-up, where no memory is read.
            always_observes=bool(actor.spec.recurrent) and actor.head.kind == CHOICES,
        )

        def act(
            envs: slice, rows: np.ndarray, masks: np.ndarray, ages: np.ndarray, streams: np.ndarray, space: Workspace
        ) -> Acts:
            own = explorer if envs == slice(None) else _for_envs(explorer, envs)
            acts = new_acts(len(rows), actor.action_size)
            require_finite_output(kernels.explore_rows(own, rows, masks, ages, streams, space, *acts))
            return acts

        return Behaviour(kernels.collect_explored, explorer, RowByRow(act))

    def state_dict(self) -> Tree:
        return {"sigma": self.sigma, **{name: array.copy() for name, array in self._noise.items()}}

    def load_state_dict(self, state: Tree) -> None:
        state = checked_like(self.state_dict(), state, "the exploration's state")
        self.sigma = checks.real("the deviation of parameter noise", state.pop("sigma"), positive=True)
        self._noise = state
