"""What the methods of `Checkpoint` return. The engine fills these classes, and renders them as text."""

from dataclasses import dataclass
from typing import Any, NoReturn, Self

from tensorferry import _core
from tensorferry._inventory import OtherData
from tensorferry._notebook import framed


@dataclass(frozen=True, slots=True)
class MovedTensors:
    """The tensors that an edit moved from one device to another."""

    source: str
    target: str
    tensors: int
    nbytes: int


@dataclass(frozen=True, slots=True)
class MovedValue:
    """A stored `torch.device` that followed the map."""

    path: str
    source: str
    target: str


@dataclass(frozen=True, slots=True)
class ChangedValue:
    """A plain value that an edit changed, with a brief description of each side."""

    path: str
    before: str
    """This is empty if the key was added."""
    after: str
    """This is empty if an entry of the metadata was removed."""


@dataclass(frozen=True, slots=True)
class CastTensors:
    """The tensors that an edit cast to one dtype."""

    dtype: str
    tensors: int


@dataclass(frozen=True, slots=True)
class EditReport:
    """What `Checkpoint.edit` changed. It prints as `ferry edit` does."""

    removed: list[str]
    """The topmost paths that `keep` and `drop` removed."""
    removed_tensors: int
    removed_nbytes: int
    moves: list[MovedTensors]
    device_values: list[MovedValue]
    cast_tensors: int
    renamed_keys: int
    compacted_storages: int
    compacted_nbytes: int
    """The bytes that `compact` saved."""
    warnings: list[str]
    values: list[ChangedValue]
    """`set` changed these."""
    device_strings: list[ChangedValue]
    """`map_strings` changed these."""
    casts: list[CastTensors]
    """These divide `cast_tensors` by the new dtype."""
    untied_tensors: int
    root: str | None
    state_dict: bool

    def to_json(self) -> str:
        """Returns the object that `ferry edit --json` prints under `edits`."""
        return _core.to_json(self)

    def __str__(self) -> str:
        return _core.to_text(self).rstrip("\n")


@dataclass(frozen=True, slots=True)
class SaveReport:
    """What `Checkpoint.save` wrote, or would write."""

    nbytes: int
    """The size of the file, or of all the shards."""
    warnings: list[str]
    format: str
    """This is "torch" or "safetensors", whichever was chosen."""
    path: str | None
    """The file, or the index of the shards. It is None for a single URL or a file object."""
    shards: int
    """This is 0 for a single file."""
    reflinked_nbytes: int
    """This many bytes are shared with the input, and were not verified."""


@dataclass(frozen=True, slots=True)
class Damage:
    """One damaged piece of a file."""

    paths: list[str]
    """The tensors whose values it affects, if any."""
    cause: str


@dataclass(frozen=True, slots=True)
class VerifyReport:
    """What `Checkpoint.verify` found."""

    has_checksums: bool
    """If this is False, only the structure and the sizes could be checked."""
    nbytes: int
    damage: list[Damage]
    checked_nbytes: int
    """This many of `nbytes` have a checksum."""
    unexamined: list[str]
    """Each names a part of the input that was not checked, and says why."""
    partial: list[str]
    """These are the paths of the tensors of which the file holds only one rank's shard."""

    def __bool__(self) -> NoReturn:
        raise TypeError("A VerifyReport is neither true nor false. Test its `damage` and `has_checksums`.")


@dataclass(frozen=True, slots=True)
class Violation:
    """One place where a file breaks a rule."""

    rule: str
    """This is readable, checksums, only, no_strays, finite or weights_only."""
    path: str
    """This is empty if it concerns the file as a whole."""
    cause: str


@dataclass(frozen=True, slots=True)
class CheckedFile:
    """One checkpoint of a `CheckReport`, with all its shards."""

    name: str
    format: str
    """This is empty if the file cannot be read."""
    tensors: int
    nbytes: int
    devices: list[str]
    has_checksums: bool
    violations: list[Violation]
    classes: list[str]
    """These classes and functions break the rule `weights_only`."""
    unexamined: list[str]
    """Each names a part of the file that the rules were not applied to, and says why."""


@dataclass(frozen=True, slots=True, repr=False)
class CheckReport:
    """Which files break which rules. It prints as `ferry check` does."""

    files: list[CheckedFile]
    unexamined: list[str]
    """Each names something in a folder that was not checked."""

    @property
    def passed(self) -> bool:
        """This is True if no file has a violation."""
        return _core.has_passed(self)

    def to_json(self) -> str:
        """Returns the document that `ferry check --json` prints."""
        return _core.to_json(self)

    def __bool__(self) -> NoReturn:
        raise TypeError("A CheckReport is neither true nor false. Test its `passed`.")

    def __repr__(self) -> str:
        return _core.to_text(self).rstrip("\n")


@dataclass(frozen=True, slots=True)
class Section:
    """The tensors of one device within one top-level container."""

    path: str
    tensors: int
    nbytes: int


@dataclass(frozen=True, slots=True)
class Usage:
    """The tensors of one device. Each storage is counted once."""

    device: str
    tensors: int
    nbytes: int
    sections: list[Section]


@dataclass(frozen=True, slots=True)
class Stray:
    """A tensor that is away from the weights that it belongs with."""

    path: str
    device: str
    belongs_on: str


@dataclass(frozen=True, slots=True)
class Mention:
    """A value other than a tensor that names a device."""

    path: str
    device: str


@dataclass(frozen=True, slots=True)
class SmallView:
    """A storage of which its views use only `nbytes`."""

    path: str
    nbytes: int
    storage_nbytes: int


@dataclass(frozen=True, slots=True)
class Fix:
    """Edits that leave no stray and no small view."""

    purpose: str
    edits: dict[str, Any]
    """Apply them with `checkpoint.edit(**fix.edits)`."""
    command: str
    """The same as a shell command. It says FILE and OUT unless the checkpoint is an unedited local file."""


class _WithTensors:
    """Keeps a report's tensors for its page. They are no field, so copies and comparisons leave them out."""

    __slots__ = ("_tensors",)

    def _with_tensors(self, tensors: _core.Inventory) -> Self:
        object.__setattr__(self, "_tensors", tensors)
        return self


@dataclass(frozen=True, slots=True, repr=False)
class DeviceReport(_WithTensors):
    """What is on which device, what is odd, and how to fix it. It prints as `ferry devices` does."""

    name: str
    format: str
    tensors: int
    nbytes: int
    devices: list[Usage]
    strays: list[Stray]
    device_values: list[Mention]
    """Stored `torch.device` values."""
    device_strings: list[Mention]
    """These are the strings that name a device."""
    small_views: list[SmallView]
    fixes: list[Fix]
    """These are alternatives."""
    obstacle: str
    """If fixes are needed but the checkpoint cannot be rewritten, this says why."""
    unexamined: list[str]
    """Each names a part of the input that was not searched for devices, and says why."""
    partial: list[str]
    """These are the paths of the tensors of which the file holds only one rank's shard."""
    other_nbytes: int
    """This is the size of all that is not a tensor."""
    other_data: list[OtherData]
    """These values hold most of that."""

    def to_json(self) -> str:
        """Returns the document that `ferry devices --json` prints."""
        return _core.to_json(self)

    def to_html(self) -> str:
        """Returns the page that `ferry devices --html` writes. That of a copy has sections, not tensors."""
        return _core.to_html(self, getattr(self, "_tensors", None))

    def _repr_html_(self) -> str:
        return framed(self.to_html(), repr(self))

    def __repr__(self) -> str:
        return _core.to_text(self).rstrip("\n")


@dataclass(frozen=True, slots=True)
class ValueDifference:
    """How the elements of two tensors of one shape differ."""

    elements: int
    differing: int
    nans_a: int
    nans_b: int
    by_bits: bool
    """The dtype was compared bit by bit, so the two maxima mean nothing."""
    max_abs: float
    max_rel: float


@dataclass(frozen=True, slots=True)
class Change:
    """One line of a `Diff`."""

    path: str
    kind: str
    """This is added, removed, type, dtype, shape, value or values. Device and nans are not differences."""
    a: str
    """A short description of the first side, which is empty if that has nothing."""
    b: str
    numbers: ValueDifference | None


@dataclass(frozen=True, slots=True, repr=False)
class Diff:
    """How two checkpoints differ. It prints as `ferry diff` does."""

    changes: list[Change]
    compared_tensors: int
    max_abs: float
    """The largest difference between two elements, even one within the tolerance."""
    unexamined: list[str]
    """Each names a part of either input that was not compared, and says why."""

    @property
    def equal(self) -> bool:
        """This is True if no change is a difference."""
        return _core.is_equal(self)

    def summary(self) -> str:
        """Returns what `ferry diff --summary` prints, which has one line for each kind of change."""
        return _core.to_summary_text(self).rstrip("\n")

    def to_json(self) -> str:
        """Returns the document that `ferry diff --json` prints."""
        return _core.to_json(self)

    def __bool__(self) -> NoReturn:
        raise TypeError("A Diff is neither true nor false. Test its `equal`.")

    def __repr__(self) -> str:
        return _core.to_text(self).rstrip("\n")
