"""An example, its features, and the reference that stands in for removed ones."""
