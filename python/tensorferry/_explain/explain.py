"""Implements `ferry.explain`, which does no work until an error is raised unless `trace` is set."""

import contextvars
import functools
import logging
import types
from collections.abc import Callable, Iterable
from typing import ParamSpec, TypeVar, overload

from tensorferry._core import DeviceProblem, device_problem
from tensorferry._errors import ArgumentError
from tensorferry._explain.context import ErrorContext
from tensorferry._explain.problems import note_for
from tensorferry._explain.source import Frame, frames_of
from tensorferry._explain.tracing import Tracer
from tensorferry._torch import compat

P = ParamSpec("P")
T = TypeVar("T")

_EXPLAINED = "_ferry_explained"
_tracer: contextvars.ContextVar[Tracer | None] = contextvars.ContextVar("tracer", default=None)


class Explaining:
    """The context manager of `explain`. It is a class because a generator would add frames to tracebacks."""

    def __init__(self, objs: tuple[object, ...], trace: bool) -> None:
        self._objs, self._trace = objs, trace
        self._started: list[Tracer | None] = []

    def __enter__(self) -> None:
        # Nested blocks share one tracer.
        tracer = Tracer() if self._trace and _tracer.get() is None else None
        if tracer is not None:
            tracer.__enter__()
            _tracer.set(tracer)
        self._started.append(tracer)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        started, tracer = self._started.pop(), _tracer.get()
        if started is not None:
            _tracer.set(None)
            started.__exit__(kind, error, traceback)
        if error is not None:
            add_explanation(error, self._objs, tracer)
        if started is not None:
            started.forget()

    def __call__(self, function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def explained(*args: P.args, **kwargs: P.kwargs) -> T:
            with Explaining(self._objs, self._trace):
                return function(*args, **kwargs)

        return explained


@overload
def explain(error: BaseException, /, *objs: object) -> str | None: ...  # type: ignore[overload-overlap]
@overload
def explain(*objs: object, trace: bool = False) -> Explaining: ...
def explain(*objs: object, trace: bool = False) -> Explaining | str | None:
    """Adds a note to an error about devices, which names the tensor at fault. Other exceptions are untouched.

    Use it as `with ferry.explain():`, or as the decorator `@ferry.explain()`. Given an exception that was
    already caught as its first argument, it adds the note at once and returns the note, or returns None if
    the error is not about devices.

    Args:
        *objs: The models and optimizers to look in, besides those that were running. By default it looks in
            all that the traceback's frames have.
        trace: If True, every operation is watched, so that a computed value can be followed back to its
            source. This is slower.
    """
    if objs and isinstance(error := objs[0], BaseException):
        if trace:
            raise ArgumentError(
                "An error that has already happened cannot be traced.",
                remedy="Run the code again inside `with ferry.explain(trace=True):`.",
            )
        add_explanation(error, objs[1:])
        return vars(error).get(_EXPLAINED)
    if len(objs) == 1 and type(objs[0]) is types.FunctionType:
        raise ArgumentError(
            f"ferry.explain was given the function {objs[0].__name__}, not a model.",
            remedy="To decorate a function, write @ferry.explain() with the parentheses.",
        )
    return Explaining(objs, trace)


def add_explanation(error: BaseException, objs: Iterable[object], tracer: Tracer | None = None) -> None:
    """Adds the note to an error about devices, unless it has one already. Other errors are not changed."""
    try:
        if _EXPLAINED in vars(error) or _problem_of(error) is DeviceProblem.NONE:
            return
        original, frames = _first_raised(error)
        with compat.subclasses_disabled():
            context = ErrorContext(frames, objs)
            note = note_for(context, _problem_of(original), str(original), tracer or _tracer.get())
        if note is not None:
            error.add_note(note)
            vars(error)[_EXPLAINED] = note
    except Exception:  # A failure to explain must not replace the user's error.
        logging.getLogger("tensorferry").debug("Could not explain a device mismatch.", exc_info=True)


def _problem_of(error: BaseException | None) -> DeviceProblem:
    is_possible = isinstance(error, RuntimeError | ValueError | TypeError | AssertionError)
    return device_problem(str(error)) if is_possible else DeviceProblem.NONE


def _first_raised(error: BaseException) -> tuple[BaseException, list[Frame]]:
    """Returns PyTorch's own error and the frames down to it, where a library has raised another from it."""
    frames, cause = frames_of(error.__traceback__), error.__cause__
    if cause is None or _problem_of(cause) is DeviceProblem.NONE:
        return error, frames
    inner = frames_of(cause.__traceback__)
    shared = {id(frame.frame) for frame in inner}
    return cause, [frame for frame in frames if id(frame.frame) not in shared] + inner
