import functools

import pytest

import fastrl
from tests.training.support import SMALL


@pytest.fixture(params=sorted(SMALL))
def small_agent(request):
    """Builds each algorithm in turn, with iterations of a few milliseconds."""
    return functools.partial(getattr(fastrl, request.param), **SMALL[request.param])
