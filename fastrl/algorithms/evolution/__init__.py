"""The parts of evolution strategies."""
