"""Flax networks with timm's weights."""

import lazy_loader

# A run on a user's own model needs `labels` from here, but not Flax.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
