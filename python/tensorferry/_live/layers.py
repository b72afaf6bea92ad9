"""Keeps a move's walk out of the plain layers of a model, and converts their tensors in one loop.

A plain layer is a submodule for which `Module._apply` does all that a move would: it and its own submodules
hold only ordinary parameters and buffers, to which nothing else in the walk refers. Most of a model is like
that, and a node for each of its tensors would take longer than converting them.
"""

import contextlib
import operator
import types
from collections.abc import Callable, Container, Iterable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import nn

from tensorferry._core import Sieve
from tensorferry._live import containers, placement
from tensorferry._live.changes import Changes
from tensorferry._live.conversion import CPU, Request, autograd_off, storage_id, views_a_storage
from tensorferry._live.custom_movers import Preparation, registered_mover
from tensorferry._live.device_attributes import DEVICE_ATTRIBUTES
from tensorferry._live.own_way import OWN_METHODS, class_way, own_way
from tensorferry._live.walk import Node, Walk, new_sieve
from tensorferry._torch import compat

_SPECIAL_ATTRIBUTES = frozenset({*DEVICE_ATTRIBUTES, *OWN_METHODS, placement.DEVICE})


class PlainLayers:
    """The plain layers that the walks of one move leave out."""

    def __init__(self, request: Request, sieve: Sieve | None = None) -> None:
        self._request = request
        self._sieve = sieve or new_sieve()
        self._target = torch.empty(0, device=request.device or CPU)
        self._is_plain_class: Callable[[type], bool] = cache(_is_plain_class)
        self._parents: dict[int, nn.Module | None] = {}  # This has the id of every module that was scanned.
        self._shown: set[int] = set()  # The ids of those that are not plain, and of their ancestors.
        self._done: set[int] = set()  # The ids of the layers that an owner's code has moved.
        self._has_code_run = False  # A model that appears after that is one that an owner's code has made.
        self._by_storage: dict[int, nn.Module] = {}
        self._outermost: list[tuple[Node, str, nn.Module]] = []  # Each with its parent, and its name there.

    def __bool__(self) -> bool:
        return bool(self._outermost)

    def walk(self, walk: Callable[..., Walk]) -> Walk:
        """Returns `walk(sieve=..., omits=...)`, which is repeated if it finds a layer in another way too."""
        self._outermost.clear()
        while not compat.converts_by_replacing():
            found = walk(sieve=self._sieve, omits=self._omits)
            needs_all = bool(self._outermost) and _needs_every_layer(found)
            if not (needs_all or (self._outermost and self._show_what_is_in(found))):
                return found
            found.close()
            self._outermost.clear()
            if needs_all:
                break
        return walk(sieve=self._sieve)

    def whole(self, model: nn.Module) -> list[nn.Module]:
        """Returns a model and all its submodules if they are plain but for the model's hooks, or else []."""
        fields = vars(model).copy()
        fields.pop(placement.DEVICE, None)
        with contextlib.closing(self):
            self._parents[id(model)] = None
            if not (self._is_plain_class(type(model)) and self._holds_only_weights(model, fields)):
                return []
            modules = self._scan(model)
            return modules if len(self._shown) == 1 else []

    def close(self) -> None:
        self._outermost.clear()
        self._parents.clear()
        self._shown.clear()
        self._by_storage.clear()

    @contextlib.contextmanager
    def left_to_own_code(self, nodes: Container[Node], mode: object, changes: Changes) -> Iterator[None]:
        """Lets the code of the nodes convert their layers, without the cost of `mode` watching that.

        A layer that the code leaves behind, or changes in another way, is no longer plain.
        """
        self._has_code_run = True
        tops = [top for parent, _, top in self._outermost if parent in nodes]
        layers = _with_descendants(tops)
        before = [_Contents.of(layer) for layer in layers]
        changes.on_undo(_restore, layers, before)
        apply = partial(compat.apply_outside_mode, mode)
        for top in tops:
            vars(top)[compat.APPLY] = types.MethodType(apply, top)
        yield
        for top in tops:
            vars(top).pop(compat.APPLY, None)
        self._done.update(map(id, layers))
        for layer, contents in zip(layers, before, strict=True):
            if not contents.were_only_converted(layer, self._request):
                self._show(layer)

    def convert(self, changes: Changes) -> None:
        """Moves the layers that no owner's code has had."""
        layers = _with_descendants(top for _, _, top in self._outermost if id(top) not in self._done)
        request = self._request
        changes.on_undo(_restore, layers, [_Contents.of(layer) for layer in layers])
        with autograd_off():
            for layer in layers:
                parameters, buffers, _ = compat.module_tables(layer)
                try:
                    for name, weight in parameters.items():  # noqa: B007
                        if weight is not None and request.changes(weight):
                            weight.data = request.apply(weight)
                            if (gradient := weight.grad) is not None:
                                gradient.data = request.apply(gradient)
                    for name, buffer in buffers.items():
                        if buffer is not None and request.changes(buffer):
                            buffers[name] = changes.record(buffer, request.apply(buffer))
                except Exception as error:
                    error.add_note(f"tensorferry could not move {self._path(layer, name)}.")
                    raise

    def _path(self, layer: nn.Module, name: str) -> str:
        while id(parent := self._parents[id(layer)]) not in self._shown and parent is not None:
            own = next(key for key, child in compat.module_tables(parent)[2].items() if child is layer)
            layer, name = parent, f"{own}.{name}"
        holder, own = next((holder, own) for holder, own, top in self._outermost if top is layer)
        return holder.path_of(f"{own}.{name}")

    def _omits(self, parent: Node, name: str, layer: Any) -> bool:
        if id(parent.obj) not in self._parents:
            if self._has_code_run or parent.module is not None or _is_in_an_owner(parent):
                return False
            self._scan(parent.obj)
        is_plain = id(layer) not in self._shown and self._parents.get(id(layer)) is parent.obj
        if is_plain := is_plain and parent.registered and id(parent.obj) in self._shown:
            self._outermost.append((parent, name, layer))
        return is_plain

    def _scan(self, model: nn.Module) -> list[nn.Module]:
        parents, modules = self._parents, [model]
        parents[id(model)] = None
        self._show(model)
        for module in modules:
            fields = vars(module)
            if not (self._is_plain_class(type(module)) and self._holds_only_weights(module, fields)):
                self._show(module)
                if not containers.is_module(module):
                    continue
            for child in fields[compat.SUBMODULES].values():
                if id(child) in parents:
                    self._show(child)
                    self._show(module)
                elif child is not None:
                    parents[id(child)] = module
                    modules.append(child)
        return modules

    def _holds_only_weights(self, module: nn.Module, fields: dict[str, Any]) -> bool:
        if compat.SUBMODULES not in fields or not _SPECIAL_ATTRIBUTES.isdisjoint(fields):
            return False
        if self._sieve.has_attributes(fields, compat.MODULE_TABLES):
            return False
        for weight in fields[compat.PARAMETERS].values():
            if weight is None:
                continue
            if type(weight) is not nn.Parameter or not self._is_alone(weight, module):
                return False
            if weight.__dict__ and self._sieve.has_attributes(weight.__dict__, ()):
                return False
            if (gradient := weight.grad) is not None and not self._is_plain_tensor(gradient, module):
                return False
        for buffer in fields[compat.BUFFERS].values():
            if buffer is not None and not self._is_plain_tensor(buffer, module):
                return False
        return True

    def _is_plain_tensor(self, tensor: torch.Tensor, module: nn.Module) -> bool:
        if type(tensor) is not torch.Tensor or tensor.__dict__ or tensor.requires_grad:
            return False
        may_be_rng_state = tensor.dtype is torch.uint8
        return not may_be_rng_state and compat.view_base(tensor) is None and self._is_alone(tensor, module)

    def _is_alone(self, tensor: torch.Tensor, module: nn.Module) -> bool:
        """True for a dense tensor with values, whose storage no tensor scanned so far has."""
        if not compat.is_dense_like(tensor, self._target):
            return False
        storage = tensor.untyped_storage()
        if (identity := getattr(storage, compat.STORAGE_IDENTITY)) in self._by_storage:
            self._show(self._by_storage[identity])
            return False
        self._by_storage[identity] = module
        return storage.nbytes() > 0

    def _show(self, module: nn.Module | None) -> None:
        while module is not None and id(module) not in self._shown:
            self._shown.add(id(module))
            module = self._parents[id(module)]

    def _show_what_is_in(self, walk: Walk) -> bool:
        """Shows the layers that the walk has reached by another path, and returns whether there were any."""
        before = len(self._shown)
        for node in walk.modules:
            self._show(node.obj if id(node.obj) in self._parents else None)
        for node in walk.tensors:
            self._show(self._by_storage.get(storage_id(node.obj)) if views_a_storage(node.obj) else None)
        return len(self._shown) > before


def _is_plain_class(cls: type) -> bool:
    is_special = class_way(cls) or registered_mover(cls) or containers.slots_of(cls)
    return issubclass(cls, nn.Module) and not (is_special or containers.item_lister(cls))


def _needs_every_layer(walk: Walk) -> bool:
    """The table of libraries asks which weights change, and code that makes copies has to be watched."""
    if any(isinstance(registered_mover(cls), Preparation) for cls in walk.classes):
        return True
    ways = {own_way(node.obj) for node in walk.modules}
    return any(way is not None and not way.named.isdisjoint(("Parameter", "deepcopy")) for way in ways)


def _is_in_an_owner(node: Node) -> bool:
    while (holder := node.first.holder) is not None:
        if own_way(holder.obj) is not None:
            return True
        node = holder
    return False


def _with_descendants(tops: Iterable[nn.Module]) -> list[nn.Module]:
    layers = list(tops)
    for layer in layers:
        if children := vars(layer)[compat.SUBMODULES]:
            layers += [child for child in children.values() if child is not None]
    return layers


class _Contents(NamedTuple):
    """What a layer held before it was converted."""

    attributes: dict[str, Any]
    tables: list[dict[str, Any]]
    values: list[tuple[torch.Tensor, torch.Tensor]]  # Each tensor with its data.
    gradients: list[torch.Tensor | None]  # One for each parameter.

    @staticmethod
    def of(layer: nn.Module) -> "_Contents":
        parameters, buffers, children = compat.module_tables(layer)
        gradients = [None if weight is None else weight.grad for weight in parameters.values()]
        tensors = (*parameters.values(), *buffers.values(), *gradients)
        values = [(tensor, tensor.data) for tensor in tensors if tensor is not None]
        return _Contents(
            vars(layer).copy(), [parameters.copy(), buffers.copy(), children.copy()], values, gradients
        )

    def were_only_converted(self, layer: nn.Module, request: Request) -> bool:
        parameters, buffers, children = compat.module_tables(layer)
        for tensor in (*parameters.values(), *buffers.values(), *self.gradients):
            if tensor is not None and request.changes(tensor):
                return False
        return _is_same(vars(layer), self.attributes) and _is_same(children, self.tables[-1])


def _is_same(table: dict[str, Any], copy: dict[str, Any]) -> bool:
    return len(table) == len(copy) and all(map(operator.is_, table.values(), copy.values()))


def _restore(layers: list[nn.Module], before: list[_Contents]) -> None:
    for layer, contents in zip(layers, before, strict=True):
        vars(layer).update(contents.attributes)
        for name in vars(layer).keys() - contents.attributes.keys():
            del vars(layer)[name]
        for table, copy in zip(compat.module_tables(layer), contents.tables, strict=True):
            table.clear()
            table.update(copy)
        for tensor, data in contents.values:
            tensor.data = data
        for weight, gradient in zip(contents.tables[0].values(), contents.gradients, strict=True):
            if weight is not None:
                weight.grad = gradient
