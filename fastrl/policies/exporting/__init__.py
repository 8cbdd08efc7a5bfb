"""A policy as the graph that `fastrl.export` writes: all that lies around its network."""
