"""Demonstrations: the object, the layouts that other projects store them in, and the files beneath those."""
