"""The asv suite: each kernel beside the NumPy reference that its tests use."""

import sys
from pathlib import Path

# Last, so that `tests` is found but an installed fastrl is not shadowed by the checkout's.
sys.path.append(str(Path(__file__).resolve().parents[2]))
