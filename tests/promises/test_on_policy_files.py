"""The first release's on-policy checkpoints load, act the same and take the same next update."""

import pytest

from tests.promises.cases import ON_POLICY
from tests.promises.stored import EXPECTED_WARNINGS, check_case, names_in

pytestmark = pytest.mark.filterwarnings(*EXPECTED_WARNINGS)


@pytest.mark.parametrize("name", names_in(ON_POLICY))
def test_a_checkpoint_goes_on_as_in_the_release(name):
    check_case(name)
