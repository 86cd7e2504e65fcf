"""What all else stands on: pytrees, compilation, checks, batches and loops."""
