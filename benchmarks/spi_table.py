"""The SPI paper's table: insertion and deletion by pixel, on the true label's probability.

Maps are kept in OUT/maps, so a second run with other --steps only plays the games again.
With --paths it compares the path samplers of the paper's appendix A.
"""

import functools

import common
import jax
import numpy as np
import pandas as pd

import jtrace
from jtrace import paths
from jtrace.cli.settings import QUICK_SPI

METHODS = jtrace.METHODS | {"spi_quick": functools.partial(jtrace.spi, **QUICK_SPI)}
TABLE = ["input_x_gradient", "guided_backprop", "integrated_gradients", "full_grad", "guided_ig", "spi"]
SAMPLERS = {
    "alpha_10": paths.stick_breaking(10),
    "alpha_0.01": paths.stick_breaking(0.01),
    "hypergeometric_uniform": paths.hypergeometric("uniform"),
    "hypergeometric_gaussian": paths.hypergeometric("gaussian"),
}
GAMES = {
    "insertion from blur": jtrace.insertion,
    "insertion from zero": functools.partial(jtrace.insertion, reference=0),
    "deletion": jtrace.deletion,
}


def main() -> None:
    arguments = common.parser(__doc__)
    arguments.add_argument("--methods", nargs="+", default=TABLE, choices=METHODS)
    arguments.add_argument("--games", nargs="+", default=list(GAMES), choices=GAMES)
    arguments.add_argument("--steps", type=int, help="steps of each game; by default RISE's, one for each row")
    arguments.add_argument("--paths", type=int, help="compare samplers, with this many paths each")
    options = arguments.parse_args()
    model = jtrace.models.load(options.model, options.dtype)
    methods = {name: METHODS[name] for name in options.methods}
    if options.paths:
        sampled = functools.partial(jtrace.spi, paths=options.paths)
        methods = {f"{name}_x{options.paths}": functools.partial(sampled, path=path) for name, path in SAMPLERS.items()}

    rows = []
    for number, (image, x, label) in enumerate(common.labelled_images(model, options), options.skip):
        for name, method in methods.items():
            file = options.out / "maps" / options.model / name / f"{image}.npy"
            if not file.exists():
                file.parent.mkdir(parents=True, exist_ok=True)
                np.save(file, method(model, x, label, key=jax.random.key(number)).values)
            settings = {"protocol": "rise", "steps": options.steps}
            areas = {game: float(GAMES[game](model, x, np.load(file), label, **settings).auc) for game in options.games}
            rows.append({"image": image, "method": name, **areas})
            print(rows[-1], flush=True)
        common.save(options, f"spi_{'paths' if options.paths else 'table'}_{options.steps or 'rise'}", rows)

    print("| Method |", " | ".join(options.games), "|")
    for name in methods:
        cells = [common.mean_and_error([row[game] for row in rows if row["method"] == name]) for game in options.games]
        print(f"| {name} |", " | ".join(cells), "|")
    areas = pd.DataFrame(rows).set_index(["method", "image"])
    for name in (one for one in methods if one != "spi" and "spi" in methods):
        leads = areas.loc[name] - areas.loc["spi"]
        print(f"| {name} minus spi, paired |", " | ".join(map(common.mean_and_error, leads.to_numpy().T)), "|")


if __name__ == "__main__":
    main()
