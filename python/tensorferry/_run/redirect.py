"""Implements `--map`, by changing the device wherever a program hands one to PyTorch.

It is the same for real and simulated GPUs, and needs no compiler. A torch function mode would see more calls,
but it would slow every operator, and is off in other threads and during a backward pass. A device can pass
through several of these places, so the map has to leave its own results alone. The command checks that.
"""

import functools
import numbers
import os
from collections.abc import Callable
from typing import Any

import torch

from tensorferry import _core
from tensorferry._run import settings
from tensorferry._run.wrapping import Arguments, Rewriting, RewritingMethod, replace_everywhere
from tensorferry._torch import host

_private: Any = torch

_NEW_METHODS = ("new", "new_empty", "new_empty_strided", "new_full", "new_ones", "new_tensor", "new_zeros")
# PyTorch's own list of factories leaves these out, because the default device does not apply to them.
_OTHER_FACTORIES = ("normal", "from_dlpack", *(name for name in dir(torch) if name.endswith("_like")))


class Redirection:
    def __init__(self, wanted: settings.Settings) -> None:
        self._map = _core.Map.pairs([(source, target) for source, target in wanted.pairs])
        self._has_pairs, self._auto = bool(wanted.pairs), wanted.auto
        self._known: dict[object, Any] = {}

    def tag(self, tag: str) -> str:
        """Returns the name of the device that stands in for this one."""
        target = self._map(tag)
        if target == "cuda" and self._has_pairs:
            current = f"cuda:{torch.cuda.current_device()}"
            target = target if self._map(current) == current else self._map(current)
        if self._auto and host.is_accelerator(target) and (accelerators := host.all_accelerators()):
            target = _core.Host(accelerators, None).fold(target)
        return target

    def device(self, device: Any) -> Any:
        """Redirects a name, an index or a torch.device, and returns anything else as it is."""
        if type(device) not in (str, int, torch.device):
            is_index = isinstance(device, numbers.Integral) and not isinstance(device, bool)  # It is numpy's.
            return self.device(int(device)) if is_index else device
        if (known := self._known.get(device)) is not None:
            return known
        if isinstance(device, int) and device < 0:  # PyTorch gives this its own meaning or error.
            return device
        tag = f"cuda:{device}" if isinstance(device, int) else str(torch.device(device))
        target = self.tag(tag)
        result = device if target == tag else torch.device(target)
        # The GPUs can change until one is used, and the current one at any time.
        if tag == target == "cpu" or (
            _private.cuda.is_initialized() and not (tag == "cuda" and self._has_pairs)
        ):
            self._known[device] = result
        return result

    def index(self, index: Any) -> Any:
        """Redirects the index of a GPU. One that is sent to the CPU becomes the first GPU."""
        if type(index) is not int:
            return index
        target = self.device(index)
        return (target.index or 0) if isinstance(target, torch.device) else index

    def keyword(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        if "device" in kwargs:
            kwargs["device"] = self.device(kwargs["device"])
        return args, kwargs

    def argument(self, position: int) -> Callable[[tuple[Any, ...], dict[str, Any]], Arguments]:
        """Returns the rewriter for a function that takes its device at this position, or by keyword."""

        def rewrite(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
            if len(args) > position:
                args = (*args[:position], self.device(args[position]), *args[position + 1 :])
            return self.keyword(args, kwargs)

        return rewrite


def _redirect_tensors(redirection: Redirection) -> None:
    from torch.utils import _device

    names = {function.__name__ for function in _private.utils._device._device_constructors()}
    for module, factories in (
        (torch, names.union(_OTHER_FACTORIES)),
        (torch.fft, ("fftfreq", "rfftfreq")),
        (torch.nested, ("nested_tensor", "as_nested_tensor")),
    ):
        for name in factories:
            if (function := vars(module).get(name)) is not None:
                setattr(module, name, wrapped := Rewriting(function, redirection.keyword))
                # TorchScript knows its operators by their address.
                if (operator := _private.jit._builtins._find_builtin(function)) is not None:
                    _private.jit._builtins._register_builtin(wrapped, operator)
    for name in _NEW_METHODS:
        setattr(torch.Tensor, name, RewritingMethod(getattr(torch.Tensor, name), redirection.keyword))
    _private.Tensor.to = RewritingMethod(torch.Tensor.to, redirection.argument(1))
    _private.Tensor.cuda = _CudaMethod(torch.Tensor.cuda, redirection)
    context: Any = _device.DeviceContext
    context.__init__ = RewritingMethod(context.__init__, redirection.argument(1))

    generator: Any = torch.Generator

    class GeneratorType(type(generator)):  # type: ignore[misc]
        """Makes the substitute stand for PyTorch's class. A program's own subclasses behave as usual."""

        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            if cls is not torch.Generator:
                return super().__call__(*args, **kwargs)
            args, kwargs = redirection.argument(0)(args, kwargs)
            return generator(*args, **kwargs)

        def __instancecheck__(cls, instance: object) -> bool:
            return issubclass(type(instance), cls)

        def __subclasscheck__(cls, other: type) -> bool:
            return (generator if cls is torch.Generator else cls) in other.__mro__

    _private.Generator = GeneratorType("Generator", (generator,), {"__module__": "torch"})


class _CudaMethod(RewritingMethod):
    """`Tensor.cuda` refuses a device of another type, so a redirected call becomes `Tensor.to`."""

    __slots__ = ()

    def __init__(self, function: Callable[..., Any], redirection: Redirection) -> None:
        def cuda(self: torch.Tensor, device: Any = None, *args: Any, **kwargs: Any) -> Any:
            named = "cuda" if device is None else device
            if (target := redirection.device(named)) == named:
                return function(self, device, *args, **kwargs)
            return self.to(target, None, *args, **kwargs)

        self._function, self._rewrite = function, cuda  # type: ignore[assignment]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._rewrite(*args, **kwargs)


def _redirect_indices(redirection: Redirection) -> None:
    """`torch.cuda`, `torch.accelerator` and the parallel modules get their indices from these helpers."""

    def redirected(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def index_of(*args: Any, **kwargs: Any) -> Any:
            return redirection.index(function(*args, **kwargs))

        return index_of

    modules = (_private._utils, _private.cuda._utils, _private.accelerator._utils)
    replace_everywhere(
        "_get_device_index", {m._get_device_index: redirected(m._get_device_index) for m in modules}
    )
    if hasattr(torch.accelerator, "device_index"):
        context: Any = torch.accelerator.device_index
        context.__init__ = RewritingMethod(
            context.__init__, lambda args, kwargs: (tuple(map(redirection.index, args)), kwargs)
        )
    cuda = _private.cuda
    for name, position in (("get_rng_state", 0), ("set_rng_state", 1)):
        wrapped = Rewriting(getattr(cuda, name), redirection.argument(position))
        for module in (cuda, cuda.random):
            setattr(module, name, wrapped)


def _redirect_process_groups(redirection: Redirection) -> None:
    def rewrite(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        if kwargs.get("device_id") is not None:
            kwargs["device_id"] = redirection.device(kwargs["device_id"])
        if kwargs.get("device_ids"):
            kwargs["device_ids"] = list(map(redirection.index, kwargs["device_ids"]))
        return args, kwargs

    for name in ("init_process_group", "new_group", "barrier"):
        setattr(torch.distributed, name, Rewriting(getattr(torch.distributed, name), rewrite))


def _redirect_files(redirection: Redirection) -> None:
    """Every form of `map_location` ends in one of these, so the map applies after it."""
    restore, device_in_file = (
        _private.serialization.default_restore_location,
        _private._utils._get_restore_location,
    )

    def default_restore_location(storage: Any, location: Any) -> Any:
        return restore(
            storage, redirection.tag(location.decode() if isinstance(location, bytes) else location)
        )

    _private.serialization.default_restore_location = default_restore_location
    _private._utils._get_restore_location = lambda device: redirection.device(device_in_file(device))
    _private.storage._to = Rewriting(_private.storage._to, redirection.argument(1))


def _keep_gpus_visible(started_with: str | None) -> None:
    """A program that hides all but `cuda:3` would have no GPU on a smaller host, so that choice is undone."""
    cuda = _private.cuda
    parse = cuda._parse_visible_devices

    def undo_absent_choice(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        if os.environ.get(settings.VISIBLE) not in (None, started_with) and not cuda.is_initialized():
            first = next(iter(parse()), None)
            if isinstance(first, int) and first >= cuda._raw_device_count_nvml():
                del os.environ[settings.VISIBLE]
                os.environ.update({} if started_with is None else {settings.VISIBLE: started_with})
        return args, kwargs

    cuda._parse_visible_devices = Rewriting(parse, undo_absent_choice)
    for name in ("_cuda_getDeviceCount", "_cuda_init"):
        setattr(torch._C, name, Rewriting(getattr(torch._C, name), undo_absent_choice))


def _ignore_absent_runtime(redirection: Redirection) -> None:
    """With no CUDA device at all, the calls that choose, await or describe one get harmless answers."""
    cuda = _private.cuda
    cuda.set_device = cuda.synchronize = lambda device=None: None
    cuda.device.__init__ = lambda self, device: setattr(self, "idx", -1)  # PyTorch ignores a negative index.
    cuda.current_device = lambda: 0
    cuda.get_device_name = lambda device=None: redirection.tag("cuda")
    cuda.get_device_capability = lambda device=None: (0, 0)
    # `Module.to` would take a bare index for the accelerator's, and find none.
    _private._C._nn._parse_to = Rewriting(_private._C._nn._parse_to, redirection.argument(0))


def install(wanted: settings.Settings) -> None:
    redirection = Redirection(wanted)
    _redirect_tensors(redirection)
    _redirect_indices(redirection)
    _redirect_files(redirection)
    if wanted.avoids_cuda and torch.cuda.device_count() == 0:
        _ignore_absent_runtime(redirection)
    if torch.distributed.is_available():
        _redirect_process_groups(redirection)
    if torch.backends.cuda.is_built():  # type: ignore[no-untyped-call]
        _keep_gpus_visible(wanted.visible)
