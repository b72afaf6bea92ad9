import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from support import faults
from support.processes import build_fault_library


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    """Runs one or two `faults.Job`s, and returns the outcome of each."""
    library = build_fault_library(tmp_path_factory.mktemp("faults"))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as server:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("LD_PRELOAD", str(library))
            patch.setenv("OMP_NUM_THREADS", "1")  # OpenMP's threads do not survive a fork.
            server.submit(faults.warm_up).result()

        def run_jobs(*jobs):
            if any(job.name == "LibTorch" for job in jobs) and not faults.LIBTORCH:
                pytest.skip("needs FERRY_LIBTORCH_TESTS, which `make test` sets")
            outcomes = server.submit(faults.run_together, jobs).result()
            if any(outcome.lacks_namespaces for outcome in outcomes):
                pytest.skip("needs user namespaces")
            return outcomes if len(jobs) > 1 else outcomes[0]

        yield run_jobs
