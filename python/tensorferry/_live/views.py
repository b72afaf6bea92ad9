"""Copies views of one storage so that they remain views of one storage, and copies no more than they use."""

import math
from dataclasses import dataclass

import torch

from tensorferry._live.conversion import Request, span, view_of
from tensorferry._torch import compat

_SMALL_GAP = 4096  # Views that are no more than this many bytes apart always stay in one storage.


def convert_views(tensors: list[torch.Tensor], request: Request) -> list[torch.Tensor]:
    """Returns the moved values of plain, detached tensors that view one storage."""
    moved = {id(tensor): request.apply(tensor) for tensor in tensors if tensor.numel() == 0}
    for group in _neighbours([tensor for tensor in tensors if tensor.numel() > 0]):
        begin, end = min(span(tensor)[0] for tensor in group), max(span(tensor)[1] for tensor in group)
        box = _Box.around(group)
        if box is not None and box.nbytes < end - begin:
            views = box.convert(request)
        else:
            views = _convert_span(group, begin, end, request)
        for tensor, view in zip(group, views, strict=True):
            bits = {"conj": tensor.is_conj(), "neg": tensor.is_neg()}
            if any(bits.values()):
                compat.set_lazy_bits(view, {name: True for name in bits if bits[name]})
            moved[id(tensor)] = view
    return [moved[id(tensor)] for tensor in tensors]


def _neighbours(tensors: list[torch.Tensor]) -> list[list[torch.Tensor]]:
    """Parts the tensors wherever a gap between them is larger than all of them together."""
    widest_gap = max(_SMALL_GAP, sum(tensor.numel() * tensor.itemsize for tensor in tensors))
    groups: list[list[torch.Tensor]] = []
    reached = 0
    for tensor in sorted(tensors, key=span):
        begin, end = span(tensor)
        if not groups or begin - reached > widest_gap:
            groups.append([])
        groups[-1].append(tensor)
        reached = max(reached, end)
    return groups


def _convert_span(tensors: list[torch.Tensor], begin: int, end: int, request: Request) -> list[torch.Tensor]:
    """Moves a range of the storage's bytes as it is, so that every tensor keeps its strides."""
    first = tensors[0]
    begin -= begin % max(tensor.itemsize for tensor in tensors)
    unit = first.dtype if request.dtype_for(first) != first.dtype else torch.uint8
    flat = torch.empty(0, dtype=unit, device=first.device)
    flat.set_(first.untyped_storage(), begin // unit.itemsize, ((end - begin) // unit.itemsize,), (1,))
    moved = request.apply(flat)
    return [
        view_of(
            moved, request.dtype_for(t), int(t.storage_offset()) - begin // t.itemsize, t.shape, t.stride()
        )
        for t in tensors
    ]


@dataclass(frozen=True)
class _Box:
    """The smallest slice that encloses some slices of one array, such as a few columns of a data set.

    The array is not known, so each stride that the tensors use is taken for one of its axes.
    """

    tensors: list[torch.Tensor]
    strides: list[int]  # Largest first.
    corners: list[list[int]]  # For each tensor, the index of its first element on each axis.
    low: list[int]
    shape: list[int]

    @staticmethod
    def around(tensors: list[torch.Tensor]) -> "_Box | None":
        """Returns None unless the box lies within the storage, and has no element twice."""
        first = tensors[0]
        if any(tensor.dtype != first.dtype for tensor in tensors):
            return None
        strides = sorted({1, *(stride for t in tensors for _, stride in _axes(t))}, reverse=True)
        corners = [_index_of(int(tensor.storage_offset()), strides) for tensor in tensors]
        low = [min(starts) for starts in zip(*corners, strict=True)]
        shape = [1] * len(strides)
        for tensor, corner in zip(tensors, corners, strict=True):
            for axis, stride in enumerate(strides):
                length = 1 + sum(size - 1 for size, own in _axes(tensor) if own == stride)
                shape[axis] = max(shape[axis], corner[axis] - low[axis] + length)
        reach = 0
        for size, stride in zip(reversed(shape), reversed(strides), strict=True):
            if reach >= stride and size > 1:
                return None
            reach += (size - 1) * stride
        fits = (_dot(low, strides) + reach + 1) * first.itemsize <= first.untyped_storage().nbytes()
        return _Box(tensors, strides, corners, low, shape) if fits else None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.tensors[0].itemsize

    def convert(self, request: Request) -> list[torch.Tensor]:
        first = self.tensors[0]
        source = torch.empty(0, dtype=first.dtype, device=first.device)
        source.set_(first.untyped_storage(), _dot(self.low, self.strides), self.shape, self.strides)
        box = request.apply(source)
        packed = dict(zip(self.strides, box.stride(), strict=True))
        views = []
        for tensor, corner in zip(self.tensors, self.corners, strict=True):
            offset = _dot([at - low for at, low in zip(corner, self.low, strict=True)], list(box.stride()))
            strides = [packed.get(stride, min(stride, 1)) for stride in tensor.stride()]
            views.append(view_of(box, box.dtype, offset, tensor.shape, strides))
        return views


def _axes(tensor: torch.Tensor) -> list[tuple[int, int]]:
    """Returns the size and the stride of each dimension along which the tensor has different elements."""
    return [
        (size, stride)
        for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
        if size > 1 and stride
    ]


def _index_of(offset: int, strides: list[int]) -> list[int]:
    index = []
    for stride in strides:
        at, offset = divmod(offset, stride)
        index.append(at)
    return index


def _dot(index: list[int], strides: list[int]) -> int:
    return sum(at * stride for at, stride in zip(index, strides, strict=True))
