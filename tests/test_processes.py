"""Runs in real processes: killed, on several devices, and on several hosts over loopback."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import pytest
from job import run
from PIL import Image

HERE = Path(__file__).parent
pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")]


@pytest.fixture
def launch(tmp_path):
    started = []

    def start(*arguments, **environment):
        cache = {
            "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache"),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        environment = cache | os.environ | {"JAX_PLATFORMS": "cpu"} | environment
        started.append(subprocess.Popen([sys.executable, *map(str, arguments)], env=environment, cwd=HERE))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


@pytest.fixture
def data(tmp_path, write_photos):
    return write_photos(tmp_path / "data", *(f"{index:02d}.png" for index in range(75)))


def saved_files(out):
    return len(list(out.glob("results/part-*")))


def stop_after_a_save(process, out, how, delay):
    before, deadline = saved_files(out), time.monotonic() + 180
    while saved_files(out) == before and process.poll() is None and time.monotonic() < deadline:
        time.sleep(0.01)
    time.sleep(delay)
    process.send_signal(how)
    assert process.wait(60) != 0


def assert_same_as_one_run(data, out):
    truth = run(data, out.with_name("truth"))
    stored = pd.read_parquet(out / "results", columns=list(truth)).sort_values(
        ["position", "method"], ignore_index=True
    )
    pd.testing.assert_frame_equal(stored, truth, atol=1e-4)


def test_a_stopped_run_resumes_on_four_devices(launch, data, tmp_path):
    out = tmp_path / "out"
    for how, delay in [(signal.SIGKILL, 0.0), (signal.SIGINT, 0.3)]:
        stop_after_a_save(launch("job.py", data, out, PAUSE="0.6"), out, how, delay)
    assert 0 < len(pd.read_parquet(out / "results")) < 150
    assert launch("job.py", data, out, JAX_NUM_CPU_DEVICES="4").wait(300) == 0
    assert_same_as_one_run(data, out)


def two_hosts(launch, data, out, *pauses):
    """Two processes over loopback that do not see each other's file locks."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    return [
        launch("job.py", data, out, address, 2, rank, PAUSE=pause, LOCKS=f".locks-{rank}")
        for rank, pause in enumerate(pauses or ("0", "0"))
    ]


@pytest.mark.parametrize("signalled", [0, 1], ids=["the waiting host", "the working host"])
def test_a_host_waits_for_a_slow_one_and_sigterm_stops_both_without_loss(launch, data, tmp_path, signalled):
    out = tmp_path / "out"
    hosts = two_hosts(launch, data, out, "0", "2")

    def rows_of(rank):
        return (pd.read_parquet(out / "results")["position"] % 2 == rank).sum() if saved_files(out) else 0

    deadline = time.monotonic() + 180
    while (rows_of(0) < 76 or not rows_of(1)) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert [host.poll() for host in hosts] == [None, None] and rows_of(0) == 76
    before = rows_of(1)
    hosts[signalled].send_signal(signal.SIGTERM)
    assert [host.wait(60) for host in hosts] == [143 if rank == signalled else 1 for rank in range(2)]
    assert before <= rows_of(1) < 74
    assert [host.wait(300) for host in two_hosts(launch, data, out)] == [0, 0]
    assert_same_as_one_run(data, out)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_large_images_are_decoded_in_bounded_memory(launch, tmp_path):
    (tmp_path / "data").mkdir()
    Image.new("RGBA", (12_000, 12_000), (9, 99, 199, 128)).save(tmp_path / "data" / "0.png", compress_level=1)
    for number in range(1, 6):
        shutil.copy(tmp_path / "data" / "0.png", tmp_path / "data" / f"{number}.png")
    script = f"""
import job, re
job.run({str(tmp_path / "data")!r}, {str(tmp_path / "out")!r}, "random", preprocess=lambda image: image[:8, :10] / 255)
# getrusage would count the memory of the process that started this one.
peak_kib = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
assert peak_kib < 3e6, peak_kib
"""
    assert launch("-c", script).wait(300) == 0


def test_two_hosts_of_which_one_dies(launch, data, tmp_path):
    out = tmp_path / "out"
    first, second = two_hosts(launch, data, out, "2", "2")
    stop_after_a_save(second, out, signal.SIGKILL, 0)
    first.kill()
    first.wait()
    assert len(pd.read_parquet(out / "results")) < 150
    assert [process.wait(300) for process in two_hosts(launch, data, out)] == [0, 0]
    assert_same_as_one_run(data, out)


def test_one_example_spread_over_a_mesh(launch):
    script = """
import jax, jtrace, numpy as np, toys
model, x, key = toys.convnet(), toys.normal(0, *toys.SHAPE), jax.random.key(0)
spread = jtrace.spread(model)
assert "all-" in jax.jit(lambda m, x: m(x).sum(0)).lower(spread, np.stack([x] * 8)).compile().as_text()
for name, settings in {"spi": {"paths": 3, "steps": 5}, "trace": {"features": 2}, "grad_cam": {}}.items():
    one, many = (jtrace.METHODS[name](m, x, key=key, **settings).values for m in (model, spread))
    np.testing.assert_allclose(many, one, atol=1e-5)
"""
    assert launch("-c", script, JAX_NUM_CPU_DEVICES="4").wait(300) == 0
