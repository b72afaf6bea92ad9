"""The structs that describe shards to the engine. Its bindings read their fields by name."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class MeshPlacement:
    """What one dimension of a device mesh does with a tensor."""

    dim: int  # It cuts this dimension of the tensor, or with -1 replicates the tensor.
    ranks: int
    coordinate: int  # This is the rank's position among those `ranks`.
    split_factor: int


@dataclass(frozen=True, slots=True)
class SharedTensor:
    """A tensor of the file whose data the ranks write."""

    dtype: str
    shape: tuple[int, ...]
    parameter: bool
    requires_grad: bool


@dataclass(slots=True)
class OwnShard:
    """One rank's shard of a `SharedTensor`."""

    number: int
    offset: int  # The whole tensor starts here in the file.
    whole_shape: tuple[int, ...]
    placements: list[MeshPlacement]
    copy: int | None  # A copy is only compared with the stored tensor. This is the first rank of its mesh.


@dataclass(slots=True)
class WantedShard:
    """One rank's shard of a tensor that is in a file."""

    tensor: int  # This is the tensor's node, or its slot in a `StateReader`.
    placements: list[MeshPlacement]
    # The ranks that fill one tensor together have the same numbers here.
    mesh: int
    target: int
