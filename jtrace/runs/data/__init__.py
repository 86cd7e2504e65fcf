"""Data sets: where examples come from, their labels, and decoding them ahead of the devices."""
