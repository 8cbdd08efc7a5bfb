"""Exploring with weights that are perturbed anew in each episode (Plappert et al. 2017, arXiv 1706.01905).

Each environment has its own perturbation, which is added to the latest weights. At each adaptation, the deviation is
multiplied by 1.01 if a fresh perturbation changes the behaviour by less than the target, and divided by it otherwise.

DQN measures that change as the KL divergence between the softmaxes of the two Qs. By default it aims at the divergence
that `epsilon` would cause, -log(1 - epsilon + epsilon / actions). DDPG and TD3 measure the RMS change of the actions,
and add their action noise as well unless `action_noise=None`.

The metrics are `param_noise_std` and `param_noise_gap`, which is the measured change.
"""

import dataclasses
from collections.abc import Callable

import numpy as np

from fastrl._base import checks
from fastrl._base.schedules import Numbers
from fastrl.networks.spec import NetworkSpec
from fastrl.storage.history import Metrics
from fastrl.training import fields as f
from fastrl.training.exploration import Explorer
from fastrl.training.fields import setting
from fastrl.training.run import Run
from fastrl.training.samples import Cycle, Sample

ADAPTATION = 1.01
# Where no perturbation can reach the target, the deviation must not grow until the network overflows.
MIN_SIGMA = 1e-8
MAX_SIGMA = 1e3
# From a network's outputs without and with noise, and any masks, to how much they differ.
Distance = Callable[[np.ndarray, np.ndarray, np.ndarray | None], float]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ParameterNoiseSettings:
    param_noise: bool = setting(
        False, f.flag, "Explore with parameter noise: act with weights that are perturbed anew for each episode."
    )
    param_noise_std: float = setting(
        0.2,
        f.positive,
        "The standard deviation of the parameter noise at the start. It adapts during training.",
        needs=f.when("param_noise"),
    )
    param_noise_target: float | None = setting(
        0.2,
        f.positive,
        "The RMS change of actions that parameter noise should cause, where the bounds count as -1 and 1.",
        needs=f.when("param_noise"),
        change=f.ANY_TIME,
    )
    param_noise_layers: tuple[str, ...] | None = setting(
        None,
        f.optional(f.names),
        "The layers that parameter noise perturbs, such as l1,out. None means all but convolutions. Layer norms are"
        " never perturbed.",
        needs=f.when("param_noise"),
    )
    param_noise_adapt_every: int = setting(
        10,
        f.count,
        "The number of updates between adaptations of the parameter noise's standard deviation.",
        needs=f.when("param_noise"),
        change=f.ANY_TIME,
    )


def perturbable_weights(spec: NetworkSpec, layers: tuple[str, ...] | None) -> np.ndarray:
    """1 for the weights and biases of the chosen layers, and 0 for the rest."""
    if layers == ():
        raise ValueError("param_noise_layers must name at least one layer, or be None for all")
    mask = np.zeros(spec.size, np.float32)
    parts = spec.named(mask)
    for layer in layers or [name for name in spec.layer_names if parts[f"{name}/w"].ndim == 2]:
        checks.choice("layer in param_noise_layers", layer, spec.layer_names)
        parts[f"{layer}/w"][:] = parts[f"{layer}/b"][:] = 1
    return mask


class ParameterNoise:
    """Makes an explorer perturb its weights, and adapts their deviation until the `distance` is on target."""

    def __init__(self, run: Run, explorer: Explorer, distance: Distance, perturbed: np.ndarray) -> None:
        self._run = run
        self._explorer = explorer
        self._distance = distance
        self._perturbed = perturbed
        explorer.perturb(perturbed)

    @classmethod
    def if_enabled(
        cls, run: Run, explorer: Explorer, distance: Distance, connections: np.ndarray | float = 1.0
    ) -> "ParameterNoise | None":
        """Weights that are 0 in `connections` stay as they are."""
        settings = run.settings_of(ParameterNoiseSettings)
        perturbed = perturbable_weights(run.actor.spec, settings.param_noise_layers) * connections
        return cls(run, explorer, distance, perturbed) if settings.param_noise else None

    def adapt(self, sample: Sample, target: float | None = None) -> Metrics:
        """Once for every param_noise_adapt_every updates, on that update's minibatch. `target` replaces the setting."""
        minibatches = sample.minibatches
        settings = self._run.settings_of(ParameterNoiseSettings)
        every = settings.param_noise_adapt_every
        if target is None:
            target = settings.param_noise_target or 0.0
        gaps = []
        for i in np.flatnonzero(minibatches.numbers[: minibatches.count] % every == 0):
            gaps.append(self._measure(sample, int(i)))
            sigma = self._explorer.sigma * ADAPTATION if gaps[-1] < target else self._explorer.sigma / ADAPTATION
            self._explorer.sigma = min(max(sigma, MIN_SIGMA), MAX_SIGMA)
        return {"param_noise_gap": sum(gaps) / len(gaps)} if gaps else {}

    def _measure(self, sample: Sample, index: int) -> float:
        """The distance that a fresh perturbation makes on that minibatch."""
        actor = self._explorer.exploration(False, self._run.steps).actor
        noise = sample.rng.standard_normal(actor.spec.size, np.float32)
        perturbation = np.float32(self._explorer.sigma) * self._perturbed * noise
        clean = sample.outputs(index, actor, actor.weights).astype(np.float64)
        noisy = sample.outputs(index, actor, actor.weights + perturbation).astype(np.float64)
        return self._distance(clean, noisy, sample.allowed(index))

    def metrics(self, cycle: Cycle) -> dict[str, Numbers]:
        return cycle.means("param_noise_gap") | {"param_noise_std": self._explorer.sigma}
