"""A run's folder: its manifest, its rows, and who may write to it."""
