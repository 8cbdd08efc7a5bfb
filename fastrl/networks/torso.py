"""A user's own network as data: its weights, and its forward pass in a form that the rollout kernel plays."""

import dataclasses
import enum
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastrl._base import checks
from fastrl._base.treefile import Tree
from fastrl._ext import dense
from fastrl.graphs.library import Tensor
from fastrl.graphs.player.rows import RowProgram

ACTIVATIONS = {"tanh": dense.TANH, "relu": dense.RELU, "elu": dense.ELU, "lrelu": dense.LEAKY_RELU}
MAX_WEIGHT_ARRAYS = 4096
Shape = tuple[int, ...]


class Kind(enum.Enum):
    PLAIN = enum.auto()
    IMAGE = enum.auto()
    CRITICS = enum.auto()  # a critic's further input, such as the action


class Part(NamedTuple):
    """Of a network's inputs."""

    name: str
    start: int
    shape: Shape
    kind: Kind = Kind.PLAIN

    @property
    def stop(self) -> int:
        return self.start + math.prod(self.shape)


class Start(NamedTuple):
    """How an array of weights begins: as value + std * noise or, with a `gain`, as a layer's random matrix."""

    value: np.ndarray | float = 0.0
    std: float = 0.0
    gain: float | None = None


class Dense(NamedTuple):
    """A layer of the kind that built-in networks have."""

    size: int
    activation: str | None
    normalised: bool


@dataclasses.dataclass(frozen=True, eq=False)
class Source:
    """What only the process that has the user's function knows."""

    function: Callable[..., Tensor]
    graph: Callable[[dict[str, Tensor], Tensor], Tensor]  # from named weights and rows of inputs to features
    starts: tuple[Start, ...]


@dataclasses.dataclass(frozen=True)
class Torso:
    """From a network's leading `inputs` to `features`, which fastrl's own layers then read.

    A plain chain of dense layers acts in the code of the built-in networks, and anything else as a program.
    """

    inputs: int
    features: int
    shapes: tuple[tuple[str, Shape], ...]  # of its weights by name, in their order in the flat vector
    chain: tuple[Dense, ...] | None
    program: RowProgram | None = dataclasses.field(hash=False, compare=False)
    source: Source | None = None

    @functools.cached_property
    def size(self) -> int:
        return sum(math.prod(shape) for _, shape in self.shapes)

    @property
    def layer_names(self) -> list[str]:
        """Those of `Layers.dense` and `Layers.conv`."""
        shapes = dict(self.shapes)
        return [name[:-2] for name in shapes if name.endswith("/w") and f"{name[:-2]}/b" in shapes]

    @property
    def convolutional(self) -> bool:
        return any(len(shape) == 4 and name.endswith("/w") for name, shape in self.shapes)

    @property
    def kernel_layers(self) -> list[tuple[int, int, int, bool]]:
        """The chain, as `layer_table` takes it."""
        chain = self.chain or ()
        inputs = [self.inputs, *(layer.size for layer in chain)]
        return [
            (width, size, ACTIVATIONS[activation] if activation else dense.LINEAR, normalised)
            for width, (size, activation, normalised) in zip(inputs, chain, strict=False)
        ]

    def __repr__(self) -> str:
        name = self.source and getattr(self.source.function, "__name__", None)
        return f"<{name or 'a network'} of {self.size:,} weights>"

    def __reduce__(self) -> tuple[Callable[..., "Torso"], tuple[object, ...]]:
        """Other processes only act, and may not have the user's code."""
        return Torso.from_tree, (self.to_tree(),)

    def __deepcopy__(self, _: object) -> "Torso":
        return self

    def to_tree(self) -> Tree:
        return {
            "inputs": self.inputs,
            "shapes": [[name, list(shape)] for name, shape in self.shapes],
            "chain": self.chain and [list(layer) for layer in self.chain],
            "program": self.program and self.program.to_tree(),
        }

    @classmethod
    def from_tree(cls, tree: Tree) -> "Torso":
        """Kernels trust a torso, so all that they rely on is checked here."""
        count = functools.partial(checks.integer, "a size in the network", minimum=1, maximum=2**30)
        inputs = count(tree["inputs"])
        checks.integer("the number of the network's arrays", len(tree["shapes"]), 0, MAX_WEIGHT_ARRAYS)
        shapes = tuple((str(name), tuple(map(count, shape))) for name, shape in tree["shapes"])
        if tree["chain"]:
            chain = tuple(
                Dense(count(size), activation and checks.choice("activation", activation, ACTIVATIONS), bool(norm))
                for size, activation, norm in tree["chain"]
            )
            torso = cls(inputs, chain[-1].size, shapes, chain, None)
            expected = inputs, int(dense.layer_table(torso.kernel_layers)[-1, dense.FLAT_START])
        else:
            program = RowProgram.from_tree(tree["program"])
            torso = cls(inputs, count(program.outputs.size), shapes, None, program)
            expected = program.inputs.size, program.weights.size
        if (inputs, torso.size) != expected or len(dict(shapes)) != len(shapes):
            raise ValueError("the network's weights do not match its layers")
        return torso
