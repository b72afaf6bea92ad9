"""For `trace=True`: remembers where each tensor's values came from, and what the failing operation was given."""

import sys
import types
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from tensorferry import _compat
from tensorferry._explain.operands import Operand, tensors_in
from tensorferry._explain.source import describe_line, is_library_code
from tensorferry._live.conversion import views_a_storage

_MOST_SOURCES = 6


class Tracer(_compat.DispatchMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self._sources: Any = WeakIdKeyDictionary()  # type: ignore[no-untyped-call]
        self.failed: list[Operand] = []
        self._failure = ""

    def operands_of(self, error: BaseException) -> list[Operand]:
        """Autograd raises a new exception with the same words, so those identify it."""
        return self.failed if self._failure and self._failure in str(error) else []

    def sources(self, tensor: torch.Tensor) -> list[Operand]:
        """The older tensors and the factory calls, on its own device, that it was computed from."""
        return list(self._sources.get(tensor.untyped_storage(), ())) if views_a_storage(tensor) else []

    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        inputs = [*tensors_in([*args, *(kwargs or {}).values()], "")]
        try:
            result = func(*args, **kwargs or {})
        except RuntimeError as error:
            self.failed = [
                Operand(f"an argument of {func}", operand.device, operand.tensor) for operand in inputs
            ]
            self._failure = str(error).partition("\n")[0]
            raise
        for output in tensors_in(result, ""):
            if output.tensor is not None and views_a_storage(output.tensor):
                self._note(func, output.tensor, inputs)
        return result

    def _note(self, func: Any, output: torch.Tensor, inputs: list[Operand]) -> None:
        storage = output.untyped_storage()
        tensors = [operand.tensor for operand in inputs if operand.tensor is not None]
        fresh = func is torch.ops.aten.lift_fresh.default  # torch.tensor
        if not fresh and any(
            views_a_storage(tensor) and tensor.untyped_storage() is storage for tensor in tensors
        ):
            return  # A view, or an operation in place.
        sources: dict[int, Operand] = {}
        for tensor in tensors if not fresh else ():
            if tensor.device == output.device and (tensor.dim() > 0 or len(tensors) == 1):
                for source in self.sources(tensor) or [Operand("", tensor.device, tensor)]:
                    sources.setdefault(id(source if source.tensor is None else source.tensor), source)
        if not sources:
            name, where = "torch.tensor" if fresh else f"torch.{func.overloadpacket.__name__}", _user_line()
            by_default = (fresh or not tensors) and output.is_cpu
            sources[0] = (
                Operand(f"{name}(...)", output.device, made=where)
                if by_default
                else Operand("a tensor", output.device, sent=where)
            )
        self._sources[storage] = list(sources.values())[:_MOST_SOURCES]


def _user_line() -> str:
    frame: types.FrameType = sys._getframe()
    while frame.f_back is not None and is_library_code(frame.f_code):
        frame = frame.f_back
    return describe_line(frame.f_code, frame.f_lineno)
