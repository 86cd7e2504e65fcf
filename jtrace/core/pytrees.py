"""Frozen dataclasses that JAX can look into."""

import dataclasses
from collections.abc import Iterable
from typing import Any, dataclass_transform

import jax
import numpy as np


def static(**kwargs: Any) -> Any:
    """A field that is part of the compilation's key and not a leaf."""
    return dataclasses.field(metadata={"static": True}, **kwargs)


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def pytree[T](cls: type[T]) -> type[T]:
    has_own_repr = cls.__repr__ is not object.__repr__
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False, repr=not has_own_repr)(cls))


def choose[T](condition: jax.Array, yes: T, no: T) -> T:
    """`jnp.where` on every leaf, for a scalar condition."""
    return jax.tree.map(lambda a, b: jax.numpy.where(condition, a, b), yes, no)


def take[T](tree: T, index: Any) -> T:
    """Indexes the first axis of every leaf."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def stacked[T](trees: list[T]) -> T:
    """Trees of one structure as one, whose leaves are NumPy arrays with one more axis in front."""
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def types_of(tree: Any) -> tuple[Any, ...]:
    """Equal for trees that can be stacked, and that share compiled code."""
    leaves, structure = jax.tree.flatten(tree)
    return structure, *((leaf.shape, leaf.dtype) for leaf in leaves)


def flat(tree: Any) -> np.ndarray:
    """The values of all leaves in one row."""
    return np.hstack([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def shaped_like(tree: Any, leaves: Iterable[Any]) -> Any:
    """A tree of the same structure with these leaves."""
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)
