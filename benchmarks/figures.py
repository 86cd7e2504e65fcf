"""Redraws a figure of the two papers into OUT, from a folder of labelled images.

  trace-8   maps over grids, objectives and outputs     spi-1  sampled paths
  trace-9   all solvers, by evaluations and by time     spi-2  insertion curves and sequences
  trace-10  deletion sequences, and a GIF               spi-3  deletion curves and sequences
  trace-11  sanity checks                               spi-4  maps and curves (run it for each --model)
  trace-12  the area between MoRF and LeRF

--budget and --effort shrink the work. Figures of one image take the first after --skip.
"""

import argparse
import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import common
import jax
import numpy as np
from matplotlib.figure import Figure
from spi_table import SAMPLERS, TABLE

import jtrace
from jtrace import plot, search

KEY = jax.random.key(0)
OUTPUTS = {"TRACE-y": "logit", "TRACE-p": "probability"}
Figures = Iterator[tuple[str, Figure]]


def method(name: str, options: argparse.Namespace) -> Any:
    counts = {
        "spi": ("paths", 30),
        "guided_ig": ("steps", 200),
        "integrated_gradients": ("steps", 50),
        "rise": ("samples", 4000),
    }
    settings = {counts[name][0]: max(round(counts[name][1] * options.effort), 2)} if name in counts else {}
    return functools.partial(
        jtrace.METHODS[name], key=KEY, **settings | ({"budget": options.budget} if name == "trace" else {})
    )


def grid_of(rows: int, columns: int, width: float, height: float) -> tuple[Figure, Any]:
    figure = Figure((width * columns, height * rows), dpi=150, layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False)


def trace_8(model: Any, images: list[Any], options: argparse.Namespace) -> Figures:
    _, x, label = images[0]
    explain = functools.partial(method("trace", options), model, x, label)
    table = {
        objective: {
            f"{name} {side}x{side}": explain(objective=objective, features=side, output=output)
            for side, (name, output) in itertools.product(options.grids, OUTPUTS.items())
        }
        for objective in ("le-mo", "le", "mo")
    }
    yield "", plot.heatmaps(table, model.to_image(x))


def trace_9(model: Any, images: list[Any], options: argparse.Namespace) -> Figures:
    """A solver's time is its evaluations at the rate that it reached, warm."""
    solvers = {"default": None} | {name: make() for name, make in search.SOLVERS.items() if name != "exact"}
    solvers |= {"anneal, bubble-sort": search.anneal(graph="bubble"), "tabu, bubble-sort": search.tabu(graph="bubble")}
    budget = options.budget or 22_000
    marks, histories, rates = np.geomspace(100, budget, 80), {}, {}
    for name, solver in solvers.items():
        run = functools.partial(jtrace.trace, model, key=KEY, solver=solver, budget=budget, features=options.grids[1])
        jax.block_until_ready(run(*images[0][1:]))
        results: list[Any] = []
        seconds = common.seconds(
            lambda run=run, results=results: results.extend(run(x, label) for _, x, label in images) or results
        )
        rates[name] = sum(int(result.evaluations) for result in results) / seconds
        places = [np.searchsorted(result.history.evaluations, marks, "right") - 1 for result in results]
        scores = [
            np.where(place < 0, np.nan, result.history.scores[place])
            for place, result in zip(places, results, strict=True)
        ]
        histories[name] = search.History(marks, np.mean(scores, 0))
        mean = common.mean_and_error([float(result.score) for result in results])
        print(f"{name}: {mean}, {rates[name]:,.0f} evaluations/s", flush=True)
    figure, ((left, right),) = grid_of(1, 2, 5.5, 4)
    plot.convergence(histories, title="At equal evaluations", ax=left)
    plot.convergence(
        {name: search.History(marks / rates[name], history.scores) for name, history in histories.items()},
        title="At equal time",
        ax=right,
    )
    right.set_xlabel("seconds")
    yield "", figure


def trace_10(model: Any, images: list[Any], options: argparse.Namespace) -> Figures:
    figure, axes = grid_of(len(images[:5]), 2, 9, 1.6)
    for row, (_, x, label) in zip(axes, images, strict=False):
        for ax, (name, output) in zip(row, OUTPUTS.items(), strict=True):
            best = method("trace", options)(model, x, label, output=output)
            plot.sequence(best, model.to_image(x), title=name, ax=ax)
    plot.animation(best, model.to_image(x), options.out / "trace-10.gif")
    yield "", figure


def trace_11(model: Any, images: list[Any], options: argparse.Namespace) -> Figures:
    _, x, label = images[0]
    names = options.methods or ["trace", "spi", "gradient", "guided_backprop", "grad_cam"]
    for mode in ("independent", "cascading"):
        yield (
            f"-{mode}",
            plot.sanity(
                {name: jtrace.sanity_check(method(name, options), model, x, label, mode=mode) for name in names}
            ),
        )


def trace_12(model: Any, images: list[Any], options: argparse.Namespace) -> Figures:
    names = options.methods or ["trace", "spi", "integrated_gradients", "grad_cam", "occlusion", "random"]
    figure, axes = grid_of(2, len(names), 3.9, 3.3)
    for row, output in zip(axes, OUTPUTS.values(), strict=True):
        for ax, name in zip(row, names, strict=True):
            explain = functools.partial(method(name, options), model, output=output)
            scored = [jtrace.score_explanation(model, x, explain(x, label), output=output) for _, x, label in images]
            means = {curve: np.mean([getattr(one, curve) for one in scored], 0) for curve in ("lerf", "morf")}
            plot.area(dataclasses.replace(scored[0], **means), title=name, ax=ax)
            ax.sharey(row[0])
    yield "", figure


def spi_1(model: Any, images: list[Any], options: argparse.Namespace) -> Figures:
    centred = jtrace.paths.stick_breaking(0.01, functools.partial(jax.scipy.stats.norm.cdf, loc=0.5, scale=1 / 6))
    samplers = SAMPLERS | {"alpha_0.01, Gaussian base": centred}
    figure, (axes,) = grid_of(1, len(samplers), 2.8, 2.8)
    for ax, (name, sampler) in zip(axes, samplers.items(), strict=True):
        plot.paths(sampler, KEY, title=name.replace("_", " "), ax=ax)
    yield "", figure


def spi_games(games: list[str], model: Any, images: list[Any], options: argparse.Namespace) -> Figures:
    _, x, label = images[0]
    maps = {name: method(name, options)(model, x, label) for name in options.methods or TABLE}
    steps = max(round(len(x) * options.effort), 2)
    curves = {
        game: {name: getattr(jtrace, game)(model, x, one, protocol="rise", steps=steps) for name, one in maps.items()}
        for game in games
    }
    start = model.to_image(jtrace.references.rise_blur(x) if games == ["insertion"] else 0 * x)
    yield (
        "",
        plot.comparison(model.to_image(x), maps, curves, game=games[0] if len(games) == 1 else None, reference=start),
    )


FIGURES = {draw.__name__.replace("_", "-"): draw for draw in (trace_8, trace_9, trace_10, trace_11, trace_12, spi_1)}
FIGURES |= {
    f"spi-{number}": functools.partial(spi_games, games)
    for number, games in {2: ["insertion"], 3: ["deletion"], 4: ["insertion", "deletion"]}.items()
}


def main() -> None:
    arguments = common.parser(__doc__)
    arguments.add_argument("figures", nargs="+", choices=FIGURES, metavar="FIGURE")
    arguments.add_argument("--budget", type=int, help="for TRACE")
    arguments.add_argument("--effort", type=float, default=1, help="a share of the other methods' default counts")
    arguments.add_argument(
        "--grids", type=int, nargs=3, default=[4, 7, 14], help="of trace-8; trace-9 takes the second"
    )
    arguments.add_argument("--methods", nargs="+", choices=jtrace.METHODS)
    options = arguments.parse_args()
    model = jtrace.models.load(options.model, options.dtype)
    images = list(common.labelled_images(model, options))
    options.out.mkdir(parents=True, exist_ok=True)
    for name in options.figures:
        for suffix, figure in FIGURES[name](model, images, options):
            figure.savefig(options.out / f"{name}{suffix}.png")
            print("Wrote", options.out / f"{name}{suffix}.png", flush=True)


if __name__ == "__main__":
    main()
