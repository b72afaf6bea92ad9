"""`ferry.explain`. All its work happens after an error, unless it is asked to trace."""

import contextlib
import logging
import re
from collections.abc import Iterable, Iterator

from tensorferry._explain.diagnosis import diagnose
from tensorferry._explain.note import write_note
from tensorferry._explain.scene import Scene
from tensorferry._explain.source import frames_of
from tensorferry._explain.tracing import Tracer

# PyTorch has many wordings, which differ by operator, backend and version.
_MISMATCH = re.compile(
    r"(on|at|have|be) (the )?same device"
    r"|not on the expected device"
    r"|expected (device|it to be on) \S+,? but (got|found)"
    r"|but expected (it|them) to be on"
    r"|is on \w+(:\d+)?, but expected"
    r"|gradient with device"
    r"|Placeholder storage has not been allocated"
    r"|Input type \((torch\.\w+\.\w+\) and \w+ type \(torch\.\w+\)|torch\.\w+\) and \w+ type \((torch\.\w+\.\w+|[A-Z]\w+Type)\)|[A-Z]\w+Type\) and \w+ type \(torch\.)",
    re.IGNORECASE,
)


@contextlib.contextmanager
def explain(*objs: object, trace: bool = False) -> Iterator[None]:
    """Adds a note that names the tensor to a device mismatch error. Other exceptions pass untouched.

    Args:
        objs: The models and optimizers to look in, besides those that were running. By default, all that
            the traceback's frames have.
        trace: Watch every operation, which is slower, so as to follow computed values back to their source.
    """
    tracer = Tracer() if trace else None
    try:
        with tracer or contextlib.nullcontext():
            yield
    except RuntimeError as error:
        add_explanation(error, objs, tracer)
        raise


def add_explanation(error: BaseException, objs: Iterable[object], tracer: Tracer | None = None) -> None:
    try:
        if _MISMATCH.search(str(error)) and not getattr(error, "_ferry_explained", False):
            scene = Scene(frames_of(error.__traceback__), objs)
            error.add_note(write_note(scene, diagnose(scene, error, tracer), traced=tracer is not None))
            vars(error)["_ferry_explained"] = True
    except Exception:  # The user's error matters more than its explanation.
        logging.getLogger("tensorferry").debug("Could not explain a device mismatch.", exc_info=True)
