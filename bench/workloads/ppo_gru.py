"""PPO on CartPole with a GRU, and otherwise the release's defaults. It races only the release."""

PEERS = {}
NUM_ENVS = 8
ROLLOUT_STEPS = 256


def ours():
    import fastrl

    # Spelled out, so that a change of the defaults does not change the work.
    network = {"hidden": (64, 64), "recurrent": "gru", "recurrent_size": 64, "sequence_length": 32}
    sizes = {"num_envs": NUM_ENVS, "rollout_steps": ROLLOUT_STEPS, "batch_size": 128, "epochs": 10}
    agent = fastrl.PPO("CartPole-v1", preset=False, **network, **sizes)
    while True:
        agent.learn(NUM_ENVS * ROLLOUT_STEPS)
        yield agent.steps, agent.updates
