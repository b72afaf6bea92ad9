"""Walks a live state beside a file's values, and works out what goes where. It changes nothing."""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from tensorferry import _core
from tensorferry._exclude import find_left_out, parameter_names, state_with_frozen
from tensorferry._loading.fillers import Stream
from tensorferry._torch.dtensors import is_dtensor
from tensorferry.distributed._state import (
    Path,
    has_plain_keys,
    holds_live_values,
    is_optimizer_state,
    is_stateful,
    is_streamed,
    like_tuple,
    path_text,
)

Finish: TypeAlias = Callable[[], Any]
"""It is called once the tensors are filled. It puts the other values in place, and returns the result."""


@dataclass
class Extra:
    """A key of the file that the dict in the same place of the state lacks."""

    path: Path
    node: int
    within: str  # This is "module", "optimizer", "root" or "dict".


@contextlib.contextmanager
def rooted_at(tree: _core.FileTree, node: int) -> Iterator[None]:
    """Within the block, the tree's document consists of this node."""
    root = tree.root
    tree.set_root(node)
    try:
        yield
    finally:
        tree.set_root(root)


class Match:
    """The constructor raises if a module has other frozen weights than the file was saved beside."""

    def __init__(self, document: _core.Document, state: object, strict: bool) -> None:
        self._document, self._tree, self._strict = document, _core.FileTree(document), strict
        self.targets: list[Stream] = []
        """These are the tensors to fill. The index of each is the node of its values."""
        self.wanted: dict[str, int] = {}
        """These nodes have to be built, and put into `built` under the same names."""
        self.built: dict[str, Any] = {}
        self.asked: set[int] = set()
        self.problems: dict[Path, str] = {}
        self.missing: list[tuple[Path, object]] = []
        self.extras: list[Extra] = []
        self.modules: dict[Path, nn.Module] = {}
        self.left_out: dict[Path, _core.LeftOut] = {}
        """These are the keys that each module's exclusions account for."""
        self._beside = list(state.values()) if isinstance(state, dict) else []
        self.homes: dict[int, torch.Tensor] = {}
        """An optimizer's new state is made on meta. By its id, this has the parameter that it follows."""
        self.finish = self._match(state, self._tree.root, (), in_place=True)

    def _match(self, value: Any, node: int, path: Path, *, in_place: bool) -> Finish:
        """Within a Stateful object, `in_place` is False, since its `load_state_dict` takes new values."""
        self.asked.add(node)
        if is_streamed(value):
            return self._tensor(value, node, path)
        if isinstance(value, nn.Module):
            return self._module(value, node, path)
        if isinstance(value, torch.optim.Optimizer) and (finish := self._optimizer(value, node, path)):
            return finish
        if is_stateful(value):
            state = self._match(value.state_dict(), node, path, in_place=False)
            return lambda: (value.load_state_dict(state()), value)[1]
        is_live, found = holds_live_values(value), self._tree.mapping(node)
        has_keys = isinstance(value, dict) and (is_live or (in_place and value and has_plain_keys(value)))
        if has_keys and found is not None:
            is_root = in_place and not path and not hasattr(value, "_metadata")
            return self._dict(value, found, path, in_place=in_place, within="root" if is_root else "dict")
        if is_live and isinstance(value, list | tuple) and (items := self._tree.sequence(node)) is not None:
            return self._sequence(value, items, path, in_place=in_place)
        if is_live:
            return self._problem(path, f"of type {self._tree.type(node)}", f"a {type(value).__name__}")
        new = self._build(node, path)
        return lambda: _replaced(value, new()) if in_place else new()

    def _problem(self, path: Path, in_file: str, in_state: str) -> Finish:
        self.problems[path] = f"{path_text(path)}: {in_file} in the file, but {in_state} in the state"
        return lambda: None

    def _build(self, node: int, path: Path) -> Finish:
        name = path_text(path)
        while name in self.wanted:
            name += " "
        self.asked.add(node)
        self.wanted[name] = node
        return lambda: self.built[name]

    def _tensor(self, tensor: torch.Tensor, node: int, path: Path) -> Finish:
        if (dense := self._tree.dense(node)) is None:
            return self._problem(path, f"of type {self._tree.type(node)}", "a dense tensor")
        dtype, shape = dense
        if shape != list(tensor.shape):
            return self._problem(path, str(shape), str(list(tensor.shape)))
        self.targets.append(Stream(node, path_text(path), tensor, getattr(torch, dtype)))
        return lambda: tensor

    def _dict(
        self, live: dict[Any, Any], found: dict[Any, int], path: Path, *, in_place: bool, within: str
    ) -> Finish:
        children: dict[Hashable, Finish] = {}
        unused = dict(found)
        for key, value in live.items():
            if (own := _own_key(key, found)) not in found:
                if not isinstance(value, dict) or value:  # A DCP folder records no empty dict.
                    self.missing.append(((*path, key), value))
                continue
            unused.pop(own, None)
            inner = self._tree.mapping(found[own]) if key == "state" and is_optimizer_state(live) else None
            children[key] = (
                self._match(value, found[own], (*path, key), in_place=in_place)
                if inner is None
                else self._dict(value, inner, (*path, key), in_place=in_place, within="optimizer")
            )
            self.asked.add(found[own])
        for key, node in unused.items():
            if within in ("root", "module") or self._tree.holds_tensor(node):
                self.extras.append(Extra((*path, key), node, within))
            else:  # A setting such as `initial_lr` appears only once training has begun.
                children[key] = self._build(node, (*path, key))

        def finish() -> dict[Any, Any]:
            for key, child in children.items():
                live[key] = child()
            return live

        return finish

    def _sequence(self, live: Any, nodes: list[int], path: Path, *, in_place: bool) -> Finish:
        if len(nodes) != len(live):
            return self._problem(path, f"{len(nodes)} items", str(len(live)))
        children = [self._match(live[i], node, (*path, i), in_place=in_place) for i, node in enumerate(nodes)]

        def finish() -> Any:
            items = [child() for child in children]
            return like_tuple(live, items) if isinstance(live, tuple) else _replaced(live, items)

        return finish

    def _module(self, module: nn.Module, node: int, path: Path) -> Finish:
        if (found := self._tree.mapping(node)) is None:
            return self._problem(path, f"of type {self._tree.type(node)}", "a module")
        self.modules[path] = module
        live = state_with_frozen(module)
        with rooted_at(self._tree, node):
            left_out = self.left_out[path] = find_left_out(module, self._document, self._strict)
        for key in left_out.keys:
            live.pop(key, None)
            found.pop(key, None)
        state = self._dict(live, found, path, in_place=False, within="module")
        # This runs hooks and sets extra state. The filled tensors are copied onto themselves, which is free.
        return lambda: (module.load_state_dict(state(), strict=False), module)[1]

    def _optimizer(self, optimizer: torch.optim.Optimizer, node: int, path: Path) -> Finish | None:
        """Goes by the file's state, since a new optimizer has none. An unusual state dict gives None."""
        tree = self._tree
        found = tree.mapping(node) or {}
        groups = tree.sequence(found["param_groups"]) if "param_groups" in found else None
        saved = tree.mapping(found["state"]) if "state" in found else {}
        if groups is None or saved is None or optimizer.state_dict().keys() != {"state", "param_groups"}:
            return None
        lists = [(tree.mapping(group) or {}).get("params") for group in groups]
        keys = [
            [] if one is None else [tree.as_key(key) for key in tree.sequence(one) or ()] for one in lists
        ]
        sizes = [len(group["params"]) for group in optimizer.param_groups]
        if [len(group) for group in keys] != sizes:
            return self._problem(path, f"groups of {[len(group) for group in keys]} parameters", str(sizes))
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        in_order = [key for group in keys for key in group]
        states, unused = {}, dict(saved)
        for key, name, parameter in zip(
            in_order, self._keys_of(parameters, in_order), parameters, strict=True
        ):
            if (own := _own_key(name, saved)) in saved:
                where = (*path, "state", own)
                states[key] = self._parameter_state(optimizer, parameter, unused.pop(own, saved[own]), where)
        states |= {key: self._build(other, (*path, "state", key)) for key, other in unused.items()}
        rest = {key: self._build(other, (*path, key)) for key, other in found.items() if key != "state"}

        def finish() -> torch.optim.Optimizer:
            state = {key: one() for key, one in states.items()}
            optimizer.load_state_dict({"state": state} | {key: one() for key, one in rest.items()})
            return optimizer

        return finish

    def _keys_of(self, parameters: list[torch.Tensor], keys: list[Any]) -> list[Any]:
        """Returns each parameter's key. Names, as `get_state_dict` saves them, count for more than order."""
        for module in (*self.modules.values(), *self._beside):
            if isinstance(module, nn.Module):
                known = parameter_names(module)
                names = [known.get(id(parameter)) for parameter in parameters]
                if set(names) == set(keys):
                    return names
        return keys

    def _parameter_state(
        self, optimizer: torch.optim.Optimizer, parameter: torch.Tensor, node: int, path: Path
    ) -> Finish:
        if (found := self._tree.mapping(node)) is None:
            return self._build(node, path)
        children, old = {}, optimizer.state.get(parameter)
        for key, value in found.items():
            dense, tensor = self._tree.dense(value), old.get(key) if isinstance(old, dict) else None
            if dense is None or (key == "step" and not dense[1]):
                children[key] = self._build(value, (*path, key))
                continue
            if not _may_be_state(optimizer, parameter, dense[1]):
                return self._problem((*path, key), str(dense[1]), f"a parameter of {list(parameter.shape)}")
            if not (
                isinstance(tensor, torch.Tensor) and is_streamed(tensor) and list(tensor.shape) == dense[1]
            ):
                tensor = _state_on_meta(parameter, dense[1], getattr(torch, dense[0]))
                self.homes[id(tensor)] = parameter
            children[key] = self._tensor(tensor, value, (*path, key))
        return lambda: {key: child() for key, child in children.items()}


def _own_key(key: Hashable, found: dict[Any, int]) -> Hashable:
    """Returns the key as the file has it. A DCP folder turns every key into a string."""
    return key if key in found else str(key)


def _replaced(old: object, new: Any) -> Any:
    """Returns the file's value, in the old container or on the old device where there is one."""
    if isinstance(old, dict) and isinstance(new, dict):
        old.clear()
        for key, value in new.items():
            old[key] = value
    elif isinstance(old, list) and isinstance(new, list):
        old[:] = new
    elif isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor) and not old.is_meta:
        return new.to(old.device)
    else:
        return new
    return old


def _may_be_state(optimizer: torch.optim.Optimizer, parameter: torch.Tensor, shape: list[int]) -> bool:
    """PyTorch's optimizers but LBFGS keep what broadcasts to the parameter. Others may keep any shape."""
    is_known = (
        type(optimizer).__module__.startswith("torch.optim.") and type(optimizer) is not torch.optim.LBFGS
    )
    if not is_known or not shape or is_lazy(parameter):
        return True
    sizes = zip(shape, parameter.shape, strict=False)
    return shape == [1] or (len(shape) == parameter.ndim and all(size in (1, own) for size, own in sizes))


def _state_on_meta(parameter: Any, shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    """A state of the parameter's shape is sharded like it, and any other is replicated, as PyTorch's are."""
    if shape == list(parameter.shape) and is_streamed(parameter):
        return torch.empty_like(parameter, dtype=dtype, device="meta", requires_grad=False)
    whole = torch.empty(shape, dtype=dtype, device="meta")
    if not shape or not is_dtensor(parameter):
        return whole
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(whole, parameter.device_mesh, run_check=False)
