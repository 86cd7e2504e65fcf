"""Seeing that a model computes in half precision, and making it compute in float32."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jtrace.core.binding import Bound, bind
from jtrace.graph import walker
from jtrace.graph.function import trace_bound
from jtrace.graph.nodes import Graph, Node
from jtrace.graph.program import Program

_HALVES = (np.dtype(jnp.float16), np.dtype(jnp.bfloat16))


def _is_half(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype in _HALVES


def uses_half_precision(program: Program) -> bool:
    values = (value for node in program.graph.all_nodes() for value in node.outputs)
    return any(_is_half(getattr(value.aval, "dtype", None)) for value in values)


def _widened(array: Any) -> Any:
    return jnp.asarray(array, jnp.float32) if _is_half(getattr(array, "dtype", None)) else array


def _run_wide(node: Node, operands: list[Any]) -> Sequence[Any]:
    op = node.op
    if op.name == "relu":
        return [jax.nn.relu(_widened(operands[0]))]
    if op.primitive is None or op.bodies or not op.pure or op.name == "bitcast_convert_type":
        # These hold types of their own, and keep them.
        pairs = zip(operands, node.inputs, strict=True)
        return op.function(*(jnp.asarray(one, value.dtype) if _is_half(value.dtype) else one for one, value in pairs))
    params = {name: np.dtype(np.float32) if _is_half(param) else param for name, param in op.params.items()}
    results = op.primitive.bind(*map(_widened, operands), **params)
    return results if op.primitive.multiple_results else [results]


def _step(node: Node, operands: list[Any]) -> Sequence[Any]:
    with jax.named_scope(node.scope) if node.scope else contextlib.nullcontext():
        return _run_wide(node, operands)


def _outputs(graph: Graph, constants: list[Any], *inputs: Any) -> list[Any]:
    given = dict(zip((*graph.inputs, *graph.constants), (*inputs, *constants), strict=True))
    known = walker.walk(graph, given, _step)
    return [known[value] for value in graph.outputs]


def widen(program: Program) -> Program:
    """The same program with float32 in place of half precision, except inside loops and custom derivatives."""
    inputs = [jax.ShapeDtypeStruct(value.shape, value.dtype) for value in program.graph.inputs]
    graph, found, _ = trace_bound(bind(_outputs, program.graph, program.constants), Bound.__call__, *inputs)
    return dataclasses.replace(program, graph=graph, constants=[*program.constants, *found], derived=None)
