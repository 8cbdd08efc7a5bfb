"""The state of exploration noise, and the behaviour that the engines run with it."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastrl._base import checks
from fastrl._base.buffers import frozen
from fastrl._base.states import checked_like
from fastrl._base.treefile import Tree
from fastrl._ext import exploration as kernels
from fastrl._ext.rollout import Workspace
from fastrl.algorithms.off_policy.settings import OffPolicySettings
from fastrl.networks.spec import NetworkSpec
from fastrl.policies.actor import Actor, Acts, Behaviour, new_acts, require_finite_output

ADAPTATION = 1.01
# Where no perturbation can reach the target, the deviation must not grow until the network overflows.
_SIGMA_RANGE = (1e-8, 1e3)


class Habits(NamedTuple):
    """How to act besides any parameter noise. See `_ext.exploration.Explorer`."""

    random_share: float = 0.0
    mentor: Actor | None = None
    mentor_share: float = 0.0
    keep: float = 0.0
    spread: float = 0.0


def perturbable_weights(spec: NetworkSpec, layers: tuple[str, ...] | None) -> np.ndarray:
    """1 for the weights and biases of the chosen layers, and 0 for the rest."""
    if layers == ():
        raise ValueError("param_noise_layers must name at least one layer, or be None for all")
    mask = np.zeros(spec.size, np.float32)
    parts = spec.named(mask)
    for layer in layers or [name for name in spec.layer_names if not name.startswith("conv")]:
        checks.choice("layer in param_noise_layers", layer, spec.layer_names)
        parts[f"{layer}/w"][:] = parts[f"{layer}/b"][:] = 1
    return mask


class Exploration:
    """Each environment's action noise and perturbation of the weights, and the perturbations' deviation."""

    def __init__(self, actor: Actor, settings: OffPolicySettings, perturbed: np.ndarray) -> None:
        self._actor, self._perturbed, self._uses_param_noise = actor, perturbed, settings.param_noise
        self.sigma = settings.param_noise_std
        self._noise = self._new_noise(settings.num_envs)

    def _new_noise(self, rows: int) -> Tree:
        shape = (rows if self._uses_param_noise else 0, self._actor.spec.size)
        checks.fits_in_memory(f"parameter noise for {rows} environments", 8 * math.prod(shape))
        return {"weights": np.zeros(shape, np.float32), "actions": np.zeros((rows, self._actor.action_size))}

    def behaviour(self, actor: Actor, habits: Habits, fresh_rows: int | None = None) -> Behaviour:
        """For the training environments or, leaving their noise alone, for that many new episodes."""
        noise = self._noise if fresh_rows is None else self._new_noise(fresh_rows)
        packed = actor.spec.new_packed(len(noise["weights"])) if self._uses_param_noise else actor.packed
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
            float(habits.random_share),
            habits.mentor.packed[0] if habits.mentor else np.zeros(0, np.float32),
            float(habits.mentor_share),
            noise["actions"],
            float(habits.keep),
            float(habits.spread),
        )

        def act(
            rows: np.ndarray, masks: np.ndarray, ages: np.ndarray, streams: np.ndarray, workspace: Workspace
        ) -> Acts:
            acts = new_acts(len(rows), actor.action_size)
            require_finite_output(kernels.explore_rows(explorer, rows, masks, ages, streams, workspace, *acts))
            return acts

        return Behaviour(kernels.collect_explored, explorer, act)

    def adapt(
        self, actor: Actor, rows: np.ndarray, gap: Callable[..., float], target: float, rng: np.random.Generator
    ) -> float:
        """Move the deviation towards that at which `gap(clean outputs, perturbed ones)` is `target`."""
        noise = np.float32(self.sigma) * self._perturbed * rng.standard_normal(actor.spec.size, np.float32)
        clean, noisy = (
            actor.spec.predict(flat, actor.scaling, rows, 1) for flat in (actor.weights, actor.weights + noise)
        )
        measured = gap(clean.astype(np.float64), noisy.astype(np.float64))
        moved = self.sigma * ADAPTATION if measured < target else self.sigma / ADAPTATION
        self.sigma = min(max(moved, _SIGMA_RANGE[0]), _SIGMA_RANGE[1])
        return measured

    def state_dict(self) -> Tree:
        return {"sigma": self.sigma, **{name: array.copy() for name, array in self._noise.items()}}

    def load_state_dict(self, state: Any) -> None:
        state = checked_like(self.state_dict(), state, "the exploration's state")
        self.sigma = checks.real("the deviation of parameter noise", state.pop("sigma"), positive=True)
        self._noise = state
