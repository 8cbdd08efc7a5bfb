"""Runs a traced step over minibatches. It knows nothing of RL, and no other folder imports TensorFlow."""
