"""The loop that DQN, DDPG, TD3 and SAC share, and its parts."""
