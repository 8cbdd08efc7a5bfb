from numpy import ndarray

class Layout:
    def __init__(self, widths: ndarray, float_sizes: ndarray) -> None: ...
    def all_finite(self, arrays: list[ndarray], count: int) -> bool: ...
    def append(self, rows: ndarray, added: int, arrays: list[ndarray], count: int) -> None: ...
    def gather(self, rows: ndarray, indices: ndarray, arrays: list[ndarray], spare: ndarray | None = None) -> None: ...

class Chains:
    def __init__(
        self,
        whole: Layout,
        state: Layout,
        rows: ndarray,
        links: ndarray,
        rewards: ndarray,
        tails: ndarray,
        added: int,
    ) -> None: ...
    @property
    def added(self) -> int: ...
    def use_finals(self, finals: ndarray, final_terminated: ndarray, free_slots: ndarray, free_count: int) -> None: ...
    def append(
        self,
        arrays: list[ndarray],
        next_arrays: list[ndarray],
        rewards: ndarray,
        terminated: ndarray,
        truncated: ndarray,
        valid: ndarray | None,
        item: int,
    ) -> int: ...
    def follow(
        self,
        indices: ndarray,
        n_step: int,
        gamma: float,
        returns: ndarray,
        discounts: ndarray,
        next_indices: ndarray,
    ) -> None: ...
