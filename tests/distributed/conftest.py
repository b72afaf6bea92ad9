import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pytest

from support import ranks as server_side
from support.processes import build_fault_library


@pytest.fixture(scope="session")
def outcomes(tmp_path_factory):
    """Calls `work(rank, **arguments)` on `count` ranks in the current folder, and returns how each ended."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as server:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("LD_PRELOAD", str(build_fault_library(tmp_path_factory.mktemp("faults"))))
            patch.setenv("OMP_NUM_THREADS", "1")  # OpenMP's threads do not survive a fork.
            patch.setenv("GLOO_SOCKET_IFNAME", "lo")
            server.submit(server_side.warm_up).result()

        def run(count, work, **arguments):
            place = (work.__code__.co_filename, work.__name__, os.getcwd())
            return server.submit(server_side.run_ranks, count, *place, **arguments).result()

        yield run


@pytest.fixture(scope="session")
def ranks(outcomes):
    """Does the same, but requires every rank to end well, and returns what each returned."""

    def run(count, work, **arguments):
        ended = outcomes(count, work, **arguments)
        assert not any(one.status for one in ended), "\n".join(one.traceback or str(one) for one in ended)
        return [one.result for one in ended]

    return run
