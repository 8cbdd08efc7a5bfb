"""Where the parts of an observation lie among a network's inputs, and which of them it sees."""

import math
from collections.abc import Sequence

from gymnasium import Space

from fastrl.envs.spaces import ObservationCodec
from fastrl.networks.spec import Spans
from fastrl.networks.torso import Kind, Part
from fastrl.policies.images import image_leaves


def parts_of(space: Space, image: tuple[int, int, int] | None = None) -> list[Part]:
    """With the shape of a prepared `image`, that comes first."""
    codec = ObservationCodec(space)
    first = image_leaves(codec)[:1] if image else []
    parts: list[Part] = []
    for leaf in [*first, *(leaf for leaf in codec.leaves if leaf not in first)]:
        name = "/".join(map(str, leaf.keys)) or "observation"
        start = parts[-1].stop if parts else 0
        if image and leaf in first:
            parts.append(Part(name, start, image, Kind.IMAGE))
        elif leaf.one_hot or not leaf.shape:
            parts.append(Part(name, start, (leaf.columns.stop - leaf.columns.start,)))
        else:
            parts.append(Part(name, start, leaf.shape))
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
