from numpy import ndarray

def gae(
    rewards: ndarray,
    values: ndarray,
    next_values: ndarray,
    terminated: ndarray,
    truncated: ndarray,
    valid: ndarray,
    gamma: float,
    gae_lambda: float,
    carried: ndarray,
    advantages: ndarray,
    returns: ndarray,
) -> None: ...
def discounted_sums(
    x: ndarray, ends: ndarray, valid: ndarray, gamma: float, carried: ndarray, sums: ndarray
) -> None: ...
def n_step_returns(
    rewards: ndarray,
    next_values: ndarray,
    terminated: ndarray,
    truncated: ndarray,
    valid: ndarray,
    gamma: float,
    n_step: int,
    returns: ndarray,
) -> None: ...
def running_returns(
    rewards: ndarray, ends: ndarray, valid: ndarray, gamma: float, carried: ndarray, seen: ndarray
) -> int: ...
