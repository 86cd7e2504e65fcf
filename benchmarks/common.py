"""What the benchmarks share: labelled images, timing, and a description of the machine."""

import argparse
import csv
import functools
import importlib.metadata
import json
import os
import platform
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jtrace

TRACE_REFERENCE = Path(__file__).with_name("trace_reference.json")
_NAME_DEVICE = "import jax; print(jax.default_backend(), jax.devices()[0].device_kind, sep=',')"


@functools.cache
def device() -> tuple[str, str]:
    """JAX's backend and its kind of device. Another process asks, since one that holds a TPU locks its children out."""
    answer = subprocess.run([sys.executable, "-c", _NAME_DEVICE], check=True, stdout=subprocess.PIPE, text=True)
    backend, kind = answer.stdout.strip().split(",", 1)
    return backend, kind


def parser(description: str | None, *, data: bool = True) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    if data:
        arguments.add_argument("data", type=Path, help="a folder of images with metadata.csv (file_name, label)")
        arguments.add_argument("--limit", type=int, default=50)
        arguments.add_argument("--skip", type=int, default=0, help="images to leave out at the start")
    arguments.add_argument("--model", default="resnet18")
    arguments.add_argument("--dtype", default="float16" if device()[0] == "gpu" else "float32")
    arguments.add_argument("--out", type=Path, default=Path("out"))
    return arguments


def labelled_images(model: Any, options: argparse.Namespace) -> Iterator[tuple[str, jax.Array, int]]:
    """Names, inputs and true labels, with the plain resize that the TRACE authors use."""
    with (options.data / "metadata.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))[options.skip : options.skip + options.limit]
    for row in rows:
        image = jtrace.read_image(options.data / row["file_name"])
        yield row["file_name"], model.preprocess(image, crop=False), int(row["label"])


def reference_runs(file: Path = TRACE_REFERENCE) -> dict[str, dict[str, Any]]:
    """By image and solver, the `score` and the `order` of a stored search."""
    return {entry.pop("image"): entry for entry in json.loads(file.read_text())["images"]}


def mean_and_error(values: Any) -> str:
    """The mean and its standard error."""
    error = np.std(values, ddof=1) / np.sqrt(len(values)) if len(values) > 1 else np.nan
    return f"{np.mean(values):.4f} ± {error:.4f}"


def seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def _typical(call: Callable[[], Any], patience: float) -> float:
    """The median time of the calls that fit into `patience` seconds (1 to 25)."""
    times = [seconds(call)]
    while sum(times) < patience and len(times) < 25:
        times.append(seconds(call))
    return float(np.median(times))


def first_and_warm(call: Callable[[], Any], patience: float = 2) -> tuple[float, float]:
    return seconds(call), _typical(call, patience)


def in_turns(calls: list[Callable[[], Any]], patience: float) -> list[float]:
    """Each call's median time over three turns, so that a machine whose speed drifts treats them alike."""
    return np.median([[_typical(call, patience / 3) for call in calls] for _ in range(3)], axis=0).tolist()


def _bytes_in_use() -> int:
    if jax.default_backend() != "cpu":
        return jax.devices()[0].memory_stats()["bytes_in_use"]
    import psutil

    return psutil.Process().memory_info().rss


def memory_rise(call: Callable[[], Any]) -> int:
    """How many more bytes a call holds at its peak, on the device or in the process, sampled every millisecond."""
    before = peak = _bytes_in_use()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(seconds, call)
        while wait([running], 0.001).not_done:
            peak = max(peak, _bytes_in_use())
    running.result()
    return peak - before


def machine() -> dict[str, Any]:
    installed = {package.name.lower(): package.version for package in importlib.metadata.distributions()}
    versions = {name: installed[name] for name in ("jax", "flax", "torch", "captum") if name in installed}
    return {
        "device": device()[1],
        "cores": os.cpu_count(),
        "machine": platform.machine(),
        **versions,
    }


def save(options: argparse.Namespace, name: str, rows: Any) -> None:
    options.out.mkdir(parents=True, exist_ok=True)
    record = {"machine": machine(), "options": vars(options), "rows": rows}
    (options.out / f"{name}.json").write_text(json.dumps(record, indent=1, default=str))
