"""Where the parts of an observation lie among a network's inputs, and which of them it sees."""

import math
from collections.abc import Sequence

from gymnasium import Space

from fastrl.envs.spaces import ObservationCodec
from fastrl.networks.spec import Spans
from fastrl.networks.torso import Kind, Part
from fastrl.policies.images import Image
from fastrl.policies.readings import name_of


def parts_of(space: Space, images: Sequence[Image] = (), keys: Sequence[str] | None = None) -> list[Part]:
    """Those of the space's prepared `images` come first. With `keys`, there are only those parts, in that order."""
    leaves = list(enumerate(ObservationCodec(space).leaves))
    if keys is not None:
        leaves = [(index, leaf) for key in keys for index, leaf in leaves if leaf.keys[0] == key]
    shapes = {image.reading.part: image.shape for image in images}
    parts: list[Part] = []
    for index, leaf in sorted(leaves, key=lambda pair: pair[0] not in shapes):
        start = parts[-1].stop if parts else 0
        if index in shapes:
            parts.append(Part(name_of(leaf), start, shapes[index], Kind.IMAGE))
        elif leaf.one_hot or not leaf.shape:
            parts.append(Part(name_of(leaf), start, (leaf.columns.stop - leaf.columns.start,)))
        else:
            parts.append(Part(name_of(leaf), start, leaf.shape))
    return parts


def followed_by(parts: Sequence[Part], name: str, size: int, kind: Kind = Kind.PLAIN) -> list[Part]:
    """With a further part, whose name gives way to the observation's."""
    is_taken = any(part.name == name for part in parts)
    return [*parts, Part(f"critic's {name}" if is_taken else name, parts[-1].stop, (size,), kind)]


def spans_of(wanted: Sequence[Part], among: Sequence[Part], further: int = 0) -> Spans | None:
    """Where the wanted parts, and that many `further` inputs, lie in a row. None if they are the whole of it."""
    starts = {part.name: part.start for part in among}
    end = among[-1].stop
    spans: list[tuple[int, int]] = []
    for start, size in [*((starts[part.name], math.prod(part.shape)) for part in wanted), (end, further)]:
        if spans and spans[-1][1] == start:
            spans[-1] = spans[-1][0], start + size
        elif size:
            spans.append((start, start + size))
    return None if spans == [(0, end + further)] else tuple(spans)
