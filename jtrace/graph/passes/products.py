"""Keeping a CPU's dense layers apart from the work around them.

XLA fuses a layer norm into the matrix product after it, and then runs the product at half its speed.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jtrace.graph.nodes import Graph, Node, Value
from jtrace.graph.operations import PRODUCT
from jtrace.graph.walker import Builder, own_op, rewrite

_LEAST_POSITIONS = 16  # tokens or pixels; on a single row, fusing saves more than it costs


def _dense(batch: jax.Array, kernel: jax.Array, precision: Any) -> jax.Array:
    rows = jax.lax.optimization_barrier(batch.reshape(-1, len(kernel)))
    product = jax.lax.optimization_barrier(jnp.matmul(rows, kernel, precision=precision))
    return product.reshape(*batch.shape[:-1], -1)


def _is_dense(graph: Graph, node: Node) -> bool:
    """Whether it multiplies the channels of many positions by one fixed float32 matrix."""
    (x, kernel), (y,) = node.inputs, node.outputs
    over_channels = (((len(x.shape) - 1,), (0,)), ((), ()))
    if node.op.params["dimension_numbers"] != over_channels or len(kernel.shape) != 2:
        return False
    is_large = kernel.size > 0 and x.size >= _LEAST_POSITIONS * kernel.shape[0]
    is_float32 = x.dtype == kernel.dtype == y.dtype == jnp.float32
    return is_large and is_float32 and x in graph.varying and kernel not in graph.varying


def separate_products(graph: Graph) -> Graph:
    def rule(builder: Builder, node: Node) -> Sequence[Value] | None:
        if node.op.name != PRODUCT or not _is_dense(graph, graph.producers[node.outputs[0]]):
            return None
        form = own_op(_dense, precision=node.op.params["precision"])
        return builder.substitute(node, form, *node.inputs, batched=True)

    return rewrite(graph, rule)
