"""The parts from which the on-policy algorithms are put together."""
