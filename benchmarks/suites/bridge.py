"""What `from_torch` adds to a module's own time."""

import argparse
import functools
from collections.abc import Iterator

import common
import peers
from speed_page import Row

import jtrace
from jtrace.graph.tracing import trace_model
from jtrace.scoring.batch_size import batch_limit
from suites.timing import KEY, TARGET, photo


def bridge(options: argparse.Namespace) -> Iterator[Row]:
    """The time for each input inside `trace` and `spi`, as a multiple of the module's own in batches."""
    network = peers.network(options.model, not options.random_weights).to(memory_format=peers.torch.channels_last)
    model, x = jtrace.from_torch(network), photo(224)
    search = functools.partial(jtrace.trace, model, x, TARGET, budget=options.budget)
    integral = functools.partial(jtrace.spi, model, x, TARGET, key=KEY, paths=4, steps=18)
    for name, (call, count) in {"trace": (search, int(search().evaluations)), "spi": (integral, 66)}.items():
        rows = batch_limit(None, trace_model(model, x), x, gradients=name == "spi")
        bare = functools.partial(peers.bare, network, peers.tensor(x), rows, gradients=name == "spi")
        common.seconds(call if name == "spi" else bare)
        warm, own_time = common.in_turns([call, bare], options.patience)
        each, each_bare = warm / count, own_time / rows
        yield {"work": name, "model": options.model, "warm s": each, "bare s": each_bare, "cost": each / each_bare}
