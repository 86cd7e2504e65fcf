"""Writes the half-finished runs in format_1/. Run it with jtrace 0.1.0 installed."""

import shutil
from pathlib import Path

import jax.numpy as jnp
import numpy as np

import jtrace

WEIGHTS = np.float32(np.arange(15).reshape(5, 3) % 7 - 3) / 4
ROWS = np.float32(np.arange(20).reshape(4, 5) % 9 - 4) / 3


def apply(weights, batch):
    return jnp.tanh(batch @ weights)


def models(weights):
    class Holder:
        def __call__(self, batch):
            return apply(weights, batch)

    return {"bound": jtrace.bind(apply, weights), "closure": lambda batch: apply(weights, batch), "object": Holder()}


def squared(model, x, target, key):
    return jtrace.gradient(model, x, target).values ** 2


def run(model, out, **settings):
    return jtrace.evaluate(model, ROWS, ["smoothgrad", squared], out, **settings)


if __name__ == "__main__":
    for name, model in models(WEIGHTS).items():
        out = Path(__file__).parent / "format_1" / name
        run(model, out, limit=2)
        shutil.rmtree(out / ".locks")
        for report in out.glob("report.*"):
            report.unlink()
