from numpy import ndarray

class Relabelling:
    steps: ndarray
    achieved: ndarray
    desired: ndarray
    def __init__(
        self, rows: ndarray, note_at: int, goal_bytes: int, indices: ndarray, draws: ndarray, n_step: int
    ) -> None: ...
    def settle(
        self,
        rewards: ndarray,
        terminated: ndarray,
        gamma: float,
        returns: ndarray,
        discounts: ndarray,
        last_steps: ndarray,
    ) -> None: ...
    def write_goals(self, observations: ndarray, goal_at: int) -> None: ...
