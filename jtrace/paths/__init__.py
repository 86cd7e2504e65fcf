"""Path samplers for `jtrace.spi(path=...)`, and the integrator behind every method that sums gradients."""

from jtrace.paths.samplers import hypergeometric, sample, stick_breaking, straight

__all__ = ["hypergeometric", "sample", "stick_breaking", "straight"]
