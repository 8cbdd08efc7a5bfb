"""One file for each algorithm, with its settings, its loss, its learner and its agent."""
