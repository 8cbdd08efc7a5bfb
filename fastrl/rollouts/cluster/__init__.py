"""Running environments on Ray."""
