import numpy as np
import pytest
from gymnasium import spaces

import fastrl


def test_an_agents_observation_whose_mask_allows_nothing_is_refused():
    seen = spaces.Dict({"observation": spaces.Box(0, 1, (2,)), "action_mask": spaces.MultiBinary(3)})
    alone = fastrl.Policy(seen, spaces.Discrete(3))
    team = fastrl.TeamPolicy({"first": alone, "second": alone})
    observation = {"observation": np.zeros(2), "action_mask": np.zeros(3, np.int8)}
    for policy in (team, team.policy_for("second")):
        with pytest.raises(ValueError, match="forbids every action"):
            policy.act(observation)
    with pytest.warns(UserWarning, match="forbids every action"):
        alone.act(observation)
