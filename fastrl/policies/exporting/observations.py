"""From the parts of an observation to a network's inputs."""

import math
from collections.abc import Sequence

import numpy as np
from gymnasium import Space, spaces

from fastrl.envs.spaces import Leaf, ObservationCodec, choices_of
from fastrl.export.graph import Input, Port, Resize, Tensor, any_of, apply, flat, join, reduce, where
from fastrl.policies.images import Image, columns_of
from fastrl.policies.readings import as_planes, name_of

# Beyond this, float32 skips whole numbers.
LARGEST_EXACT = 2**24


def described(name: str, space: Space) -> str:
    if isinstance(space, spaces.Box):
        return f"{name}, a Box of {space.dtype} with the shape {space.shape}"
    return f"{name}, a {' '.join(str(space).split()):.200}"


def require_exact(name: str, space: Space) -> None:
    counts, firsts = choices_of(space)
    if max(counts.max(), np.abs([firsts, firsts + (counts - 1.0)]).max()) > LARGEST_EXACT:
        raise ValueError(f"cannot export {name}, a {space}: float32 holds whole numbers only up to {LARGEST_EXACT:,}")


class Observation:
    """The inputs of an exported policy, which hold each part as the environment gives it."""

    def __init__(self, space: Space) -> None:
        self.space = space
        self.leaves = ObservationCodec(space).leaves
        self.parts = {leaf.keys: Input(leaf.shape, ()).whole() for leaf in self.leaves}
        self.ports = [
            Port(name_of(leaf), described(leaf.name, leaf.space), self.parts[leaf.keys]) for leaf in self.leaves
        ]
        self._encoded = {leaf.keys: self._encode(leaf) for leaf in self.leaves}
        self.is_faulty = any_of(*(self._faults(leaf) for leaf in self.leaves if self.parts[leaf.keys].size))

    def _encode(self, leaf: Leaf) -> Tensor:
        x = self.parts[leaf.keys].reshape(-1)
        if not leaf.one_hot:
            return x
        require_exact(leaf.name, leaf.space)
        entries = np.repeat(np.arange(x.size), leaf.counts)
        values = np.arange(leaf.columns.start, leaf.columns.stop) + (leaf.firsts - leaf.offsets)[entries]
        return apply("equal", x[entries], values)

    def _faults(self, leaf: Leaf) -> Tensor:
        x = self._encoded[leaf.keys]
        return apply("not_equal", reduce("sum", x), len(leaf.counts)) if leaf.one_hot else apply("not_finite", x)

    def row(self, leaves: Sequence[Leaf] | None = None) -> Tensor:
        """As `ObservationCodec` flattens it, or the codec that has those leaves."""
        return join(self._encoded[leaf.keys] for leaf in leaves or self.leaves)

    def beside(self, images: Sequence[Image]) -> list[Tensor]:
        """The parts that are not images."""
        return [x for keys, x in self._encoded.items() if all(image.leaf.keys != keys for image in images)]

    def _newest(self, image: Image) -> Tensor:
        """(height, width, frames, colours)"""
        x = self._encoded[image.leaf.keys]
        planes = Tensor(x.node, as_planes(x.places[None], image.leaf.shape, image.reading.channels_first)[0])
        if image.resizes:
            frames, colours, *size = planes.shape
            each = planes.reshape(-1, *size) if 1 in (frames, colours) else flat(planes).reshape(-1, *size)
            gain = image.gain if image.leaf.space.dtype == np.uint8 else None
            resized = Resize((frames * colours, *image.size), (each,), image.resizers, gain).whole()
            planes = resized.reshape(frames, colours, *image.size)
        return planes.transpose(2, 3, 0, 1)

    def pixels(self, images: Sequence[Image]) -> Tensor:
        """Of images that are not stacked."""
        return join(self._newest(image) for image in images)

    def stacks(self, images: Sequence[Image], before: Tensor, has_begun: Tensor) -> Tensor:
        """The pixels one step after those `before`. An episode's first frame fills its stack."""
        stacks = []
        for image, columns in zip(images, columns_of(images), strict=True):
            newest = flat(self._newest(image)).reshape(math.prod(image.size), 1, -1)
            old = before[columns].reshape(newest.shape[0], image.count, -1)
            older = where(has_begun, old[:, 1:], newest)
            by_age = join([older.transpose(1, 0, 2), newest]).reshape(image.count, newest.shape[0], -1)
            stacks.append(by_age.transpose(1, 0, 2))
        return join(stacks)
