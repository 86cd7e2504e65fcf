"""Searching on a Gaussian-process model of the set function, and measuring only the sets that it is unsure of."""
