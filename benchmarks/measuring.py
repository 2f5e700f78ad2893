"""Times and memory, each measured one way for all benchmarks."""

import gc
import multiprocessing
import re
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

SECONDS_PER_TOOL, FEWEST_CALLS = 1.5, 5


def timed(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def best(*calls):
    """The least seconds of each call. They take turns, so that a busy moment hits all alike."""
    gc.collect()
    times = [[] for _ in calls]
    while waiting := [
        pair
        for pair in zip(calls, times, strict=True)
        if len(pair[1]) < FEWEST_CALLS or sum(pair[1]) < SECONDS_PER_TOOL
    ]:
        for call, taken in waiting:
            turn = time.perf_counter()
            while time.perf_counter() - turn < SECONDS_PER_TOOL / 10:
                taken.append(timed(call))
    return [min(taken) for taken in times]


def with_peak(call):
    """The call's result, and how many MB the process's peak memory rose (Linux only)."""

    def megabytes(field):
        return (
            int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])
            * 1.024e-3
        )

    if not Path("/proc/self/clear_refs").exists():
        return call(), float("nan")
    Path("/proc/self/clear_refs").write_text("5")
    before = megabytes("VmRSS")
    return call(), megabytes("VmHWM") - before


def alone(function, *args):
    """Runs in a new process, so that no measurement warms another."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, warnings.simplefilter, ("ignore",)) as pool:
        return pool.submit(function, *args).result()


def ms(seconds):
    digits = 3 if seconds < 1e-4 else 1 if seconds < 0.1 else 0
    return f"{seconds * 1e3:,.{digits}f} ms"


def table(headers, rows):
    for cells in (headers, ["---"] * len(headers), *rows):
        print(f"| {' | '.join(cells)} |")
    print(flush=True)
