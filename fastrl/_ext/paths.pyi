from numpy import ndarray

def split(flat: ndarray, lengths: ndarray) -> list[ndarray]: ...
def copy_runs(
    source: ndarray,
    source_starts: ndarray,
    target: ndarray,
    target_starts: ndarray,
    lengths: ndarray,
    step_bytes: int,
) -> None: ...
def history_windows(
    steps: ndarray, ends: ndarray, step_bytes: int, past: int, stride: int, ages: ndarray, windows: ndarray
) -> None: ...
