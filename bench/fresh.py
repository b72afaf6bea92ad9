"""Times one job in a process of its own, with its imports and its preparation off the clock.

Each process is forked from a server that has done nothing but import the suite and its loaders.
"""

import gc
import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import TypeVar

from harness import Contender

Result = TypeVar("Result")

# The server does not inherit sys.path, and says nothing if it cannot import what it is to preload.
os.environ["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent), *sys.path])
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["suites.rivals"])


def in_a_process(work: Callable[[], Result]) -> Result:
    with ProcessPoolExecutor(1, _context) as pool:
        return pool.submit(work).result()


def timed(work: Callable[[], object]) -> float:
    """Returns the seconds of one call. Its result is freed afterwards."""
    gc.collect()
    start = time.perf_counter()
    result = work()
    seconds = time.perf_counter() - start
    del result
    return seconds


def fresh(name: str, measure: Callable[[], float]) -> Contender:
    """`measure` runs in a new process each time, and returns the seconds that count."""
    return Contender(name, partial(in_a_process, measure))
