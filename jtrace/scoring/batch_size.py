"""How many inputs go through a model at once."""

from jtrace.core import backend, checks
from jtrace.core.batching import input_values
from jtrace.graph import cost
from jtrace.graph.program import Program
from jtrace.inputs.example import Example

_IMAGE = 224 * 224 * 3
# A CPU call gets large scratch space as fresh pages, and faulting those in soon costs more than a larger batch saves.
_CPU_VALUES, _MOST_CPU_ROWS = 4 * _IMAGE, 256
# An accelerator is full at 512 passes through ResNet-18. A callback's cost cannot be seen, so its input stands in.
_ACCELERATOR_COST, _CALLBACK_VALUES, _MOST_ACCELERATOR_ROWS = 1.1e12, 256 * _IMAGE, 4096
_MEMORY_SHARE, _MOST_BYTES = 0.25, 8 * 2**30


def _rows_that_fill(program: Program, x: Example, gradients: bool) -> int:
    if backend.on_cpu():
        return min(_CPU_VALUES // input_values(x), _MOST_CPU_ROWS)
    if cost.calls_back(program.graph):
        rows = _CALLBACK_VALUES // input_values(x)
    else:
        rows = int(_ACCELERATOR_COST / (cost.graph_cost(program.graph) + 1))
    return min(rows // (2 if gradients else 1), _MOST_ACCELERATOR_ROWS)


def batch_limit(batch_size: int | None, program: Program, x: Example, *, gradients: bool = False) -> int:
    """The user's `batch_size`, or as many inputs as keep the device busy and fit into a part of its memory."""
    if batch_size is not None:
        return checks.count("batch_size", batch_size)
    room = min(_MEMORY_SHARE * backend.memory_bytes(), _MOST_BYTES)
    each = cost.gradient_bytes(program.graph) if gradients else cost.forward_bytes(program.graph)
    rows = max(min(_rows_that_fill(program, x, gradients), int(room / (each + 1))), 1)
    if backend.on_cpu():
        return rows
    devices = 1 if program.sharding is None else program.sharding.mesh.size
    power_of_two = 1 << (rows.bit_length() - 1)
    return devices * power_of_two
