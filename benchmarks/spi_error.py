"""How far each SPI estimator lies from the mean over many paths, as a relative error in norm.

Two independent estimates a and b of one mean m give its error without m itself: the squared error of each is
|a - b|^2 / 2, and |m|^2 is a . b, on average. Each estimator is measured against its own limit, and the last
figure is the distance between the two limits.
"""

import common
import jax
import numpy as np

import jtrace

ESTIMATES = {"paths, 30 x 30": {}, "marginal, 300 gradients": {"estimator": "marginal", "paths": 10}}


def main() -> None:
    options = common.parser(__doc__).parse_args()
    model = jtrace.models.load(options.model, options.dtype)
    rows = []
    for _, x, label in common.labelled_images(model, options):
        pairs = {
            name: [
                np.float64(jtrace.spi(model, x, label, key=jax.random.key(2 * i + k), **settings).values).ravel()
                for k in range(2)
            ]
            for i, (name, settings) in enumerate(ESTIMATES.items())
        }
        (a, b), (c, d) = pairs.values()
        rows.append(
            {name: np.sqrt((one - other) @ (one - other) / 2 / (one @ other)) for name, (one, other) in pairs.items()}
        )
        rows[-1]["between the limits"] = np.sqrt(max((a - c) @ (b - d), 0) / (a @ b))
        print(rows[-1], flush=True)
    common.save(options, "spi_error", rows)
    for name in rows[0]:
        print(name, common.mean_and_error([row[name] for row in rows]))


if __name__ == "__main__":
    main()
