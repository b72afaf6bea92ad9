"""Builds sparse tensors, and checks that their indices cannot make a later operation reach out of bounds.

The check runs on the host, because on a GPU a failed one is an assertion that ends the process's use of it.
It does not ask for order: PyTorch's own products leave the indices within a row unsorted.
"""

import contextlib
from typing import Any

import torch


def build(layout: torch.layout, parts: tuple[Any, ...], *, check: bool = False) -> torch.Tensor:
    """`parts` are the indices, the values and the size. For COO, `is_coalesced` may follow."""
    if layout != torch.sparse_coo:
        return torch.sparse_compressed_tensor(
            *parts, layout=layout, check_invariants=check, device=parts[2].device
        )
    coalesced = parts[3] if len(parts) > 3 else None
    return torch.sparse_coo_tensor(
        *parts[:3], check_invariants=check, is_coalesced=coalesced, device=parts[1].device
    )


def check_indices(layout: torch.layout, parts: tuple[Any, ...]) -> None:
    """Raises PyTorch's RuntimeError if the parts do not fit together."""
    count = 2 if layout == torch.sparse_coo else 3
    # The file may have given the parts attributes that hide their methods. `detach` drops them.
    on_host = (*(torch.Tensor.detach(part).cpu() for part in parts[:count]), parts[count])
    try:
        build(layout, on_host, check=True)
    except RuntimeError:
        if layout == torch.sparse_coo or not _is_only_unsorted(layout, *on_host):
            raise


def _is_only_unsorted(
    layout: torch.layout, compressed: torch.Tensor, plain: torch.Tensor, values: torch.Tensor, size: Any
) -> bool:
    """True if the plain indices are in range, and the tensor would be valid with 0, 1, 2... in each row."""
    with contextlib.suppress(RuntimeError, IndexError):
        positions = (
            torch.arange(plain.shape[-1], dtype=plain.dtype, device="cpu").expand_as(plain).contiguous()
        )
        rows = torch.searchsorted(compressed.contiguous(), positions, right=True) - 1
        in_order = (positions - compressed.gather(-1, rows)).to(plain.dtype)
        build(layout, (compressed, in_order, values, size), check=True)
        axis = plain.ndim if layout in (torch.sparse_csr, torch.sparse_bsr) else plain.ndim - 1
        block = values.shape[axis + 1] if layout in (torch.sparse_bsr, torch.sparse_bsc) else 1
        return bool(((plain >= 0) & (plain.long() < size[axis] // block)).all())
    return False
