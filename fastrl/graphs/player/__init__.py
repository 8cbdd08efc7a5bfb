"""Plays the graphs that TensorFlow defines in a kernel of our own. `playing.compile_scan` is the way in."""
