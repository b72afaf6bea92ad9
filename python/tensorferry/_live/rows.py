"""The facts about live tensors and modules from which the engine builds an inventory."""

from dataclasses import dataclass


@dataclass(slots=True)
class LiveRow:
    """One tensor at one path. The fields without a docstring are those of `TensorRow`."""

    path: str
    kind: str
    role: str
    dtype: str
    shape: list[int]
    """A ragged dimension is -1."""
    device: str
    nbytes: int
    storage: int | None
    storage_nbytes: int
    """The size of the whole storage."""
    saved: bool
    scope: int | None
    """The number of the nearest enclosing module, or 0 if there is none. With None it is never a stray."""
    parameter_row: int | None
    """For a gradient or optimizer state, the index of the row of its parameter."""


@dataclass(slots=True)
class LiveScope:
    """One module. Modules are numbered from 1, and each comes after the module that encloses it."""

    parent: int
    """The number of the nearest enclosing module, or 0 if there is none."""
    name: str
    """The attribute or key under which it is held."""
    is_average: bool
    """True if its class says that it is a running average of other weights."""
