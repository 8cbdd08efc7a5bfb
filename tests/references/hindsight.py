"""Hindsight replay, one step at a time."""


def outcomes(episode, t, goal, judge, n_step, gamma):
    """(reward, discount, the last step summed) for step t under `goal`. `judge(step, goal)` is (reward, terminated)."""
    total, discount = 0.0, 1.0
    for last in range(t, min(t + n_step, len(episode))):
        reward, terminated = judge(episode[last], goal)
        total += discount * reward
        discount *= gamma
        if terminated:
            return total, 0.0, last
    return total, discount, last
