"""Reward sources: rewards that are learned or computed beside the environment's, for any on-policy learner."""

from fastrl.rewards.diversity import Diversity
from fastrl.rewards.novelty import RND, Autoencoder
from fastrl.rewards.source import Context, RewardSource
from fastrl.rewards.steps import Steps

__all__ = ["RND", "Autoencoder", "Context", "Diversity", "RewardSource", "Steps"]
