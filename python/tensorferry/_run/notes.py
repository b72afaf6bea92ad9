"""Adds a note to a device error that ends a program, a thread or a spawned worker."""

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

from tensorferry._imports import when_imported
from tensorferry._run import settings

_MISSING_DEVICE = ("invalid device ordinal", "Attempting to deserialize object on CUDA device")


def annotate(error: BaseException | None) -> None:
    if not isinstance(error, Exception) or "torch" not in sys.modules:
        return
    from tensorferry._explain.explain import add_explanation

    add_explanation(error, ())
    if any(phrase in str(error.args[:1]) for phrase in _MISSING_DEVICE) and not settings.current().auto:
        note = (
            "This run does not have that GPU.\n  With `ferry run`, add --map auto to use "
            "the GPUs that it has, or simulate more with --gpus."
        )
        if note not in getattr(error, "__notes__", ()):
            error.add_note(note)


def install() -> None:
    print_uncaught, print_from_thread = sys.excepthook, threading.excepthook

    def excepthook(kind: type[BaseException], error: BaseException, traceback: Any) -> None:
        annotate(error)
        print_uncaught(kind, error, traceback)

    def thread_excepthook(uncaught: threading.ExceptHookArgs) -> None:
        annotate(uncaught.exc_value)
        print_from_thread(uncaught)

    sys.excepthook, threading.excepthook = excepthook, thread_excepthook
    when_imported("torch.multiprocessing.spawn", _annotate_in_workers)


def _annotate_in_workers(spawn: Any) -> None:
    """A worker of `torch.multiprocessing.spawn` catches its error, and sends the text to its parent."""
    run_worker = spawn._wrap

    @functools.wraps(run_worker)
    def _wrap(function: Callable[..., None], *args: Any) -> None:
        def annotated(*arguments: Any) -> None:
            try:
                function(*arguments)
            except Exception as error:
                annotate(error)
                raise

        run_worker(annotated, *args)

    spawn._wrap = _wrap
