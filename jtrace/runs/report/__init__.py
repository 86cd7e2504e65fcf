"""A run's tables and its page."""
