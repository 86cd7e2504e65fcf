"""What `evaluate` adds to the work itself.

scale       time and peak memory of 5,000 and of 50,000 image files with a tiny model, each in a new process
throughput  a run's rate against the bare jitted method and its four curves
"""

import argparse
import io
import multiprocessing
import resource
import tempfile
import time
from pathlib import Path

import common
import jax
import numpy as np
from PIL import Image

import jtrace


def _tiny_run(count: int) -> dict[str, float]:
    random = np.random.default_rng(0)
    model = jtrace.bind(
        lambda weights, batch: batch.reshape(len(batch), -1) @ weights, random.standard_normal((192, 10), np.float32)
    )
    with tempfile.TemporaryDirectory() as folder:
        for index in range(count):
            if index < 100 or index % 100 == 0:
                Image.fromarray(random.integers(256, size=(8, 8, 3), dtype=np.uint8)).save(file := io.BytesIO(), "PNG")
            Path(folder, f"{index}.png").write_bytes(file.getvalue())
        start = time.perf_counter()
        rows = jtrace.evaluate(
            model,
            folder,
            "gradient",
            Path(folder, ".run"),
            features=2,
            preprocess=lambda image: image / np.float32(255),
        )
        seconds = time.perf_counter() - start
    return {
        "images": len(rows),
        "seconds": seconds,
        "peak MiB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
    }


def scale(options: argparse.Namespace) -> list[dict[str, float]]:
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        return pool.map(_tiny_run, [5_000, 50_000], chunksize=1)


def throughput(options: argparse.Namespace) -> dict[str, float]:
    model, method = jtrace.models.load(options.model, options.dtype), jtrace.METHODS[options.method]

    @jax.jit
    def bare(model, x, label):
        result = method(model, x, label, key=jax.random.key(0))
        games = [
            game(model, x, result, protocol="rise", steps=options.curve_steps)
            for game in (jtrace.insertion, jtrace.deletion)
        ]
        return games, jtrace.score_explanation(model, x, result).score

    _, x, label = next(common.labelled_images(model, options))
    alone = common.first_and_warm(lambda: bare(model, x, label))[1]
    with tempfile.TemporaryDirectory() as folder:

        def run(name: str, limit: int) -> float:
            return common.seconds(
                lambda: jtrace.evaluate(
                    model, options.data, method, Path(folder, name), limit=limit, curve_steps=options.curve_steps
                )
            )

        run("warm-up", 1)
        each = run("timed", options.limit) / options.limit
    return {"bare s": alone, "in a run s": each, "share of the bare rate": alone / each}


if __name__ == "__main__":
    arguments = common.parser(__doc__)
    arguments.add_argument("suite", choices=["scale", "throughput"])
    arguments.add_argument("--method", default="gradient", choices=jtrace.METHODS)
    arguments.add_argument("--curve-steps", type=int)
    options = arguments.parse_args()
    result = {"scale": scale, "throughput": throughput}[options.suite](options)
    print(result)
    common.save(options, f"run_{options.suite}", result)
