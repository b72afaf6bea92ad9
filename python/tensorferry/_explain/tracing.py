"""For `trace=True`: remembers where tensors' values came from, and what the failing operation was given."""

import logging
import sys
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from tensorferry._explain.operands import Operand, tensors_in
from tensorferry._explain.source import describe_line, is_library_code
from tensorferry._live.conversion import views_a_storage
from tensorferry._torch import compat

_MOST_SOURCES = 6
_MOST_ANCESTORS = 16
_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")


@dataclass(frozen=True)
class _Past:
    sources: tuple[Operand, ...] = ()
    ancestors: tuple[weakref.ref[torch.UntypedStorage], ...] = ()  # The oldest first.


class Tracer(compat.DispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._pasts: Any = WeakIdKeyDictionary()
        self._failed: list[Operand] = []
        self._failure = ""

    def operands_of(self, message: str) -> list[Operand]:
        """Autograd raises a new exception with the same words, so those identify it."""
        return self._failed if self._failure and self._failure in message else []

    def sources(self, operand: Operand) -> list[Operand]:
        """The older tensors and the factory calls, on its own device, that it was computed from."""
        return list(self._past(operand).sources)

    def ancestors(self, operand: Operand, among: list[Operand]) -> list[Operand]:
        """Those of the given tensors that it was computed from."""
        storages = {id(reference()) for reference in self._past(operand).ancestors} - {id(None)}
        return [other for other in among if id(_storage(other)) in storages]

    def _past(self, operand: Operand) -> _Past:
        storage = _storage(operand)
        return _Past() if storage is None else self._pasts.get(storage, _Past())

    def forget(self) -> None:
        """Autograd keeps the modes that a graph was built under, and must not keep tensors with them."""
        self._pasts.clear()
        self._failed, self._failure = [], ""

    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        name = str(getattr(func, "__name__", func)).partition(".")[0]
        given = [*args, *(kwargs or {}).values()]
        try:
            result = func(*args, **kwargs or {})
        except RuntimeError as error:
            self._failed, self._failure = _checked_operands(name, given), str(error).partition("\n")[0]
            raise
        try:
            self._record(name, given, result)
        except Exception:  # Watching must not break what it watches.
            logging.getLogger("tensorferry").debug("Could not trace %s.", name, exc_info=True)
        return result

    def _record(self, name: str, given: list[object], result: object) -> None:
        # `torch.tensor` fills its result where no mode sees it, and then passes it through this operator.
        name, inputs = ("tensor", []) if name == "lift_fresh" else (name, list(tensors_in(given, "")))
        for output in tensors_in(result, ""):
            storage = _storage(output)
            if storage is None or any(_storage(operand) is storage for operand in inputs):
                continue  # A view, or an operation in place.
            near = [operand for operand in inputs if operand.device == output.device]
            near = [operand for operand in near if not operand.is_number] or near
            sources = self._sources_of(near) or (_beginning(output, name, is_copy=bool(inputs)),)
            self._pasts[storage] = _Past(sources, self._ancestors_of(near))

    def _sources_of(self, inputs: list[Operand]) -> tuple[Operand, ...]:
        sources: dict[int, Operand] = {}
        for operand in inputs:
            for source in self.sources(operand) or [operand]:
                sources.setdefault(id(source if source.tensor is None else source.tensor), source)
        return tuple(sources.values())[:_MOST_SOURCES]

    def _ancestors_of(self, inputs: list[Operand]) -> tuple[weakref.ref[torch.UntypedStorage], ...]:
        storages = [reference() for operand in inputs for reference in self._past(operand).ancestors]
        storages += [_storage(operand) for operand in inputs]
        alive = {id(storage): weakref.ref(storage) for storage in storages if storage is not None}
        return tuple(alive.values())[:_MOST_ANCESTORS]


def _storage(operand: Operand) -> torch.UntypedStorage | None:
    tensor = operand.tensor
    return tensor.untyped_storage() if tensor is not None and views_a_storage(tensor) else None


def _beginning(output: Operand, name: str, *, is_copy: bool) -> Operand:
    """For a tensor that owes nothing to another one on its device."""
    where = _user_line()
    if is_copy:
        return Operand("a copy", output.device, sent=where)
    if output.device.type == "cpu" and "device=" not in where:
        return Operand(f"torch.{name}(...)", output.device, made=where)
    return Operand(f"torch.{name}(...)", output.device, sent=where)


def _checked_operands(name: str, given: list[object]) -> list[Operand]:
    """Without indices on the CPU, which are at home anywhere."""
    return [
        Operand(f"an operand of {name}", found.device, found.tensor)
        for position, value in enumerate(given)
        for found in tensors_in(value, "")
        if not (name in _INDEXING and position == 1 and found.device.type == "cpu")
    ]


def _user_line() -> str:
    frame = sys._getframe()
    while frame.f_back is not None and is_library_code(frame.f_code):
        frame = frame.f_back
    return describe_line(frame.f_code, frame.f_lineno)
