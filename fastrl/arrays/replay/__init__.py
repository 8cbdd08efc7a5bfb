"""Replay memories. `fastrl.arrays` exports their names."""
