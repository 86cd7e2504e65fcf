"""Explain a JAX classifier's predictions, and measure how good explanations are."""

import lazy_loader

# Names load on first use, so that `jtrace --help` does not wait for JAX. They are listed in __init__.pyi.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
