"""Points aliases and views at the new memory that `Module.to_empty` gives to parameters and buffers."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from tensorferry._live.changes import Changes
from tensorferry._live.conversion import span, storage_id, views_a_storage
from tensorferry._live.walk import Node, Walk


@dataclass(frozen=True)
class _View:
    owner: Node
    owner_stride: tuple[int, ...]
    offset: int  # It counts elements from the owner's first one.


class RegisteredViews:
    """Records the unregistered views of parameters and buffers. Create it before `to_empty` parts them."""

    def __init__(self, walk: Walk) -> None:
        self._registered = [node for node in walk.tensors if node.preferred.is_registered]
        owners: dict[int, list[Node]] = {}
        for node in self._registered:
            if views_a_storage(node.obj):
                owners.setdefault(storage_id(node.obj), []).append(node)
        self._views: dict[Node, _View] = {}
        for node in walk.tensors:
            view = node.obj
            if node.preferred.is_registered or isinstance(view, nn.Parameter) or not views_a_storage(view):
                continue
            for owner in owners.get(storage_id(view), ()):
                if _lies_within(view, owner.obj):
                    offset = view.storage_offset() - owner.obj.storage_offset()
                    self._views[node] = _View(owner, owner.obj.stride(), offset)

    def restore(self, changes: Changes) -> set[Node]:
        """Rebuilds the aliases and views after `to_empty`, and returns the nodes that are now up to date."""
        replacements: dict[Node, Any] = {
            node: getattr(holder.obj, str(node.preferred.name))
            for node in self._registered
            if (holder := node.preferred.holder)
        }
        for node, view in self._views.items():
            old, owner = node.obj, replacements[view.owner]
            if owner.stride() == view.owner_stride:
                base = owner if old.requires_grad else owner.detach()
                with torch.enable_grad():
                    new = base.as_strided(old.shape, old.stride(), owner.storage_offset() + view.offset)
                replacements[node] = new
        changes.replace({node: new for node, new in replacements.items() if new is not node.obj})
        return set(replacements)


def _lies_within(view: torch.Tensor, owner: torch.Tensor) -> bool:
    (begin, end), (owner_begin, owner_end) = span(view), span(owner)
    return view.dtype == owner.dtype and owner_begin <= begin and end <= owner_end
