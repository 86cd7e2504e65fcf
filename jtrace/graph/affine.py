"""Runs of operations that scale and shift a value by constants, as a bias and batch norm do."""

from collections.abc import Iterator

import jax.numpy as jnp

from jtrace.graph.nodes import Graph, Node, Value
from jtrace.graph.operations import COPYING, REARRANGING

SCALING = ("mul", "div")
SHIFTING = ("add", "sub")


def constant_operand(graph: Graph, node: Node) -> Value | None:
    """The constant by which a node scales or shifts a value, if that is what it does."""
    if node.op.name not in (*SCALING, *SHIFTING):
        return None
    first, second = node.inputs
    if first in graph.varying:
        return None if second in graph.varying else second
    return first if node.op.name in ("add", "mul") and second in graph.varying else None


def affine_run(graph: Graph, value: Value) -> Iterator[Node]:
    """The nodes that scale, shift, convert or rearrange a value, for as long as nothing else reads it on the way."""
    while node := graph.only_reader(value):
        is_affine = node.op.name in REARRANGING | COPYING or constant_operand(graph, node) is not None
        if not is_affine or node.outputs[0].size != value.size:
            return
        if not all(jnp.issubdtype(one.dtype, jnp.floating) for one in (value, node.outputs[0])):
            return
        yield node
        (value,) = node.outputs
