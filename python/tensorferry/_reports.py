"""What the methods of `Checkpoint` return. The engine fills these classes, and renders them as text."""

from dataclasses import dataclass
from typing import Any, NoReturn, Self

from tensorferry import _core
from tensorferry._inventory import OtherData
from tensorferry._notebook import framed


@dataclass(frozen=True, slots=True)
class MovedTensors:
    """Counts the tensors that an edit moved from one device to another."""

    source: str
    """The tensors were on this device."""
    target: str
    """They are now on this device."""
    tensors: int
    """This is the number of tensors."""
    nbytes: int
    """This is the size of their storages, each counted once."""


@dataclass(frozen=True, slots=True)
class MovedValue:
    """Describes a stored `torch.device` that an edit changed."""

    path: str
    """This is the value's path."""
    source: str
    """The value named this device."""
    target: str
    """It now names this device."""


@dataclass(frozen=True, slots=True)
class ChangedValue:
    """Describes a plain value that an edit changed."""

    path: str
    """This is the value's path."""
    before: str
    """This briefly describes the old value. It is empty if the key was added."""
    after: str
    """This briefly describes the new value. It is empty if an entry of the metadata was removed."""


@dataclass(frozen=True, slots=True)
class CastTensors:
    """Counts the tensors that an edit cast to one dtype."""

    dtype: str
    """This is the new dtype."""
    tensors: int
    """This is the number of tensors."""


@dataclass(frozen=True, slots=True)
class EditReport:
    """Says what `Checkpoint.edit` changed. It prints as `ferry edit` does."""

    removed: list[str]
    """These are the topmost paths that `keep` and `drop` removed."""
    removed_tensors: int
    """This counts the tensors that `keep`, `drop` and `root` left out."""
    removed_nbytes: int
    """This is the size of the storages that nothing uses any more."""
    moves: list[MovedTensors]
    """There is one entry for each pair of devices between which tensors moved."""
    device_values: list[MovedValue]
    """These stored `torch.device` values changed along with the tensors."""
    cast_tensors: int
    """This counts the tensors that `cast` changed."""
    renamed_keys: int
    """This counts the keys that `rename` and `strip_prefix` changed."""
    compacted_storages: int
    """This counts the storages that `compact` cut down."""
    compacted_nbytes: int
    """`compact` saved this many bytes."""
    warnings: list[str]
    """Each is a sentence, such as one on a mapped device that nothing is on."""
    values: list[ChangedValue]
    """These are the values that `set` changed."""
    device_strings: list[ChangedValue]
    """These are the strings that `map_strings` changed."""
    casts: list[CastTensors]
    """These divide `cast_tensors` by the new dtype."""
    untied_tensors: int
    """This counts the tensors that `untie` gave a storage of their own."""
    root: str | None
    """This path became the root, if any did."""
    state_dict: bool
    """This is True if a module was replaced by its state dict."""

    def to_json(self) -> str:
        """Returns the object that `ferry edit --json` prints under `edits`."""
        return _core.to_json(self)

    def __str__(self) -> str:
        return _core.to_text(self).rstrip("\n")


@dataclass(frozen=True, slots=True)
class SaveReport:
    """Says what `Checkpoint.save` wrote, or what a dry run would write."""

    nbytes: int
    """This is the size of the file, or of all the shards."""
    warnings: list[str]
    """Each is a sentence, such as one on what the format cannot record."""
    format: str
    """This is the format that was chosen: "torch", "safetensors", "pickle" or "joblib"."""
    path: str | None
    """This names the file, or the index of the shards. It is None for a single URL or a file object."""
    shards: int
    """This is the number of shards, or 0 for a single file."""
    reflinked_nbytes: int
    """This many bytes are shared with the input, and were not verified."""


@dataclass(frozen=True, slots=True)
class Damage:
    """Describes one damaged piece of a file."""

    paths: list[str]
    """These are the tensors whose values it affects, if any."""
    cause: str
    """This says what is wrong with the data."""


@dataclass(frozen=True, slots=True)
class VerifyReport:
    """Says what `Checkpoint.verify` found.

    The file is intact if `damage`, `unexamined` and `partial` are empty and `has_checksums` is True.
    """

    has_checksums: bool
    """If this is False, only the structure and the sizes could be checked."""
    nbytes: int
    """This many bytes of tensor data were read."""
    damage: list[Damage]
    """There is one entry for each damaged piece of the file."""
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
    """Describes one place where a file breaks a rule."""

    rule: str
    """This is the rule: "readable", "checksums", "only", "no_strays", "finite" or "weights_only"."""
    path: str
    """This is the path of the value. It is empty if the file as a whole breaks the rule."""
    cause: str
    """This says what is wrong there."""


@dataclass(frozen=True, slots=True)
class CheckedFile:
    """Describes one checkpoint of a `CheckReport`, with all its shards."""

    name: str
    """This is the name of the file."""
    format: str
    """This is the file's format. It is empty if the file cannot be read."""
    tensors: int
    """This is the number of its tensors."""
    nbytes: int
    """This is the size of its storages."""
    devices: list[str]
    """Its tensors and stored `torch.device` values name these devices."""
    has_checksums: bool
    """If this is False, damage to some of its values would go unnoticed."""
    violations: list[Violation]
    """These are the places where it breaks a rule."""
    classes: list[str]
    """These classes and functions break the rule `weights_only`."""
    unexamined: list[str]
    """Each names a part of the file that the rules were not applied to, and says why."""


@dataclass(frozen=True, slots=True, repr=False)
class CheckReport:
    """Says which files break which rules of `Checkpoint.check`. It prints as `ferry check` does."""

    files: list[CheckedFile]
    """There is one entry for each checkpoint that was checked, with all its shards."""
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
    """Counts the tensors of one device within one top-level container."""

    path: str
    """This is the container's path, or `<root>` for the tensors that are in none."""
    tensors: int
    """This is the number of tensors."""
    nbytes: int
    """This is the size of their storages."""


@dataclass(frozen=True, slots=True)
class Usage:
    """Counts the tensors of one device."""

    device: str
    """This is the device."""
    tensors: int
    """This is the number of tensors on it."""
    nbytes: int
    """This is the size of their storages, each counted once."""
    sections: list[Section]
    """These divide the tensors by top-level container, largest first."""


@dataclass(frozen=True, slots=True)
class Stray:
    """Describes a tensor that is on another device than the weights that it belongs with."""

    path: str
    """This is the tensor's path."""
    device: str
    """The tensor is on this device."""
    belongs_on: str
    """The weights are on this device."""


@dataclass(frozen=True, slots=True)
class Mention:
    """Describes a value, other than a tensor, that names a device."""

    path: str
    """This is the value's path."""
    device: str
    """The value names this device."""


@dataclass(frozen=True, slots=True)
class SmallView:
    """Describes a storage of which the saved tensors use only a small part."""

    path: str
    """This is the path of the first tensor that views the storage."""
    nbytes: int
    """The tensors that view it need this many bytes in all."""
    storage_nbytes: int
    """This is the size of the whole storage."""


@dataclass(frozen=True, slots=True)
class Fix:
    """Suggests edits after which the report would have no `strays` and no `small_views`."""

    purpose: str
    """This is a heading, such as "For a host with no GPU"."""
    edits: dict[str, Any]
    """These are the edits. Apply them with `checkpoint.edit(**fix.edits)`."""
    command: str
    """This shell command makes the same edits.

    It says FILE and OUT in place of the names, unless the checkpoint is an unedited local file.
    """


class _WithTensors:
    """Keeps a report's tensors for its page. They are no field, so copies and comparisons leave them out."""

    __slots__ = ("_tensors",)

    def _with_tensors(self, tensors: _core.Inventory) -> Self:
        object.__setattr__(self, "_tensors", tensors)
        return self


@dataclass(frozen=True, slots=True, repr=False)
class DeviceReport(_WithTensors):
    """Says what is on which device, what is out of place, and how to fix it.

    `Checkpoint.device_report` returns it. It prints as `ferry devices` does.
    """

    name: str
    """This is `Checkpoint.name`."""
    format: str
    """This is `Checkpoint.format`."""
    tensors: int
    """This is the number of tensors."""
    nbytes: int
    """This is the size of their storages, each counted once."""
    devices: list[Usage]
    """There is one entry for each device. The one that holds the most bytes comes first."""
    strays: list[Stray]
    """These tensors are on another device than the weights that they belong with."""
    device_values: list[Mention]
    """These are the stored `torch.device` values."""
    device_strings: list[Mention]
    """These are the strings that name a device."""
    small_views: list[SmallView]
    """These storages are mostly unused, because PyTorch saves a view with its whole storage."""
    fixes: list[Fix]
    """These are alternative ways to remove all `strays` and `small_views`. Apply only one."""
    obstacle: str
    """If fixes are needed but the checkpoint cannot be rewritten, this says why."""
    unexamined: list[str]
    """Each names a part of the input that was not searched for devices, and says why."""
    partial: list[str]
    """These are the paths of the tensors of which the file holds only one rank's shard."""
    other_nbytes: int
    """This is the size of all data outside tensors."""
    other_data: list[OtherData]
    """These values hold most of the data outside tensors. The largest comes first."""

    def to_json(self) -> str:
        """Returns the document that `ferry devices --json` prints."""
        return _core.to_json(self)

    def to_html(self) -> str:
        """Returns the page that `ferry devices --html` writes.

        The page of a copied or unpickled report shows only sections, and no single tensors.
        """
        return _core.to_html(self, getattr(self, "_tensors", None))

    def _repr_html_(self) -> str:
        return framed(self.to_html(), repr(self))

    def __repr__(self) -> str:
        return _core.to_text(self).rstrip("\n")


@dataclass(frozen=True, slots=True)
class ValueDifference:
    """Says how the elements of two tensors of one shape differ."""

    elements: int
    """Each tensor has this many elements."""
    differing: int
    """This many elements are beyond the tolerance. A NaN differs from everything but a NaN."""
    nans_a: int
    """This counts the NaNs in the first tensor."""
    nans_b: int
    """This counts the NaNs in the second tensor."""
    by_bits: bool
    """If this is True, only bits were compared, so `max_abs` and `max_rel` mean nothing."""
    max_abs: float
    """This is the largest `abs(a - b)`."""
    max_rel: float
    """This is the largest `abs(a - b) / abs(b)`."""


@dataclass(frozen=True, slots=True)
class Change:
    """Describes one change at one path."""

    path: str
    """This is the path of the value."""
    kind: str
    """This says what changed there.

    It is "added", "removed", "type", "dtype", "shape", "value" for a plain value, "values" for the elements
    of a tensor, or "code" for a part of a program. Two more kinds are listed but count as no difference:
    "device", and "nans" where both tensors have NaNs in the same places.
    """
    a: str
    """This briefly describes the value in the first checkpoint. It is empty if there is nothing to show."""
    b: str
    """This briefly describes the value in the second checkpoint."""
    numbers: ValueDifference | None
    """This says how the elements of two tensors differ. It is set for the kinds "values" and "nans"."""


@dataclass(frozen=True, slots=True, repr=False)
class Diff:
    """Says how two checkpoints differ. `Checkpoint.diff` returns it, and it prints as `ferry diff` does."""

    changes: list[Change]
    """These are the changes, including those that count as no difference."""
    compared_tensors: int
    """This many pairs of tensors were compared."""
    max_abs: float
    """This is the largest difference between two elements, even one within the tolerance."""
    unexamined: list[str]
    """Each names a part of either input that was not compared, and says why."""

    @property
    def equal(self) -> bool:
        """This is True if the checkpoints are equal, apart from their devices and within the tolerances."""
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
