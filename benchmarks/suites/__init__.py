"""The suites of `speed.py`. Each yields the rows of one table."""
