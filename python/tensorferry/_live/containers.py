"""Lists the children of each kind of Python object, each with a way to replace it.

Nothing here runs an object's own code: no properties, `__getattr__`, `__setattr__` or `__iter__`.
"""

import collections
import contextlib
import functools
import gc
import sys
import types
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, TypeAlias, cast

import torch

from tensorferry._core import Contents, Sieve
from tensorferry._saving.contents import Step, key_step
from tensorferry._torch import compat

Setter: TypeAlias = Callable[[Any], None]
Child: TypeAlias = tuple[Step, Any, Setter | None]
"""A child's name, its value, and what replaces it. Without a setter, the holder is rebuilt or refilled."""
Swap: TypeAlias = Callable[[Any], Any]

_BUILTINS = (dict, list, tuple, set, frozenset, collections.deque, collections.OrderedDict)


class Filter(NamedTuple):
    """Says which children are listed. With `deep`, those that lead to no tensor are left out."""

    sieve: Sieve
    deep: bool


Lister: TypeAlias = Callable[[Any, Filter], Iterator[Child]]


def is_module(obj: object) -> bool:
    # `isinstance` would be fooled by a proxy that fakes `__class__`.
    return issubclass(type(obj), torch.nn.Module) and compat.is_initialised(obj)


def instance_dict(obj: object) -> dict[Any, Any]:
    try:
        found = object.__getattribute__(obj, "__dict__")
    except AttributeError:
        return {}
    return found if isinstance(found, dict) else {}


def slots_of(cls: type) -> list[types.MemberDescriptorType]:
    bases = [base for base in cls.__mro__ if "__slots__" in vars(base)]
    return [
        member
        for base in bases
        for member in vars(base).values()
        if type(member) is types.MemberDescriptorType
    ]


def attributes(
    obj: object, slots: list[types.MemberDescriptorType], only: Filter, ignored: tuple[str, ...] = ()
) -> Iterator[Child]:
    fields = instance_dict(obj)
    if fields is not obj:  # A dict with attribute access can be its own `__dict__`.
        for _, name, value in only.sieve.entries(dict.items(fields), only.deep):
            if name not in ignored:
                yield str(name), value, partial(dict.__setitem__, fields, name)
    if slots:
        yield from _sifted(_slot_values, obj, only, slots)


def _sifted(
    parts: Callable[..., Iterator[Child]], obj: object, only: Filter, *args: object
) -> Iterator[Child]:
    return (child for child in parts(obj, *args) if only.sieve.passes(child[1], only.deep))


def _slot_values(obj: object, slots: list[types.MemberDescriptorType]) -> Iterator[Child]:
    for slot in slots:
        with contextlib.suppress(AttributeError):
            yield slot.__name__, slot.__get__(obj), partial(slot.__set__, obj)


def _dict_items(obj: dict[Any, Any], only: Filter) -> Iterator[Child]:
    for position, key, value in only.sieve.entries(_dict_base(obj).items(obj), only.deep):
        if type(key) is not str and only.sieve.passes(key, only.deep):
            yield (f"key {position}",), key, None
        if type(key) is str or only.sieve.passes(value, only.deep):
            yield key_step(key, position), value, _dict_setter(obj, key, position)


def _dict_setter(obj: dict[Any, Any], key: object, position: int) -> Setter:
    """Returns a setter that falls back on the position, because a move may replace a key that is a tensor."""

    def setter(value: object) -> None:
        present = key if dict.__contains__(obj, key) else list(_dict_base(obj).keys(obj))[position]
        dict.__setitem__(obj, present, value)

    return setter


def _dict_base(obj: object) -> Any:
    return collections.OrderedDict if isinstance(obj, collections.OrderedDict) else dict


def _sequence_items(base: Any, obj: object, only: Filter) -> Iterator[Child]:
    for index, value in only.sieve.items(base.__iter__(obj), only.deep):
        yield index, value, partial(base.__setitem__, obj, index)


def _fixed_items(base: Any, obj: object, only: Filter) -> Iterator[Child]:
    fields = getattr(type(obj), "_fields", ())
    for index, value in only.sieve.items(base.__iter__(obj), only.deep):
        yield fields[index] if index < len(fields) else index, value, None


def _function_parts(function: types.FunctionType) -> Iterator[Child]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The cell is empty.
            yield name, cell.cell_contents, partial(setattr, cell, "cell_contents")
    for name in ("__defaults__", "__kwdefaults__"):
        yield name, getattr(function, name), partial(setattr, function, name)


def _partial_parts(obj: Any) -> Iterator[Child]:
    def setter(index: int, value: object) -> None:
        state = [obj.func, obj.args, obj.keywords, instance_dict(obj)]
        state[index] = value
        obj.__setstate__(tuple(state))

    yield from (("func", obj.func, partial(setter, 0)), ("args", obj.args, partial(setter, 1)))
    yield "keywords", obj.keywords, partial(setter, 2)


def _method_parts(method: types.MethodType) -> Iterator[Child]:
    yield from (("__self__", method.__self__, None), ("__func__", method.__func__, None))


def _proxied(proxy: object) -> dict[Any, Any]:
    (mapping,) = gc.get_referents(proxy)
    # A mapping with `__module__` is the `__dict__` of a class, which a walk does not enter.
    return mapping if isinstance(mapping, dict) and "__module__" not in mapping else {}


def _proxy_items(proxy: object, only: Filter) -> Iterator[Child]:
    return _dict_items(_proxied(proxy), only)


def _array_items(array: Any, only: Filter) -> Iterator[Child]:
    def setter(index: int, value: object) -> None:
        array[sys.modules["numpy"].unravel_index(index, array.shape)] = value

    if array.dtype == object:
        for index, value in only.sieve.items(array.flat, only.deep):
            yield index, value, partial(setter, index)


_ITEMS: list[tuple[type, Lister]] = [
    (dict, _dict_items),
    *((base, partial(_sequence_items, base)) for base in (list, collections.deque)),
    *((base, partial(_fixed_items, base)) for base in (tuple, set, frozenset)),
    (types.FunctionType, partial(_sifted, _function_parts)),
    (functools.partial, partial(_sifted, _partial_parts)),
    (types.MethodType, partial(_sifted, _method_parts)),
    (types.MappingProxyType, _proxy_items),
]


def item_lister(cls: type) -> Lister | None:
    """Returns the function that lists an instance's children other than its attributes, if it has any."""
    if (numpy := sys.modules.get("numpy")) is not None and issubclass(cls, numpy.ndarray):
        return _array_items
    return next((lister for base, lister in _ITEMS if issubclass(cls, base)), None)


def contents_of(cls: type) -> Contents:
    """Tells the sieve how it can search an instance. One that it cannot search counts as relevant."""
    if cls in _BUILTINS:
        return Contents.BUILTIN
    lister = item_lister(cls)
    if lister is _array_items:
        return Contents.ARRAY
    return Contents.RECORD if lister is None or issubclass(cls, dict | list | tuple) else Contents.RELEVANT


def is_immutable(obj: object) -> bool:
    return issubclass(type(obj), tuple | frozenset | types.MethodType)


def rebuilt(obj: Any, swap: Swap) -> Any:
    """Returns a copy of a tuple, frozenset or bound method in which `swap` has replaced each child."""
    if isinstance(obj, types.MethodType):
        return types.MethodType(swap(obj.__func__), swap(obj.__self__))
    base: Any = tuple if isinstance(obj, tuple) else frozenset
    items = [swap(item) for item in base.__iter__(obj)]
    try:
        new = base.__new__(type(obj), items)
    except TypeError:  # It is a struct sequence, such as torch.return_types.max.
        return type(obj)(items)
    if fields := instance_dict(obj):
        object.__setattr__(new, "__dict__", fields)
    return new


def refill(obj: Any, swap: Swap) -> None:
    """Swaps a set's members, a dict's keys or a tensor's attributes in place."""
    if isinstance(obj, set):
        _fill(set, obj, [swap(member) for member in set.__iter__(obj)])
    elif isinstance(obj, torch.Tensor):
        table = instance_dict(obj)
        _fill(dict, table, [(name, swap(value)) for name, value in table.items()])
    else:
        table = _proxied(obj) if isinstance(obj, types.MappingProxyType) else obj
        base = _dict_base(table)
        _fill(base, table, [(swap(key), value) for key, value in base.items(table)])


def snapshot(obj: object) -> Callable[[], None]:
    """Returns a function that restores the object's current attributes and items."""
    tables = [obj, instance_dict(obj)]
    if is_module(obj):
        tables += compat.module_tables(cast(torch.nn.Module, obj))
    elif type(obj) is types.MappingProxyType:
        tables.append(_proxied(obj))
    steps = [_snapshot_of_dict(table) for table in tables if issubclass(type(table), dict)]
    bases: tuple[Any, ...] = (list, set, collections.deque)
    steps += [partial(_fill, b, obj, list(b.__iter__(obj))) for b in bases if issubclass(type(obj), b)]
    steps += [partial(setter, value) for _, value, setter in _slot_values(obj, slots_of(type(obj))) if setter]

    def restore() -> None:
        for step in steps:
            step()

    return restore


def _snapshot_of_dict(table: Any) -> Callable[[], None]:
    base = _dict_base(table)
    return partial(_fill, base, table, list(base.items(table)))


def _fill(base: Any, obj: Any, contents: list[Any]) -> None:
    base.clear(obj)
    if base is collections.OrderedDict:
        for key, value in contents:
            base.__setitem__(obj, key, value)
    else:
        (base.update if base in (dict, set) else base.extend)(obj, contents)
