"""The structs that describe a module to the engine. Its bindings read their fields by name."""

from dataclasses import dataclass


@dataclass(slots=True)
class StateSlot:
    """One key of a module's state dict."""

    key: str
    shape: list[int] | None = None  # Without a shape, the slot takes any value.
    tie: int = 0  # Slots that are one tensor have the same number here. 0 means that it is not tied.
    optional: bool = False  # The checkpoint may lack the key.
    skips_mismatched: bool = False  # A tensor of another shape is passed over, and is no error.


@dataclass(slots=True)
class Exclusion:
    """One call of `exclude` or `exclude_frozen`."""

    prefix: str  # The keys of the module that it was called on start with this.
    selectors: list[str] | None  # It is None for `exclude_frozen`.
