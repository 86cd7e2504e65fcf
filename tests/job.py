"""A data set run with a tiny model, for tests that need it in a process of its own.

Usage: job.py DATA OUT [COORDINATOR PROCESSES PROCESS_ID]. PAUSE slows each image down by that many seconds,
and LOCKS gives the process a folder of locks of its own.
"""

import functools
import os
import signal
import sys
import time

import numpy as np
import toys

import jtrace


class Model:
    labels = ("ant", "bee, honeybee", "<b>cat</b>", "dog")
    network = toys.mlp()

    def __call__(self, batch):
        return self.network(batch)

    def preprocess(self, image, crop=True):
        time.sleep(float(os.environ.get("PAUSE", 0)))
        return image[:8] / np.float32(64) - 2


MODEL = Model()
METHODS = {"smoothgrad": functools.partial(jtrace.smoothgrad, samples=3), "random": "random"}


def run(data, out, methods=METHODS, **settings):
    return jtrace.evaluate(MODEL, data, methods, out, **{"features": 2} | settings)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts background jobs with Ctrl-C ignored
    data, out, *hosts = sys.argv[1:]
    if hosts:
        from jtrace.runs.hosts import join_hosts
        from jtrace.runs.store import locks

        locks.FOLDER = os.environ.get("LOCKS", locks.FOLDER)
        join_hosts(hosts[0], int(hosts[1]), int(hosts[2]))
    run(data, out)
