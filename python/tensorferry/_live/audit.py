"""`ferry.audit`, which describes each tensor that a walk finds and has the engine look for strays."""

from collections.abc import Iterable

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from tensorferry import _core
from tensorferry._collector import collector_paused
from tensorferry._exclude import exclusion_test
from tensorferry._inventory import Inventory
from tensorferry._live.bookkeeping import Bookkeeping, find_bookkeeping, number_optimizer_state
from tensorferry._live.conversion import storage_id, views_a_storage
from tensorferry._live.deliberate import find_deliberate
from tensorferry._live.plan import is_recomputed
from tensorferry._live.rows import LiveRow, LiveScope
from tensorferry._live.walk import Link, Node, Place, Walk
from tensorferry._torch import compat


def audit(*objs: object) -> Inventory:
    """Lists every tensor of live objects, such as a model and its optimizer, with its device and role.

    `Module.to` misses the rows whose role is "unregistered". `assert not ferry.audit(model).strays` checks
    that every tensor is on the device of the weights that it belongs with. The first module's paths have no
    prefix. Those of the other objects start with "optimizer" or the name of their class.
    """
    with collector_paused(), Walk(named_roots((None, obj) for obj in objs)) as walk:
        return inventory_of(walk)[0]


def named_roots(objs: Iterable[tuple[str | None, object]]) -> list[tuple[str | None, object]]:
    """Orders the objects, and gives each but the first a unique name for its paths to start with.

    Modules come first, so that parameters are listed under their registered names.
    """
    ordered = sorted(objs, key=lambda pair: not isinstance(pair[1], nn.Module))
    roots: list[tuple[str | None, object]] = [(None, obj) for _, obj in ordered[:1]]
    taken = set(dir(ordered[0][1])) if ordered and isinstance(ordered[0][1], nn.Module) else set()
    for given, obj in ordered[1:]:
        name = stem = given or ("optimizer" if isinstance(obj, torch.optim.Optimizer) else type(obj).__name__)
        number = 1
        while name in taken:
            name = f"{stem}{(number := number + 1)}"
        taken.add(name)
        roots.append((name, obj))
    return roots


def inventory_of(walk: Walk) -> tuple[Inventory, list[Place]]:
    """Returns the inventory, and the place that each of its rows describes."""
    number_optimizer_state(walk)
    bookkeeping = find_bookkeeping(walk)
    stays, modules = {*bookkeeping.on_host, *bookkeeping.keeps_device, *find_deliberate(walk)}, walk.modules
    scopes: dict[Node | None, int] = {None: 0} | {node: index + 1 for index, node in enumerate(modules)}
    places = [place for place in walk.places if _is_listed(place)]
    first_rows = {place.node: row for row, place in reversed(list(enumerate(places)))}
    excluded = _excluded_places(modules)
    storages: dict[int, int] = {}
    rows = []
    for place in places:
        tensor = _as_plain(place.node.obj) if nn.parameter.is_lazy(place.node.obj) else place.node.obj
        role, kind = _role(place, bookkeeping), _kind(tensor)
        parameter = _parameter_of(place, role, bookkeeping)
        nbytes = sum(part.numel() * part.itemsize for part in _parts(tensor, kind))
        storage, storage_nbytes = _storage(tensor, nbytes, storages)
        may_be_anywhere = place.node in stays or is_recomputed(place.node)
        row = LiveRow(
            path=place.path,
            kind=kind,
            role=role,
            dtype=str(tensor.dtype).removeprefix("torch."),
            shape=_shape(tensor),
            device=str(tensor.device),
            nbytes=nbytes,
            storage=storage,
            storage_nbytes=storage_nbytes,
            saved=_is_saved(place, bookkeeping) and place not in excluded,
            scope=None if may_be_anywhere else scopes[_enclosing_module(place)],
            parameter_row=first_rows.get(parameter) if parameter else None,
        )
        rows.append(row)
    tree = [
        LiveScope(
            parent=scopes[node.module],
            name=str(node.first.name),
            is_average=issubclass(type(node.obj), AveragedModel),
        )
        for node in modules
    ]
    return Inventory(_core.live_inventory(rows=rows, scopes=tree)), places


def _as_plain(lazy: torch.Tensor) -> torch.Tensor:
    """Returns an empty tensor for a lazy one, which refuses to tell its shape."""
    return torch.empty(0, dtype=lazy.dtype, device=lazy.device)


def _enclosing_module(place: Place) -> Node | None:
    holder = place.holder
    return holder if holder is None or holder.is_module else holder.module


def _parameter_of(place: Place, role: str, bookkeeping: Bookkeeping) -> Node | None:
    """Returns the parameter whose device a gradient or a tensor of optimizer state has to share."""
    if place.link is Link.GRADIENT:
        return place.holder
    return bookkeeping.parameter_of.get(place.node) if role == "optimizer_state" else None


def _is_listed(place: Place) -> bool:
    """True if the place gets a row. An optimizer's or an RNN's reference to a parameter does not."""
    if not place.node.is_tensor:
        return False
    return (
        place.is_registered or not isinstance(place.node.obj, nn.Parameter) or place is place.node.preferred
    )


def _role(place: Place, bookkeeping: Bookkeeping) -> str:
    node = place.node
    if place.is_registered:
        return "parameter" if place.link is Link.PARAMETER else "buffer"
    if node in bookkeeping.on_host:
        return "bookkeeping"
    if node in bookkeeping.parameter_of or node in bookkeeping.settings:
        return "optimizer_state"
    if place.link is Link.GRADIENT:
        return "gradient"
    return "parameter" if isinstance(node.obj, nn.Parameter) and node.module is None else "unregistered"


def _is_saved(place: Place, bookkeeping: Bookkeeping) -> bool:
    """True if the state dict of the model or optimizer has the tensor, unless it is excluded."""
    if place.is_registered and place.holder is not None:
        return place.name not in compat.unsaved_buffers(place.holder.obj)
    return place.node in bookkeeping.parameter_of or place.node in bookkeeping.settings


def _excluded_places(modules: list[Node]) -> set[Place]:
    """Returns the parameters and buffers that `exclude` and `exclude_frozen` leave out of the state dict."""
    excluded: set[Place] = set()
    for module in modules:
        if (is_excluded := exclusion_test(module.obj)) is None:
            continue
        pending = [("", module)]
        while pending:
            prefix, owner = pending.pop()
            for place in owner.children:
                key = f"{prefix}{place.name}"
                if place.link is Link.SUBMODULE and place.node.first is place:
                    pending.append((f"{key}.", place.node))
                elif place.is_registered and is_excluded(key, place.node.obj):
                    excluded.add(place)
    return excluded


def _storage(tensor: torch.Tensor, nbytes: int, numbers: dict[int, int]) -> tuple[int | None, int]:
    """Returns the number and the size of the tensor's storage. A new storage is added to `numbers`."""
    if tensor.is_meta:
        return None, 0
    if not views_a_storage(tensor):
        return None, nbytes
    return numbers.setdefault(storage_id(tensor), len(numbers)), tensor.untyped_storage().nbytes()


def _kind(tensor: torch.Tensor) -> str:
    kinds = {
        "meta": tensor.is_meta,
        "nested": tensor.is_nested,
        "wrapper": compat.is_wrapper(tensor),
        "quantized": tensor.is_quantized,
        "sparse": "sparse" in str(tensor.layout),
    }
    return next((kind for kind, holds in kinds.items() if holds), "dense")


def _shape(tensor: torch.Tensor) -> list[int]:
    """Returns the shape, with -1 for a ragged dimension."""
    if tensor.is_nested and tensor.layout == torch.strided:
        return [tensor.size(0), *[-1] * (tensor.dim() - 1)]
    return [int(size) if isinstance(size, int) else -1 for size in tensor.shape]


def _parts(tensor: torch.Tensor, kind: str) -> list[torch.Tensor]:
    """Returns the dense tensors that hold the tensor's data."""
    if kind == "sparse":
        return compat.sparse_parts(tensor)
    return [tensor.values()] if tensor.is_nested else [tensor]
