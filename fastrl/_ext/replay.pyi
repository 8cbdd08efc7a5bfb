from numpy import dtype, ndarray
from numpy.random import Generator

def draw_indices(rng: Generator, size: int, indices: ndarray) -> None: ...

class Layout:
    def __init__(
        self, declared: list[tuple[str, tuple[int, ...], dtype]], widths: ndarray, float_sizes: ndarray
    ) -> None: ...
    def all_finite(self, arrays: list[ndarray], count: int) -> bool: ...
    def append(self, rows: ndarray, added: int, arrays: list[ndarray], count: int) -> None: ...
    def gather(
        self, rows: ndarray, indices: ndarray, leading: tuple[int, ...], spare: ndarray | None = None
    ) -> dict[str, ndarray]: ...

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
