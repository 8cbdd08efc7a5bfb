from typing import NoReturn

def end_after(parent: int, seconds: int) -> NoReturn:
    """Wait for the parent process to end, and that many seconds more, and then exit at once."""
