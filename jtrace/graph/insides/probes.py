"""Getting at the gradient with respect to values inside a graph."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jtrace.graph import walker
from jtrace.graph.nodes import Graph, Node, Value
from jtrace.graph.walker import Builder


def _nudged(value: jax.Array, nudge: jax.Array) -> jax.Array:
    return value + nudge.astype(value.dtype)


def with_nudges(graph: Graph, values: Sequence[Value], extra_outputs: Sequence[Value] = ()) -> Graph:
    """The graph with one more float32 input for each value, which is added to it and so has its gradient."""
    nudges = {value: Value(jax.core.ShapedArray(value.shape, jnp.float32)) for value in values}

    def rule(builder: Builder, node: Node) -> Sequence[Value]:
        return [builder.call(_nudged, one, nudges[one]) if one in nudges else one for one in builder.keep(node)]

    graph = dataclasses.replace(graph, inputs=(*graph.inputs, *nudges.values()))
    return walker.rewrite(graph, rule, extra_outputs)


def zero_nudges(graph: Graph) -> list[jax.Array]:
    """Nudges that change nothing, as batches of one."""
    return [jnp.zeros((1, *value.shape), jnp.float32) for value in graph.inputs[1:]]
