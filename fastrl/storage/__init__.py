"""Checkpoints, the history of metrics, demonstrations and other projects' files."""
