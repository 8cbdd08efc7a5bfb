"""Errors, argument checks, threads and the file container, which every other layer uses."""
