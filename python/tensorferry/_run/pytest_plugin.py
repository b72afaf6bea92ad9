"""Adds `pytest --ferry-gpus N`. Without the option, nothing happens and nothing more is imported."""

from typing import Any

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("tensorferry").addoption(
        "--ferry-gpus", type=int, metavar="N", help="Simulate N CUDA GPUs, and explain device errors."
    )


def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    # A conftest.py may already ask whether there is a GPU.
    if (gpus := early_config.known_args_namespace.ferry_gpus) is None:
        return
    import tensorferry.sim
    from tensorferry._run import report, settings

    # A worker of pytest-xdist shares its controller's report.
    if settings.current().report is None:
        report.create()
        early_config.add_cleanup(report.remove)
    try:
        tensorferry.sim.enable(gpus, settings.current().memory, device_type="cuda")
    except tensorferry.Error as error:
        report.remove()
        raise pytest.UsageError(f"--ferry-gpus: {error}") from None
    early_config.pluginmanager.register(_Simulating())


class _Simulating:
    @pytest.hookimpl(trylast=True)
    def pytest_runtest_call(self) -> None:
        """Waits for the test's copies once it has passed, so that a race fails it and not the next one."""
        import torch

        is_used = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
        for index in range(torch.cuda.device_count() if is_used else 0):
            torch.cuda.synchronize(index)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> None:
        from tensorferry._run import notes

        if call.excinfo is not None:
            notes.annotate(call.excinfo.value)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        from tensorferry._run import report

        for line in report.finish():
            terminalreporter.write_line(line)
