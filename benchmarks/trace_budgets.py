"""Score against evaluations for the default solver, the beam with reinsertion, and annealing: OUT/budgets.png.

Each point is a search of its own at that budget. Rows are kept in OUT/budgets.csv, and a run adds what is missing,
so give each model, objective and kind of features a folder of its own.
"""

import argparse
import itertools

import common
import jax
import pandas as pd
from matplotlib.figure import Figure

import jtrace
from jtrace.inputs.features import grid
from jtrace.scoring.masks import make_masker, with_table
from jtrace.search.solving import carry_out, make_plan

COLUMNS = ["image", "solver", "budget", "evaluations", "score"]
LABELS = {"default": "default", "beam": "beam with reinsertion", "annealing": "annealing, cooled to fit"}


def search(masker, name: str, budget: int, options: argparse.Namespace) -> jtrace.search.Solution:
    """What `jtrace.trace` does, but with one table of activations for all of an image's searches."""
    solver = jtrace.search.anneal() if name == "annealing" else None
    is_probability = options.output == "probability"
    plan = make_plan(masker.features.size, options.objective, solver, budget, is_probability, None, name == "default")
    return carry_out(plan, masker, solver and jax.random.key(0), masker.batch, False, slow=True)


def draw(rows: pd.DataFrame) -> Figure:
    """The means over those images that every solver has done at every budget."""
    scores = rows.pivot(index="image", columns=["solver", "budget"], values="score").dropna()
    ax = Figure((5.5, 3.6), dpi=150, layout="constrained").add_subplot()
    for name in (name for name in LABELS if name in scores):
        ax.plot(scores[name].mean().sort_index(), marker="o", label=LABELS[name])
    budgets = sorted(set(rows["budget"]))
    ax.set(xscale="log", xlabel="budget of evaluations", ylabel=f"mean score, {len(scores)} images")
    ax.set_xticks(budgets, [f"{budget:,}" for budget in budgets])
    ax.minorticks_off()
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(frameon=False)
    return ax.figure


def main() -> None:
    arguments = common.parser(__doc__)
    arguments.add_argument("--budgets", nargs="+", type=int, default=[500, 1000, 2000, 4000])
    arguments.add_argument("--solvers", nargs="+", choices=list(LABELS), default=list(LABELS))
    arguments.add_argument("--objective", default="le-mo")
    arguments.add_argument("--output", default="probability")
    arguments.add_argument("--grid", type=int, default=7)
    arguments.add_argument("--superpixels", type=int, help="about this many, in place of the grid")
    arguments.add_argument("--size", type=int, help="pixels a side, in place of the model's own")
    options = arguments.parse_args()
    model, path = jtrace.models.load(options.model, options.dtype), options.out / "budgets.csv"
    options.out.mkdir(parents=True, exist_ok=True)
    if not path.exists():
        path.write_text(",".join(COLUMNS) + "\n")

    for image, x, label in common.labelled_images(model, options):
        done = set(pd.read_csv(path).query("image == @image")[["solver", "budget"]].itertuples(index=False, name=None))
        if todo := [job for job in itertools.product(options.solvers, options.budgets) if job not in done]:
            x = jax.image.resize(x, (options.size, options.size, 3), "bilinear") if options.size else x
            features = grid(x, options.grid)
            if options.superpixels:
                features = jtrace.superpixels(model.to_image(x), options.superpixels)
            masker = make_masker(model, x, label, options.output, None, features, None)
            masker = with_table(masker, sum(budget for _, budget in todo))
            for name, budget in todo:
                result = search(masker, name, budget, options)
                with path.open("a") as file:
                    print(image, name, budget, int(result.evaluations), f"{result.score:.4f}", sep=",", file=file)

    rows = pd.read_csv(path)
    print(
        rows.groupby(["solver", "budget"]).agg(
            images=("score", "size"), evaluations=("evaluations", "mean"), score=("score", "mean")
        )
    )
    draw(rows).savefig(options.out / "budgets.png")


if __name__ == "__main__":
    main()
