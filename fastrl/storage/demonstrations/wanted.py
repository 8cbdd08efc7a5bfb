"""How much of some demonstrations to read."""

import dataclasses

import numpy as np

EVERYTHING = 2**62


@dataclasses.dataclass(frozen=True)
class Wanted:
    steps: int = EVERYTHING
    episodes: int = EVERYTHING

    def of(self, lengths: np.ndarray) -> np.ndarray:
        """The lengths of the leading episodes, of which the last may be cut."""
        lengths = lengths[: self.episodes]
        kept = np.minimum(lengths, self.steps - (lengths.cumsum() - lengths))
        return kept[kept > 0]
