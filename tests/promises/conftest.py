import pytest


@pytest.fixture(autouse=True)
def _quickly(plain_graphs):
    """bench/same_bits.py runs the same cases with XLA."""
