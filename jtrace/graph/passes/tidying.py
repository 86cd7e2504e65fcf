"""The form that the other passes expect."""

import dataclasses
from collections.abc import Sequence

from jtrace.graph.nodes import Graph, Node, Value
from jtrace.graph.walker import Builder, rewrite


def tidy(graph: Graph) -> Graph:
    """The graph without names and unread values, and with all work on weights ahead of the work on inputs."""

    def drop_names(builder: Builder, node: Node) -> Sequence[Value]:
        return node.inputs if node.op.name == "name" else builder.keep(node._replace(scope=""))

    graph = rewrite(graph, drop_names)
    # Effects keep their order.
    pinned = graph.downstream([*graph.inputs, *(v for node in graph.nodes if not node.op.pure for v in node.outputs)])
    nodes = sorted(graph.nodes, key=lambda node: not node.op.pure or not pinned.isdisjoint(node.inputs))
    return dataclasses.replace(graph, nodes=tuple(nodes))
