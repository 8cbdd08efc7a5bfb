"""The comparison with the release's next update must notice each way of getting a resume wrong."""

import numpy as np
import pytest

from tests.promises.cases import CASES, iterate, snapshot
from tests.promises.stored import EXPECTED_WARNINGS, FOLDER, assert_loaded, missed_keys, names_in, read_facts

pytestmark = pytest.mark.filterwarnings(*EXPECTED_WARNINGS)
each_case = pytest.mark.parametrize("name", names_in(CASES))


@each_case
def test_an_untrained_agent_fails(name):
    facts = read_facts(FOLDER / f"{name}.json.xz")
    with CASES[name].build() as agent, pytest.raises(AssertionError):
        assert_loaded(agent, facts)


@each_case
def test_any_array_that_missed_its_update_fails(name):
    facts = read_facts(FOLDER / f"{name}.json.xz")
    moved = [key for key, array in facts["loaded"].items() if array.tobytes() != facts["next"][key].tobytes()]
    learned = [key for key in moved if key.startswith(("policy/", "learner/"))]
    assert learned
    for key in learned:
        assert missed_keys(facts["next"] | {key: facts["loaded"][key]}, facts) == [key]


@pytest.mark.parametrize(
    ("name", "moments"), [("ppo", "learner/adam"), ("dqn", "learner/nets/q_square"), ("es", "learner/mean")]
)
def test_a_lost_optimiser_state_shows_in_the_weights(name, moments):
    facts = read_facts(FOLDER / f"{name}.json.xz")
    with CASES[name].load(FOLDER / f"{name}.h5") as agent:
        state = agent.state_dict()
        *branches, last = moments.split("/")
        owner = state
        for branch in branches:
            owner = owner[branch]
        owner[last] = np.zeros_like(owner[last])
        agent.load_state_dict(state)
        missed = missed_keys(snapshot(iterate(agent, 1)), facts)
    assert any(key.startswith("policy/") for key in missed)
