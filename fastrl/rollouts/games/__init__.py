"""Plays games with several agents: for training, as batches of each agent's own steps, and for scores."""
