"""The one walk over a graph, and its three uses: running, running on a batch, and rewriting."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jtrace.graph.nodes import Graph, Node, Op, Value

Step = Callable[[Node, list[Any]], Sequence[Any]]


def _literal(value: Value) -> Any:
    return value.literal


def walk(graph: Graph, given: Mapping[Value, Any], step: Step, absent: Callable[[Value], Any] = _literal) -> dict:
    """What every value stands for, where `step(node, operands)` says that for a node's results.

    Values may stand for arrays, for other values or for facts. `absent` covers literals and all that is not given.
    """
    known = dict(given)

    def read(value: Value) -> Any:
        return known[value] if value in known else absent(value)

    for node in graph.nodes:
        results = step(node, [read(value) for value in node.inputs])
        known.update(zip(node.outputs, results, strict=True))
    return known | {value: read(value) for value in graph.outputs}


def _outputs(graph: Graph, arrays: Sequence[Any], step: Step) -> list[Any]:
    known = walk(graph, dict(zip((*graph.inputs, *graph.constants), arrays, strict=True)), step)
    return [known[value] for value in graph.outputs]


def run(graph: Graph, inputs: Sequence[Any], constants: Sequence[Any] = ()) -> list[jax.Array]:
    """The outputs for inputs of the shapes that were traced."""
    outputs = _outputs(graph, [*inputs, *constants], lambda node, operands: node.op.function(*operands))
    return [jnp.asarray(output) for output in outputs]


def _one_at_a_time(op: Op, operands: list[Any], varying: list[bool]) -> Sequence[Any]:
    def run_row(rows: list[Any]) -> Sequence[Any]:
        return op.function(*(operand if row is None else row for operand, row in zip(operands, rows, strict=True)))

    return jax.lax.map(
        run_row, [operand if varies else None for operand, varies in zip(operands, varying, strict=True)]
    )


def run_batch(graph: Graph, batches: Sequence[jax.Array], constants: Sequence[Any]) -> list[jax.Array]:
    """`run` for each of n examples. Inputs and outputs have one more axis, in front."""

    def step(node: Node, operands: list[Any]) -> Sequence[Any]:
        varying = [value in graph.varying for value in node.inputs]
        if node.op.batched or not any(varying):
            return node.op.function(*operands)
        try:
            return jax.vmap(node.op.function, [0 if varies else None for varies in varying])(*operands)
        except NotImplementedError:  # a callback or a foreign primitive without a rule for vmap
            return _one_at_a_time(node.op, operands, varying)

    outputs = _outputs(graph, [*batches, *constants], step)
    return [
        output if value in graph.varying else jnp.broadcast_to(output, (len(batches[0]), *value.shape))
        for value, output in zip(graph.outputs, outputs, strict=True)
    ]


def _needed(graph: Graph, results: Iterable[Value], given: Sequence[Value], keep_effects: bool) -> tuple[Node, ...]:
    wanted, nodes = set(results).difference(given), []
    for node in reversed(graph.nodes):
        if not wanted.isdisjoint(node.outputs) or (keep_effects and not node.op.pure):
            nodes.append(node)
            wanted.update(value for value in node.inputs if value not in given)
    return tuple(reversed(nodes))


def pruned(graph: Graph) -> Graph:
    """The graph without the nodes whose results nothing reads."""
    return dataclasses.replace(graph, nodes=_needed(graph, graph.outputs, (), keep_effects=True))


def section(graph: Graph, inputs: Sequence[Value], outputs: Sequence[Value]) -> Graph:
    """The part of a graph that leads from some of its values to others."""
    return Graph(tuple(inputs), graph.constants, _needed(graph, outputs, inputs, keep_effects=False), tuple(outputs))


def own_op(function: Callable[..., Any], **settings: Any) -> Op:
    """A function of jtrace's as an operation with one result. Its settings must be hashable."""

    def listed(*operands: Any) -> list[Any]:
        return [function(*operands, **settings)]

    return Op(function.__name__, settings, listed, (function, *settings.items()))


class Builder:
    """The nodes of a graph that is being written."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []

    def keep(self, node: Node) -> Sequence[Value]:
        self.nodes.append(node)
        return node.outputs

    def call(self, function: Callable[..., Any], *operands: Value, **settings: Any) -> Value:
        """Adds `function(*operands, **settings)`, and returns its result."""
        types = [jax.ShapeDtypeStruct(value.shape, value.dtype) for value in operands]
        shape = jax.eval_shape(functools.partial(function, **settings), *types)
        result = Value(jax.core.ShapedArray(shape.shape, shape.dtype))
        self.nodes.append(Node(own_op(function, **settings), operands, (result,)))
        return result

    def substitute(self, node: Node, form: Op, *operands: Value, batched: bool = False) -> Sequence[Value]:
        """Adds another way to compute a node, under the node's own name and params."""
        op = dataclasses.replace(node.op, function=form.function, content=(node.op.content, form.content))
        return self.keep(node._replace(op=dataclasses.replace(op, batched=batched), inputs=operands))


Rule = Callable[[Builder, Node], Sequence[Value] | None]
"""Adds what replaces a node and returns the values that take the place of its outputs, or returns None to keep it."""


def rewrite(graph: Graph, rule: Rule, extra_outputs: Sequence[Value] = ()) -> Graph:
    """The graph with `rule` applied to each node. A node reaches it with its old outputs and its new inputs."""
    builder = Builder()

    def step(node: Node, operands: list[Value]) -> Sequence[Value]:
        node = node._replace(inputs=tuple(operands))
        replaced = rule(builder, node)
        return builder.keep(node) if replaced is None else replaced

    renamed = walk(graph, {}, step, absent=lambda value: value)
    outputs = (*(renamed[value] for value in graph.outputs), *extra_outputs)
    return pruned(dataclasses.replace(graph, nodes=tuple(builder.nodes), outputs=outputs))
