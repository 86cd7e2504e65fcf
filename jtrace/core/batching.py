"""The size of an input, and how work is cut into equal chunks."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jtrace.core import backend

_VALUES_PER_TOKEN = 1024
SMALL_INPUT = 2**14
"""Below this many values in an input, the overhead of a call matters."""


def input_values(x: Any) -> int:
    """How many numbers a model works on for one example. Whole numbers are taken for tokens, which it embeds."""
    leaves = jax.tree.leaves(x)
    real = sum(leaf.size for leaf in leaves if jnp.issubdtype(leaf.dtype, jnp.floating))
    tokens = max((leaf.size for leaf in leaves if not jnp.issubdtype(leaf.dtype, jnp.floating)), default=0)
    return real + _VALUES_PER_TOKEN * tokens


def is_slow(x: Any) -> bool:
    """Whether a batch of such inputs probably takes far longer than a call from the host."""
    return backend.on_cpu() and input_values(x) >= SMALL_INPUT


def even_chunks(total: int, limit: int) -> tuple[int, int]:
    """The number and size of the fewest equal chunks, none above `limit`, that hold `total` items."""
    chunks = math.ceil(total / limit)
    return chunks, math.ceil(total / max(chunks, 1))


def chunked_cost(chunks: int, size: int, limit: int) -> float:
    """The time of these chunks, padding included, in items. A call costs about a sixteenth of a full batch."""
    return chunks * (size + limit / 16)


def snug_chunks(total: int, limit: int) -> tuple[int, int]:
    """Like `even_chunks`, with smaller ones where that saves more padding than the extra calls cost."""
    options = (even_chunks(total, size) for size in range(limit, limit // 2, -1 - limit // 64))
    return min(options, key=lambda option: chunked_cost(option[0], option[1], limit))
