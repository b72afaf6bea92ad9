"""Describes a class's own way of moving: its `to` method, or a module's override of `_apply`.

What such code leaves alone stays, but only if the class can have meant it. So this module also reads, from
the bytecode and without running it, which attributes the class sets and which its moving code names.
"""

import contextlib
import dis
import inspect
import itertools
import types
from collections.abc import Iterator
from functools import cached_property, lru_cache, partial, partialmethod
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from tensorferry._live.containers import instance_dict
from tensorferry._live.conversion import NO_CHANGE, Request

OWN_METHODS = ("to", "_apply")


def own_way(obj: object) -> "OwnWay | None":
    """Returns the object's own way of moving, or None if it has none."""
    cls: Any = type(obj)
    if issubclass(cls, nn.Module) and not (fields := vars(obj)).keys().isdisjoint(OWN_METHODS):
        patches = {name: fields[name] for name in OWN_METHODS if _is_patch(fields.get(name), obj)}
        if patches:
            return OwnWay(cls, patches)
    return class_way(cls)


@lru_cache(maxsize=256)
def class_way(cls: type) -> "OwnWay | None":
    if issubclass(cls, torch.Tensor | PackedSequence):
        return None
    way = OwnWay(cls, {})
    return way if way.has_to or way.has_apply else None


def _is_patch(value: Any, module: object) -> bool:
    """True for a function that takes a method's place on one module. A decorator of that method does not."""
    if type(value) not in (types.FunctionType, types.MethodType, partial):
        return False
    return getattr(getattr(value, "__wrapped__", None), "__self__", None) is not module


def _is_method(member: object) -> bool:
    is_descriptor = hasattr(type(member), "__get__") and not issubclass(type(member), staticmethod)
    is_python = not inspect.isbuiltin(member) and type(member) is not types.MethodDescriptorType
    return type(member) is partialmethod or (is_descriptor and is_python and callable(member))


def _own_classes(cls: type) -> list[type]:
    """Returns the class and its bases, without nn.Module and Movable, whose way is the usual one."""
    return [
        base for base in cls.__mro__ if base not in (nn.Module, object) and base.__module__ != "tensorferry"
    ]


class OwnWay:
    def __init__(self, cls: type, patches: dict[str, Any]) -> None:
        """`patches` are the methods that were assigned to one instance."""
        self._cls, self._patches, self._is_module = cls, patches, issubclass(cls, nn.Module)
        names = OWN_METHODS if self._is_module else ("to",)
        self._definers = [b for b in _own_classes(cls) if any(_is_method(vars(b).get(n)) for n in names)]
        self._methods = [n for n in names if n in patches or any(n in vars(b) for b in self._definers)]
        self._sets: dict[object, bool] = {}
        self.has_to, self.has_apply = "to" in self._methods, "_apply" in self._methods

    def __str__(self) -> str:
        name = self._methods[0]
        return f"{next((base for base in self._definers if name in vars(base)), self._cls).__name__}.{name}"

    def call(self, obj: Any, request: Request) -> Any:
        """Runs the object's own code for as much of the request as that accepts, and returns its result."""
        result, rest = None, request
        if self.has_to:
            args, kwargs, rest = self._arguments(request)
            with contextlib.suppress(*[NotImplementedError] if self._is_stub else []):
                result = self._bound_to(obj)(*args, **kwargs) if rest != request else None
        if self._is_module and not rest.is_empty:
            nn.Module.to(obj, device=rest.device, dtype=rest.dtype, non_blocking=rest.non_blocking)
        return result if not self._is_module or isinstance(result, nn.Module) else None

    def _bound_to(self, obj: object) -> Any:
        return self._patches.get("to") or partial(self._cls.to, obj)  # type: ignore[attr-defined]

    @property
    def _is_stub(self) -> bool:
        """True if `to` does nothing but raise NotImplementedError, which leaves every tensor where it is."""
        return self._names_in_to == {"NotImplementedError"}

    @cached_property
    def _code_of_to(self) -> list[types.CodeType]:
        return list(_code_of(self._patches.get("to") or inspect.getattr_static(self._cls, "to", None)))

    @cached_property
    def _names_in_to(self) -> set[str]:
        return {name for code in self._code_of_to for name in code.co_names}

    def _spelled(self, device: torch.device, parameter: inspect.Parameter | None) -> torch.device | str:
        """Returns the device as text if `to` treats it as text, since a torch.device equals no string."""
        annotation = "" if parameter is None else str(parameter.annotation)
        if "device" in annotation or not self._names_in_to.isdisjoint({"type", "index"}):
            return device
        is_text = annotation in ("str", str(str)) or "startswith" in self._names_in_to
        return str(device) if is_text or any(map(_compares_with_a_device_name, self._code_of_to)) else device

    def unasked(self, request: Request) -> Request:
        """Returns the part of the request that the class's own code has no way of doing, such as a cast."""
        return NO_CHANGE if self.has_apply else self._arguments(request)[2]

    def _arguments(self, request: Request) -> tuple[list[object], dict[str, object], Request]:
        """Returns the arguments and the keywords for `to`, and the part of the request that they omit."""
        try:
            signature = inspect.signature(self._bound_to(None))
        except ValueError:  # It takes no arguments at all, or is compiled.
            return [], {}, request
        parameters = list(signature.parameters.values())
        names, first = [p.name for p in parameters], parameters[0] if parameters else None
        if first is not None and first.name in ("unit", "units"):  # It converts a physical quantity.
            return [], {}, request
        device = request.device and self._spelled(request.device, signature.parameters.get("device", first))
        dtype = request.dtype
        args: list[object] = []
        kwargs: dict[str, object] = {}
        if device is not None and "device" in names[1:] + [
            p.name for p in parameters if p.kind is p.KEYWORD_ONLY
        ]:
            kwargs["device"] = device
        elif device is not None and first is not None and first.name != "dtype":
            kwargs.update({"device": device} if first.kind is first.VAR_KEYWORD else {})
            args += [] if kwargs else [device]
        else:
            device = None
        takes_anything = first is not None and first.kind is first.VAR_POSITIONAL
        if dtype is None:
            pass
        elif "dtype" in names:
            kwargs["dtype"] = dtype
        elif not args and first is not None and (takes_anything or "dtype" in first.name):
            args.append(dtype)
        elif any(p.kind is p.VAR_KEYWORD for p in parameters):
            kwargs["dtype"] = dtype
        elif takes_anything:
            args.append(dtype)
        else:
            dtype = None
        if request.non_blocking and ("non_blocking" in names or (takes_anything and self._is_module)):
            kwargs["non_blocking"] = True
        for parameter in parameters[len(args) :]:  # `Tensor.to` takes None for what does not change.
            if parameter.name in ("device", "dtype") and parameter.default is parameter.empty:
                kwargs.setdefault(parameter.name, None)
        try:
            signature.bind(*args, **kwargs)
        except TypeError:
            return [], {}, request
        if device is None and (dtype is None or ("dtype" not in names and "device" in kwargs)):
            return [], {}, request
        rest = Request(
            None if device else request.device, None if dtype else request.dtype, request.non_blocking
        )
        return args, kwargs, rest

    @cached_property
    def named(self) -> frozenset[str]:
        """The names and strings in the moving code, and in the methods of the class that it calls."""
        found, pending = set(self._methods), list(self._methods)
        used: set[str] = set()
        while pending:
            name = pending.pop()
            for members in (self._patches, *map(vars, _own_classes(self._cls))):
                for code in _code_of(members.get(name)):
                    used.update(code.co_names, _strings_in(code.co_consts))
                    pending += set(code.co_names) - found
                    found.update(code.co_names)
        return frozenset(used)

    @cached_property
    def _class_attributes(self) -> dict[str, Any]:
        return {name: inspect.getattr_static(self._cls, name, None) for name in self.named}

    def names_in(self, obj: object) -> set[str]:
        """Returns `named`, with the names in any list or dict of the object that the moving code reads."""
        names, fields = set(self.named), instance_dict(obj)
        for name in self.named:
            value: Any = dict.get(fields, name, self._class_attributes[name])
            if type(value) in (dict, list, tuple, set, frozenset):
                names.update(item for item in value if type(item) is str)
        return names

    def sets(self, name: object) -> bool:
        """True if a class that has moving code, or a base of it, assigns to this attribute anywhere."""
        if name not in self._sets:
            classes = {base for definer in self._definers for base in _own_classes(definer)}
            codes = (code for base in classes for member in vars(base).values() for code in _code_of(member))
            self._sets[name] = any(
                step.opname == "STORE_ATTR" and step.argval == name
                for code in codes
                if name in code.co_names
                for step in dis.get_instructions(code)
            )
        return self._sets[name]


def _code_of(member: object) -> Iterator[types.CodeType]:
    """Yields the code of a method, of what it wraps, and of the functions inside those."""
    pending: list[types.CodeType] = []
    if isinstance(member, partial | partialmethod | types.MethodType):
        member = member.__func__ if isinstance(member, types.MethodType) else member.func
    while type(member) is types.FunctionType and member is not nn.Module.to:
        pending.append(member.__code__)
        member = vars(member).get("__wrapped__")
    while pending:
        yield (code := pending.pop())
        pending += [constant for constant in code.co_consts if type(constant) is types.CodeType]


@lru_cache(maxsize=256)
def accumulators_of(cls: type) -> frozenset[str]:
    """Returns the attributes that the class's methods add to, as in `self.count += 1`."""
    found = set()
    for code in (code for base in _own_classes(cls) for m in vars(base).values() for code in _code_of(m)):
        steps = [step for step in dis.get_instructions(code) if step.opname not in ("SWAP", "EXTENDED_ARG")]
        for step, following in itertools.pairwise(steps):
            if step.argrepr in ("+=", "-=") and following.opname == "STORE_ATTR":
                found.add(following.argval)
            elif step.opname == "LOAD_ATTR" and following.argval in ("add_", "sub_", "lerp_", "index_add_"):
                found.add(step.argval)
    return frozenset(found)


def _compares_with_a_device_name(code: types.CodeType) -> bool:
    """True for code such as `device == "cpu"` or `"cuda" in device`."""
    steps = [step for step in dis.get_instructions(code) if not step.opname.startswith("LOAD_FAST")]
    return any(
        step.opname == "LOAD_CONST" and step.argval in ("cpu", "cuda")
        for step, following in itertools.pairwise(steps)
        if following.opname in ("COMPARE_OP", "CONTAINS_OP")
    )


def _strings_in(constants: Any) -> Iterator[str]:
    for constant in constants:
        if type(constant) is str:
            yield constant
        elif type(constant) in (tuple, frozenset):
            yield from _strings_in(constant)
