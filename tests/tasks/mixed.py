"""Small tasks whose actions have both discrete and continuous parts."""

import functools
import math

import gymnasium
import numpy as np
from gymnasium import spaces

import fastrl

STEPS = 5
# Not in the order of their names, and with a Box between the discrete parts.
_DART_PARTS = [
    ("tool", spaces.Discrete(3, start=1)),
    ("aim", spaces.Box(np.float32([0, -4]), np.float32([2, 4]))),
    ("flip", spaces.MultiBinary(1)),
]
IGNORED = (None, "tool", "aim")


def _show(state, obs, rng, info):
    obs[0] = state[0] = rng.uniform(-0.8, 0.8)
    obs[1] = state[1] = rng.uniform(-0.8, 0.8)
    obs[2] = state[2] = rng.integers(1, 4)
    obs[3] = state[3] = (state[2] + rng.integers(0, 2)) % 3 + 1
    for tool in range(3):
        info["action_mask"][tool] = tool + 1 != state[3]
    info["action_mask"][3] = 1
    info["action_mask"][4] = 0


def _throw(state, action, obs, rng, info):
    miss = math.hypot(action["aim"][0] - 1 - state[0], action["aim"][1] / 4 - state[1])
    is_right = (0, 1, 2, 3)[action["tool"]] == state[2]
    if state[4] == 1:
        is_right = rng.integers(0, 2) == 0
    if state[4] == 2:
        miss = math.hypot(state[0], state[1])
    reward = is_right * max(1 - miss, 0.0) / STEPS
    if action["tool"] == state[3] or action["flip"][0]:
        reward = math.nan
    _show(state, obs, rng, info)
    return reward, False


@functools.cache
def darts(ignored=None):
    """Each throw pays for being near the target that is shown, but only with the tool that is shown. At best that is 1.

    One wrong tool is locked and `flip` must be 0, and to disobey is an error. With a part `ignored`, the tool is a
    random one that is not locked, or the aim is the centre.
    """
    return fastrl.CompiledEnv(
        _show,
        _throw,
        initial_state=[0, 0, 0, 0, IGNORED.index(ignored)],
        observation_space=spaces.Box(-1, 3, (4,)),
        action_space=spaces.Dict(_DART_PARTS),
        max_episode_steps=STEPS,
        info_keys=["action_mask"],
    )


def nested_actions(reverse=False):
    """Every kind of part."""
    hands = [
        spaces.MultiBinary(2),
        spaces.Box(-1, 1, (1, 1), np.float64),
        spaces.MultiDiscrete([2, 3], start=[-1, 5]),
    ]
    parts = [*_DART_PARTS[:2], ("hands", spaces.Tuple(hands))]
    return spaces.Dict(parts[::-1] if reverse else parts)


class Workshop(gymnasium.Env):
    """It fails on an action that is forbidden or not in its space, and pays a different amount for each entry.

    Its masks are `where` "info", "observation" or "method", in the `form` "sample" or "flat".
    """

    def __init__(self, where="info", form="sample", reverse=False, pay=1.0):
        self.where, self.form, self.reverse, self.pay = where, form, reverse, pay
        self.action_space = nested_actions(reverse)
        self.observation_space = spaces.Box(0, 3, (2,))
        if where == "observation":
            hands = spaces.Tuple([spaces.MultiBinary(4), spaces.MultiBinary(5)])
            by_part = spaces.Dict(tool=spaces.MultiBinary(3), hands=hands)
            mask = spaces.MultiBinary(12) if form == "flat" else by_part
            self.observation_space = spaces.Dict(seen=self.observation_space, action_mask=mask)
        if where == "method":
            self.action_masks = self._mask

    def _mask(self):
        tool = np.int8(np.arange(3) != self.locked)
        entries = np.int8([1, 1]), np.int8([0, 1, 1])
        bits = np.int8([self.bit == 0, self.bit == 1, 1, 1])
        if self.form == "flat":
            return np.concatenate([bits, *entries, tool] if self.reverse else [tool, bits, *entries])
        if self.where == "observation":
            return {"tool": tool, "hands": (bits, np.concatenate(entries))}
        return {"tool": tool, "aim": None, "hands": (np.int8([self.bit, 2]), None, entries)}

    def _shown(self):
        self.locked, self.bit = self.np_random.integers([3, 2])
        seen = np.float32([self.locked, self.bit])
        if self.where == "observation":
            return {"seen": seen, "action_mask": self._mask()}, {}
        return seen, {"action_mask": self._mask()} if self.where == "info" else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.np_random.integers(2, 5)
        return self._shown()

    def step(self, action):
        assert action in self.action_space, action
        bits, grip, entries = action["hands"]
        assert all([action["tool"] != self.locked + 1, bits[0] == self.bit, entries[1] != 5]), action
        reward = action["tool"] + action["aim"] @ [0.3, 0.7] + bits @ [2, 5] + grip.item() + entries @ [0.1, 0.01]
        self.left -= 1
        observation, info = self._shown()
        return observation, self.pay * reward, self.left <= 0, False, info
