"""Keeping XLA's own convolutions quick inside its CPU loops.

Its fast routine wants NHWC inputs and HWIO kernels. It transposes other layouts to these only outside loops.
Inside one they run many times slower, and the gradient of any convolution has another layout. So this pass
alone works on a jaxpr, after differentiation.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxpr_as_fun

from jtrace.core import backend
from jtrace.graph.nodes import Graph
from jtrace.graph.operations import CONVOLUTION


def _channels_last(params: dict[str, Any], x: jax.Array, kernel: jax.Array) -> jax.Array:
    (batch, channel, *space), (out, into, *taps), result = params["dimension_numbers"]
    # The barriers keep XLA from folding the transposes back into the convolution.
    x, kernel = lax.optimization_barrier((x.transpose(batch, *space, channel), kernel.transpose(*taps, into, out)))
    y = lax.optimization_barrier(lax.conv_general_dilated_p.bind(x, kernel, **params | _fast_layout(x.ndim)))
    return jnp.moveaxis(y, (0, -1, *range(1, y.ndim - 1)), result)


def _fast_layout(rank: int) -> dict[str, Any]:
    activations = (0, rank - 1, *range(1, rank - 1))
    kernel = (rank - 1, rank - 2, *range(rank - 2))
    return {"dimension_numbers": lax.ConvDimensionNumbers(activations, kernel, activations)}


def _rewrite_equation(equation: JaxprEqn) -> JaxprEqn:
    if equation.primitive is not lax.conv_general_dilated_p:
        return equation.replace(params={name: _rewrite(value) for name, value in equation.params.items()})
    operands = [var.aval for var in equation.invars]
    if _fast_layout(len(equation.params["window_strides"]) + 2).items() <= equation.params.items():
        return equation
    (call,) = jax.make_jaxpr(jax.jit(functools.partial(_channels_last, equation.params)))(*operands).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)


def _rewrite(value: Any) -> Any:
    if isinstance(value, Jaxpr):
        return value.replace(eqns=[_rewrite_equation(equation) for equation in value.eqns])
    return value.replace(jaxpr=_rewrite(value.jaxpr)) if isinstance(value, ClosedJaxpr) else value


def in_fast_layout[T](graph: Graph, function: Callable[[], T]) -> T:
    """`function()`, which runs or differentiates `graph`, with every convolution in the fast layout."""
    left_to_xla = any(node.op.name == CONVOLUTION and not node.op.batched for node in graph.all_nodes())
    if not backend.on_cpu() or not left_to_xla:
        return function()
    program, shapes = jax.make_jaxpr(function, return_shape=True)()
    return jax.tree.unflatten(jax.tree.structure(shapes), jaxpr_as_fun(_rewrite(program))())
