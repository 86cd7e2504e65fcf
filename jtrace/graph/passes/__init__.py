"""Rewrites of a graph that change its speed and its rounding, and nothing else. `optimize.py` chains them."""
