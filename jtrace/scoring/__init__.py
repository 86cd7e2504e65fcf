"""The score of one target, its gradient, and the one function from masks to scores."""
