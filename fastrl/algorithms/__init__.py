"""One file for each algorithm: its settings and its iteration. `core` holds what they share."""
