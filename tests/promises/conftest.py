import pytest

# TensorFlow draws other random numbers under XLA than without it.
WITH_DROPOUT = "gail-wasserstein"


@pytest.fixture(autouse=True)
def _quickly(request):
    """bench/same_bits.py runs the same cases with XLA."""
    if WITH_DROPOUT not in request.node.name:
        request.getfixturevalue("plain_graphs")
