"""What an algorithm says of actions that it does not take."""

from gymnasium import Space, spaces

from fastrl.envs.spaces import has_parts


def unsupported(algorithm: str, needed: str, space: Space) -> ValueError:
    """It names the algorithms that take such actions."""
    if has_parts(space):
        others = "PPO, TRPO or another on-policy method, ES, GAIL or BC, which take Dict and Tuple actions"
    elif isinstance(space, spaces.Box):
        others = "DDPG, TD3, SAC, PPO or ES"
    else:
        others = "SAC, DQN, PPO or ES" if isinstance(space, spaces.Discrete) else "DQN, PPO or ES"
    return ValueError(f"{algorithm} needs {needed}, got {space}; use {others}")
