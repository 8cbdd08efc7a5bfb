from typing import Any

import numpy as np

SHOWN: int
SINE: int
COSINE: int
HEALTHY: int
POSITION: int
COST: int
DISTANCE: int
CALL_ADDRESS: int

def guard_errors(set_log_handler: int) -> None: ...

class Simulator:
    def __init__(
        self,
        addresses: dict[str, Any],
        numbers: dict[str, Any],
        terms: list[Any],
        start: tuple,
        shown: np.ndarray,
        owners: Any,
    ) -> None: ...
    @property
    def address(self) -> int: ...
    @property
    def message(self) -> str: ...
    def take_unstable_steps(self) -> int: ...
