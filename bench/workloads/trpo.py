"""TRPO on CartPole with sb3-contrib's default work: separate 64x64 tanh networks, 2,048 steps an iteration,
15 conjugate-gradient iterations, and 10 epochs of the value network in minibatches of 128.

PyTorch runs on one thread, which is its faster setting here.
"""

TARGET = 1
STEPS = 2048


def ours():
    import fastrl

    agent = fastrl.TRPO(
        "CartPole-v1",
        preset=False,
        hidden=(64, 64),
        num_envs=1,
        rollout_steps=STEPS,
        batch_size=128,
        epochs=10,
        cg_iterations=15,
        cg_damping=0.1,
        line_search_steps=10,
        normalize_observations=False,
        normalize_rewards=False,
    )
    while True:
        agent.learn(STEPS)
        yield agent.steps, agent.updates


def theirs():
    import torch
    from sb3_contrib import TRPO

    torch.set_num_threads(1)  # Its faster setting.
    model = TRPO(
        "MlpPolicy", "CartPole-v1", n_steps=STEPS, batch_size=128, n_critic_updates=10, cg_max_steps=15, seed=0
    )
    while True:
        model.learn(STEPS, reset_num_timesteps=False)
        yield model.num_timesteps, model._n_updates


PEERS = {"sb3_contrib": theirs}
