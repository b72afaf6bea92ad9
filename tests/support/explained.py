"""For the tests of `ferry.explain`."""

import logging

import pytest

import tensorferry as ferry


@pytest.fixture(autouse=True)
def no_swallowed_failure(caplog):
    """`explain` only logs its own failures."""
    caplog.set_level(logging.DEBUG, logger="tensorferry")
    yield
    assert not [
        record.exc_text or record for record in caplog.get_records("call") if record.name == "tensorferry"
    ]


def note_of(run, *objs, trace=False):
    errors = RuntimeError, TypeError, ValueError, AssertionError
    with pytest.raises(errors) as caught, ferry.explain(*objs, trace=trace):
        run()
    (note,) = caught.value.__notes__
    return note
