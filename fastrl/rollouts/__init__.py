"""Policy and environments in, experience out: batches of steps, whole episodes, evaluation."""
