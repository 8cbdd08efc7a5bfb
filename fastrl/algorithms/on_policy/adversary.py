"""Policy-aware adversarial observations (after arXiv 2106.15587)."""

import dataclasses
import functools
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fastrl._base import checks
from fastrl.algorithms.core import settings as s
from fastrl.algorithms.core.settings import Settings, setting
from fastrl.networks.spec import InputScaling

if TYPE_CHECKING:
    from fastrl.graphs.npo import Surrogate
    from fastrl.graphs.tables import Table


@dataclasses.dataclass(frozen=True, kw_only=True)
class AdversarySettings(Settings):
    adversarial_iterations: int = setting(
        0,
        functools.partial(checks.integer, maximum=10_000),
        "The most gradient steps that make each observation adversarial; 0 turns that off.",
    )
    adversarial_step_size: float = setting(0.01, s.positive, "Their size, on standardised observations.")
    adversarial_penalty: float = setting(20.0, s.non_negative, "Weight of the squared distance from the original.")
    adversarial_tolerance: float = setting(1e-4, s.non_negative, "An observation stops below this mean |gradient|.")
    adversarial_share: float = setting(0.5, s.fraction, "Weight of the adversarial observation in the blend.")
    adversarial_beta: float | None = setting(
        None, s.optional(s.positive), "Draw that weight for each step from Beta(this, this) instead."
    )
    adversarial_values: bool = setting(True, s.flag, "Blend the values too, from which the advantages are measured.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.adversarial_step_size * self.adversarial_penalty >= 1:
            raise ValueError(
                "adversarial_step_size * adversarial_penalty must be below 1, or the descent swings ever wider;"
                f" got {self.adversarial_step_size} * {self.adversarial_penalty}"
            )


class Blend(NamedTuple):
    """(T, N) arrays, between the original and the adversarial."""

    inputs: np.ndarray  # already scaled
    values: np.ndarray
    distance: float  # the mean, of the adversarial inputs from the original


def blend(
    chosen: AdversarySettings,
    objective: "Surrogate",
    flat: np.ndarray,
    table: "Table",
    values: np.ndarray,
    rng: np.random.Generator,
) -> Blend:
    from fastrl.graphs.adversary import perturb

    (shift, scale, limit), valid = table.scaling, table.valid
    if table.sequence_length:  # Each step on its own, from the memory that it had.
        table = dataclasses.replace(table, sequence_length=1).with_columns(starts=np.ones_like(valid))
    knobs = {
        name: getattr(chosen, f"adversarial_{name}") for name in ("iterations", "step_size", "penalty", "tolerance")
    }
    order = table.in_order()
    (pieces,) = table.run(perturb, objective, order, knobs | {"limit": limit}, flat)
    original = np.zeros((*valid.shape, len(shift) + 1), np.float32)
    original[valid] = np.column_stack(
        [((table.observations[valid] - shift) * scale).clip(-limit, limit), values[valid]]
    )
    change, used = np.zeros_like(original), order[:, 0] >= 0
    change.reshape(valid.size, -1)[order[:, 0][used]] = pieces[used]
    change -= original
    beta = chosen.adversarial_beta
    shares = rng.beta(beta, beta, (*valid.shape, 1)).astype(np.float32) if beta else chosen.adversarial_share
    blended = original + shares * change
    return Blend(blended[..., :-1], blended[..., -1], float(np.linalg.norm(change[valid][:, :-1], axis=1).mean()))


def with_inputs(table: "Table", inputs: np.ndarray) -> "Table":
    """With inputs that are already scaled."""
    return dataclasses.replace(table, observations=inputs, scaling=InputScaling.identity(inputs.shape[-1]))
