"""The Agent, and the parts from which algorithms are put together."""
