"""What an off-policy algorithm of your own is made from."""

from fastrl.graphs.library import tf
from fastrl.parts.agent import OffPolicyAgent
from fastrl.parts.registration import register
from fastrl.parts.settings import ContinuousSettings, DiscreteSettings, setting
from fastrl.parts.tools import Adam, Batch, Network

__all__ = [
    "Adam",
    "Batch",
    "ContinuousSettings",
    "DiscreteSettings",
    "Network",
    "OffPolicyAgent",
    "register",
    "setting",
    "tf",
]
