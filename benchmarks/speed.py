"""Times jtrace beside its peers in one run, and writes OUT/BACKEND-DTYPE.json and .md.

  headline  TRACE and SPI against the papers' algorithms in PyTorch
  methods   every method and metric against Captum or a RISE-style loop, at equal work
  text      methods on DistilBERT against Captum
  solvers   every solver's evaluations a second against the bare network's
  overhead  a gradient inside spi against a bare one, for a bundled and a user's own network
  own       a user's ResNet-18 against the bundled one, and the price of tracing
  bridge    trace and spi through from_torch against the module's own rate
  command   the command line, cold and from the compilation cache

Where a whole run would take hours, as the papers' algorithms do on a CPU, a peer's time is extrapolated from
slices. Timing needs no trained weights: --random-weights works without a download.
"""

import os
import pkgutil

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU

import common
from families import IMAGE_FAMILIES
from speed_page import Page

# Each suite's module is imported when it runs, so that those without a peer need no PyTorch.
SUITES = {name: name for name in ("command", "headline", "methods", "text", "bridge")}
SUITES |= dict.fromkeys(["solvers", "overhead", "own"], "overheads")


def main() -> None:
    arguments, backend = common.parser(__doc__, data=False), common.device()[0]
    on_cpu = backend == "cpu"
    arguments.add_argument("suites", nargs="*", default=list(SUITES), metavar="SUITE")
    arguments.add_argument("--models", nargs="+", default=[*IMAGE_FAMILIES, "resnet50", "mlp"])
    arguments.add_argument("--sizes", nargs="+", type=int, default=[224, 32, 448])
    arguments.add_argument("--interfaces", nargs="+", default=["eager", "jit", "vmap"])
    arguments.add_argument("--only", nargs="+", help="these methods or solvers")
    arguments.add_argument("--grids", nargs="+", type=int, default=[7, 14])
    arguments.add_argument("--samples", type=int, default=31 if on_cpu else 899, help="passes of a sampling method")
    arguments.add_argument("--budget", type=int, default=600 if on_cpu else 22_000, help="for the solvers")
    arguments.add_argument(
        "--headline-budgets", nargs="+", type=int, default=[1000, 4000], help="for TRACE against annealing, at 7x7"
    )
    arguments.add_argument("--images", type=int, default=2 if on_cpu else 4, help="under vmap")
    arguments.add_argument("--patience", type=float, default=1, help="seconds of warm calls for each figure")
    arguments.add_argument("--random-weights", action="store_true")
    options = arguments.parse_args()

    page = Page(options.out / f"{backend}-{options.dtype}", common.machine())
    # Commands need the device, so they run before this process takes it.
    for suite in sorted(options.suites, key=lambda suite: suite != "command"):
        for row in pkgutil.resolve_name(f"suites.{SUITES[suite]}:{suite}")(options):
            print(row, flush=True)
            page.add(suite, row)


if __name__ == "__main__":
    main()
