"""Worker tasks that crash, raise or hang. They are in a separate module so that the workers do not import torch."""

import os
import time

from flashpos_bench.common.workers import report_current_step


def run_fake_implementations(case):
    """Return an "ok" row for each implementation, unless its name selects a failure."""
    for name in case.implementations:
        report_current_step(name)
        if name == "crashes":
            os._exit(7)
        if name == "raises":
            raise RuntimeError("an illegal memory access")
        if name == "sleeps":
            time.sleep(60)
    return [case.make_row(name) for name in case.implementations]


def raise_setup_error():
    raise ValueError("worker setup failed")
