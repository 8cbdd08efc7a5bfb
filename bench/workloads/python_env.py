"""PPO on Gymnasium's own Acrobot, which every side steps in Python."""

from workloads._ppo import PPOWorkload

TARGET = 1
_WORKLOAD = PPOWorkload("Acrobot-v1", 8, rollout_steps=256, batch_size=256, epochs=4, iterations=2, engine="gymnasium")
ours, PEERS = _WORKLOAD.ours, {"sbx": _WORKLOAD.sbx, "stable_baselines3": _WORKLOAD.sb3}
