"""The command line, in a new process each time."""

import argparse
import functools
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import common
from speed_page import Row

import jtrace

_RUN_IMAGES = 4 if common.device()[0] == "cpu" else 256


def command(options: argparse.Namespace) -> Iterator[Row]:
    call = functools.partial(
        subprocess.run, [sys.executable, "-m", "jtrace", "--help"], check=True, capture_output=True
    )
    first, warm = common.first_and_warm(call, 3)
    yield {"work": "jtrace --help", "first s": first, "warm s": warm}
    with tempfile.TemporaryDirectory() as folder:
        explain = ["explain", "--model", options.model, "--dtype", options.dtype, "--out", folder]
        photos = Path(folder, "photos")
        photos.mkdir()
        for index in range(_RUN_IMAGES):
            shutil.copy(jtrace.sample_photo(), photos / f"{index}.png")
        evaluate = ["evaluate", str(photos), "--model", options.model, "--out", f"{folder}/run"]
        evaluate += ["--method", "grad_cam", "--curve-steps", str(options.samples)]
        for work, arguments in {
            "jtrace explain": explain,
            "jtrace explain, cached": explain,
            **{
                f"jtrace explain --method {name}": [*explain, "--method", name]
                for name in jtrace.METHODS
                if name in (options.only or [name])
            },
            f"jtrace evaluate, {_RUN_IMAGES} images, grad_cam, {options.samples} curve steps": evaluate,
        }.items():
            environment, start = os.environ | {"JAX_COMPILATION_CACHE_DIR": f"{folder}/cache"}, time.perf_counter()
            process = subprocess.Popen(
                [sys.executable, "-m", "jtrace", *arguments], env=environment, stdout=subprocess.DEVNULL
            )
            _, status, usage = os.wait4(process.pid, 0)
            if status:
                raise SystemExit(f"{work} failed")
            yield {"work": work, "first s": time.perf_counter() - start, "peak MiB": usage.ru_maxrss / 1024}
