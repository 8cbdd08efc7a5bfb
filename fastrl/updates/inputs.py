"""What the networks of an off-policy step read: single transitions or, with memory, windows of steps."""

from typing import NamedTuple

from fastrl.graphs.library import Tensor, tf
from fastrl.networks.forward import Past, Weights, forward, unflatten
from fastrl.networks.spec import NetworkSpec
from fastrl.updates.transitions import Transitions


class Windows(NamedTuple):
    """What recurrent networks read: interleaved windows of scaled observations, time first."""

    rows: Tensor
    past: Past  # Its memories have an axis for the networks: the policy's, then each critic's.
    wanted: slice  # of the rows after the burn-in


class Inputs(NamedTuple):
    """Scaled observations, for recurrent networks the windows that they are part of, and the choices they allow."""

    rows: Tensor
    windows: Windows | None = None
    masks: Tensor | None = None

    def outputs(self, spec: NetworkSpec, weights: Tensor | Weights, network: int = 0) -> Tensor:
        named = weights if isinstance(weights, dict) else unflatten(spec, weights)
        if self.windows is None:
            return forward(spec, named, self.rows)
        rows, past, wanted = self.windows
        return forward(spec, named, rows, past._replace(memories=past.memories[:, network]))[wanted]


def inputs_of(batch: Transitions) -> tuple[Inputs, Inputs]:
    """For the observations, and for their successors."""
    rows = batch.scaled(batch.observations)
    if batch.starts is None:
        return Inputs(rows, masks=batch.masks), Inputs(batch.scaled(batch.next_observations), masks=batch.next_masks)
    length, count = batch.starts.shape
    burn_in = length - 1 - batch.actions.shape[0] // count
    past = Past(tf.cast(batch.starts, tf.float32), batch.memories, burn_in)

    def inputs_at(wanted: slice) -> Inputs:
        masks = None if batch.masks is None else batch.masks[burn_in * count :][wanted]
        return Inputs(rows[burn_in * count :][wanted], Windows(rows, past, wanted), masks)

    return inputs_at(slice(None, -count)), inputs_at(slice(count, None))
