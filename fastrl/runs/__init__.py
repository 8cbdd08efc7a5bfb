"""Run folders: the config file, logs, progress, plots and video."""
