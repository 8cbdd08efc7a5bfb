"""HGAIL from scratch against flat GAIL, on an expert who keeps to one of two directions for ten steps at a time."""

from functools import partial

import numpy as np
import scipy.stats

import fastrl
from bench.ideas.idea import Idea
from bench.imitation import SHARP, STEPS, on_the_plane, plane, zigzags


def distance(algorithm, seed, **settings):
    """The Wasserstein distance between the policy's and the expert's mean climbs over ten steps."""
    demos = zigzags()
    agent = on_the_plane(getattr(fastrl, algorithm), demos, seed, **settings).learn(200_000)
    played = fastrl.record_demonstrations(agent.policy, plane(), episodes=100, deterministic=False)
    climbs = [np.reshape(each.actions[:, 1], (-1, STEPS // 10, 10)).mean(axis=2).ravel() for each in (played, demos)]
    return scipy.stats.wasserstein_distance(*climbs)


_FLAT = {name: value for name, value in SHARP.items() if not name.startswith("recognition")}
IDEAS = {
    "hgail": Idea(
        partial(distance, "HGAIL", code_interval=10, **SHARP),
        partial(distance, "GAIL", **_FLAT),
        "Flat GAIL",
        "Zigzags: distance from the expert's climbs",
        lower_is_better=True,
    ),
}
