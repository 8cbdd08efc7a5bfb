"""Other widths, depths, activations and batch sizes, to show that the gain is not that of one tuned shape."""

from workloads._off_policy import OffPolicyWorkload
from workloads._ppo import PPOWorkload

_WORKLOADS = {
    "ppo-one-layer": PPOWorkload("CartPole-v1", 4, 250, 50, epochs=8, iterations=16, hidden=(37,), activation="relu"),
    "ppo-deep": PPOWorkload("Pendulum-v1", 8, 125, 200, epochs=5, iterations=8, hidden=(100, 50, 25), activation="elu"),
    "ppo-broad": PPOWorkload("Acrobot-v1", 16, 128, 512, epochs=4, iterations=4, hidden=(256, 128)),
    "dqn": OffPolicyWorkload("DQN", "Acrobot-v1", 100, 16, 8, steps=2000, hidden=(120, 84), activation="lrelu"),
    "td3": OffPolicyWorkload("TD3", "Pendulum-v1", 100, 50, 50, steps=100, hidden=(400, 300)),
    "sac": OffPolicyWorkload("SAC", "Pendulum-v1", 75, 8, 8, steps=800, hidden=(48, 48, 48), activation="tanh"),
}
CASES = {name: workload.ours for name, workload in _WORKLOADS.items()}
