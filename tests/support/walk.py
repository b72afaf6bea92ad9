"""Finds the tensors of a live object without any of the product's code."""

import torch

STORAGES = (torch.UntypedStorage, torch.storage.TypedStorage)


def parts(tensor):
    """The dense tensors that hold a tensor's values: itself, unless it is sparse, nested or a wrapper."""
    if tensor.layout == torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    if hasattr(tensor, "__tensor_flatten__"):
        return [part for name in tensor.__tensor_flatten__()[0] for part in parts(getattr(tensor, name))]
    return [tensor]


def storages(value):
    """The untyped storages behind a tensor or a bare storage."""
    if isinstance(value, torch.Tensor):
        return [part.untyped_storage() for part in parts(value)]
    return [getattr(value, "_untyped_storage", value)]


def tensors_in(obj):
    """Every tensor and bare storage by its path, depth first. Keys are joined with `/` and never quoted."""
    found, expanded = {}, set()
    pending = [((), obj)]
    while pending:
        path, value = pending.pop()
        if isinstance(value, (torch.Tensor, *STORAGES)):
            found["/".join(map(str, path)) or "<root>"] = value
        elif id(value) not in expanded:
            expanded.add(id(value))
            pending += [((*path, key), child) for key, child in reversed(_children(value))]
    return found


def _children(value):
    attributes = [] if isinstance(value, type) else list(getattr(value, "__dict__", {}).items())
    if isinstance(value, dict):
        return [*value.items(), *attributes]
    if isinstance(value, (list, tuple, set, frozenset)):
        return [*enumerate(value), *attributes]
    return attributes
