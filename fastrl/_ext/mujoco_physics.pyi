from collections.abc import Mapping, Sequence

import numpy as np

CLEAR: int
RESTORE: int
PREPARE: int
FORWARD: int
ADVANCE: int
STORE: int
DONE: int
UNSTABLE: int
OUT_OF_RANGE: int
FAILED: int
OPERATE_ADDRESS: int

def guard_errors(set_log_handler: int) -> None: ...

class Physics:
    def __init__(
        self,
        model: object,
        data: object,
        functions: dict[str, int],
        stages: dict[str, list[int]],
        spans: Mapping[str, Sequence[tuple[np.ndarray | None, ...]]],
        arrays: Mapping[str, np.ndarray | None],
        numbers: dict[str, int],
    ) -> None: ...
    def operate(self, operation: int) -> int: ...
    @property
    def address(self) -> int: ...
    @property
    def message(self) -> str: ...
    def take_warnings(self) -> tuple[bool, list[int]]: ...
