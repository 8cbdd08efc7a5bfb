"""The flat vectors of an off-policy learner."""

from typing import Generic, TypeVar

from fastrl._base.treefile import Tree
from fastrl.graphs.library import Tensor
from fastrl.graphs.seam import Outputs, Step
from fastrl.training.run import Run
from fastrl.updates.adam import AdamState
from fastrl.updates.transitions import Minibatches

StateT = TypeVar("StateT", bound=tuple)
_SUFFIXES = ("", "_mean", "_square")


class Nets(Generic[StateT]):
    """A part that holds a step's `state`: a NamedTuple of AdamStates and target networks, stored under their names.

    Any other NamedTuple in it is stored as a dict.
    """

    def __init__(self, run: Run, state: StateT) -> None:
        self._run = run
        self._names: tuple[str, ...] = state._fields  # type: ignore[attr-defined]
        self.state = state

    def update(self, step: Step, minibatches: Minibatches, scalars: object) -> Outputs:
        """A step on each minibatch. The result is taken over only if it is finite."""
        run = self._run
        state, outputs = minibatches.scan(run.runner, step, self.state, scalars, run.actor)
        # Means are finite where squares are, and targets where the weights that they follow are.
        run.require_finite(outputs, *((net.weights, net.square) for net in state if isinstance(net, AdamState)))
        self.state = state
        return outputs

    def state_dict(self) -> Tree:
        stored: Tree = {}
        for name, net in zip(self._names, self.state, strict=True):
            if isinstance(net, AdamState):
                stored |= {name + suffix: array for suffix, array in zip(_SUFFIXES, net, strict=True)}
            else:
                stored[name] = net._asdict() if isinstance(net, tuple) else net  # type: ignore[attr-defined]
        return stored

    def load_state_dict(self, state: Tree) -> None:
        def restored(name: str, net: object) -> Tensor:
            if isinstance(net, AdamState):
                return AdamState(*(state[name + suffix] for suffix in _SUFFIXES))
            return type(net)(**state[name]) if isinstance(net, tuple) else state[name]

        self.state = type(self.state)(*map(restored, self._names, self.state))
