"""Compiled twins of Gymnasium's classic-control tasks."""

from collections.abc import Callable

from fastrl.envs.classic.acrobot import acrobot
from fastrl.envs.classic.cartpole import cartpole
from fastrl.envs.classic.mountain_car import mountain_car, mountain_car_continuous
from fastrl.envs.classic.pendulum import pendulum
from fastrl.envs.compiled import CompiledEnv

# By the entry point that each one matches. They take the original's keyword arguments.
TWINS: dict[str, Callable[..., CompiledEnv]] = {
    f"gymnasium.envs.classic_control.{original}": twin
    for original, twin in {
        "acrobot:AcrobotEnv": acrobot,
        "cartpole:CartPoleEnv": cartpole,
        "continuous_mountain_car:Continuous_MountainCarEnv": mountain_car_continuous,
        "mountain_car:MountainCarEnv": mountain_car,
        "pendulum:PendulumEnv": pendulum,
    }.items()
}
