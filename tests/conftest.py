import signal

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("support")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    # Examples overwrite the same files in one temporary folder, and a busy host is no failure.
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")
# Each example starts the command, which under emulation is slow.
settings.register_profile("emulated", settings.get_profile("seeded"), max_examples=8)

# A shell starts background jobs with Ctrl-C ignored, and the tests and their children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _work_in_a_fresh_folder(tmp_path, monkeypatch):
    """Lets tests name files as users do, and keeps the folder's name out of the messages that they check."""
    monkeypatch.chdir(tmp_path)
