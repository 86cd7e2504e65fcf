"""The default solver's Le-Mo score at a budget, beside the scores in a file of reference runs or the paper's annealing.

The default reference has ImageNet's validation images 1-50 for ResNet-18 at 7x7. It is JSON:
 {"images": [{"image": name, solver: {"score": s, "order": [...]}, ...}]}.
"""

from pathlib import Path

import common
import jax

import jtrace


def main() -> None:
    arguments = common.parser(__doc__)
    arguments.add_argument("--budget", type=int)
    arguments.add_argument("--grid", type=int, default=7)
    arguments.add_argument("--reference", type=Path, default=common.TRACE_REFERENCE)
    arguments.add_argument("--rescore", metavar="SOLVER", help="score that solver's stored orders, with no search")
    arguments.add_argument("--anneal", action="store_true", help="run the appendix's annealing too (hours on a CPU)")
    options = arguments.parse_args()
    model = jtrace.models.load(options.model, options.dtype)
    is_stored_case = (options.model, options.grid) == ("resnet18", 7) or options.reference != common.TRACE_REFERENCE
    references = common.reference_runs(options.reference) if is_stored_case else {}

    rows = []
    for name, x, label in common.labelled_images(model, options):
        known = references.get(name, {})
        if options.rescore:
            result = jtrace.score_order(model, x, known[options.rescore]["order"], label, features=options.grid)
        else:
            result = jtrace.trace(model, x, label, features=options.grid, budget=options.budget)
        scores = {"jtrace": float(result.score)} | {solver: run["score"] for solver, run in known.items()}
        if options.anneal:
            settings = {"solver": jtrace.search.anneal(keep="last"), "key": jax.random.key(len(rows))}
            scores["annealing"] = float(jtrace.trace(model, x, label, features=options.grid, **settings).score)
        print(
            name,
            int(result.evaluations),
            {solver: round(score, 4) for solver, score in scores.items()},
            flush=True,
        )
        history = [part.tolist() for part in result.history or ()]
        rows.append({"image": name, "evaluations": int(result.evaluations), "scores": scores, "history": history})
        common.save(options, f"trace_{options.grid}_{options.rescore or options.budget or 'default'}", rows)

    print("evaluations", common.mean_and_error([row["evaluations"] for row in rows]))
    for solver in rows[0]["scores"]:
        paired = [row["scores"] for row in rows if solver in row["scores"]]
        leads = [scores["jtrace"] - scores[solver] for scores in paired]
        mean = common.mean_and_error([scores[solver] for scores in paired])
        print(
            f"{solver}: {mean}; jtrace leads by {common.mean_and_error(leads)}; largest gap {max(map(abs, leads)):.5f}"
        )


if __name__ == "__main__":
    main()
