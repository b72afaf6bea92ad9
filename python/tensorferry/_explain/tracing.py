"""Implements `trace=True`: records where each tensor came from, and the failing operation's operands."""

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

_MAX_SOURCES = 6
_MAX_ANCESTORS = 16
_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")


@dataclass(frozen=True)
class _Provenance:
    sources: tuple[Operand, ...] = ()
    ancestors: tuple[weakref.ref[torch.UntypedStorage], ...] = ()  # Oldest first.


class Tracer(compat.DispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._provenances: Any = WeakIdKeyDictionary()
        self._failed: list[Operand] = []
        self._failure = ""

    def operands_of(self, message: str) -> list[Operand]:
        """Returns the failed operation's operands if `message` is its error.

        The exception itself cannot be compared, because autograd raises a new one with the same text.
        """
        return self._failed if self._failure and self._failure in message else []

    def sources(self, operand: Operand) -> list[Operand]:
        """Returns the untraced tensors and the factory calls on its device that it was computed from."""
        return list(self._provenance(operand).sources)

    def ancestors(self, operand: Operand, among: list[Operand]) -> list[Operand]:
        """Returns the tensors in `among` that the operand was computed from."""
        storages = {id(reference()) for reference in self._provenance(operand).ancestors} - {id(None)}
        return [other for other in among if id(_storage(other)) in storages]

    def _provenance(self, operand: Operand) -> _Provenance:
        storage = _storage(operand)
        return _Provenance() if storage is None else self._provenances.get(storage, _Provenance())

    def forget(self) -> None:
        """Drops all records. An autograd graph keeps this mode alive, and would keep its tensors too."""
        self._provenances.clear()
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
        except Exception:  # A failure to trace must not break the user's operation.
            logging.getLogger("tensorferry").debug("Could not trace %s.", name, exc_info=True)
        return result

    def _record(self, name: str, given: list[object], result: object) -> None:
        # `torch.tensor` fills its result where no mode sees it, and then passes it through this operator.
        name, inputs = ("tensor", []) if name == "lift_fresh" else (name, list(tensors_in(given, "")))
        for output in tensors_in(result, ""):
            storage = _storage(output)
            if storage is None or any(_storage(operand) is storage for operand in inputs):
                continue  # The result is a view, or the operation was in place.
            same_device = [operand for operand in inputs if operand.device == output.device]
            same_device = [operand for operand in same_device if not operand.is_cpu_scalar] or same_device
            sources = self._sources_of(same_device) or (_new_source(output, name, is_copy=bool(inputs)),)
            self._provenances[storage] = _Provenance(sources, self._ancestors_of(same_device))

    def _sources_of(self, inputs: list[Operand]) -> tuple[Operand, ...]:
        sources: dict[int, Operand] = {}
        for operand in inputs:
            for source in self.sources(operand) or [operand]:
                sources.setdefault(id(source if source.tensor is None else source.tensor), source)
        return tuple(sources.values())[:_MAX_SOURCES]

    def _ancestors_of(self, inputs: list[Operand]) -> tuple[weakref.ref[torch.UntypedStorage], ...]:
        storages = [reference() for operand in inputs for reference in self._provenance(operand).ancestors]
        storages += [_storage(operand) for operand in inputs]
        alive = {id(storage): weakref.ref(storage) for storage in storages if storage is not None}
        return tuple(alive.values())[:_MAX_ANCESTORS]


def _storage(operand: Operand) -> torch.UntypedStorage | None:
    tensor = operand.tensor
    return tensor.untyped_storage() if tensor is not None and views_a_storage(tensor) else None


def _new_source(output: Operand, name: str, *, is_copy: bool) -> Operand:
    """Describes the origin of a tensor that was not computed from any other on its device."""
    where = _user_line()
    if is_copy:
        return Operand("a copy", output.device, placed_at=where)
    if output.device.type == "cpu" and "device=" not in where:
        return Operand(f"torch.{name}(...)", output.device, created_at=where)
    return Operand(f"torch.{name}(...)", output.device, placed_at=where)


def _checked_operands(name: str, given: list[object]) -> list[Operand]:
    """Returns the operands whose devices must match. CPU indices are left out, as they work anywhere."""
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
