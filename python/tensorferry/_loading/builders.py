"""Defines the only functions that loading can call.

The engine validates a file, and then writes a sanitized pickle whose globals are these builders.
"""

import collections
import enum
import functools
import importlib
import io
import pickle
import sys
from collections.abc import Callable
from typing import Any

import torch

from tensorferry import _core, _placeholder
from tensorferry._errors import DamagedFileError, Error, UnsafeFileError
from tensorferry._loading import sparse
from tensorferry._placeholder import Placeholder
from tensorferry._torch import compat, serialization

_BUILT_IN: dict[tuple[str, str], object] = {
    ("builtins", "set"): set,
    ("builtins", "frozenset"): frozenset,
    ("builtins", "bytearray"): bytearray,
    ("collections", "OrderedDict"): collections.OrderedDict,
    ("ferry", "inert_call"): _placeholder.inert_call,
    ("ferry", "inert_global"): _placeholder.inert_global,
    ("ferry", "read_bytes"): _core.LargeBytes.as_bytes,
    ("ferry", "read_bytearray"): _core.LargeBytes.as_bytearray,
    ("ferry", "typed_storage"): compat.typed_storage,
    **compat.REBUILDERS,
}

_MOVED_MODULES = {"pathlib._local": "pathlib", "torch.tensor": "torch._tensor"}

_ENVIRONMENT_ERRORS = (ImportError, MemoryError, NotImplementedError, Warning, torch.OutOfMemoryError)


def trusted_globals() -> dict[str, Any]:
    """Returns what `torch.serialization.add_safe_globals` has allowed, keyed by its name in a file."""
    return _by_name_in_file(tuple(torch.serialization.get_safe_globals()))


@functools.lru_cache(maxsize=1)
def _by_name_in_file(entries: tuple[Any, ...]) -> dict[str, Any]:
    pairs = [entry if isinstance(entry, tuple) else (entry, _name_in_file(entry)) for entry in entries]
    return {
        name: value
        for value, name in pairs
        if not serialization.is_blocked(name.partition(".")[0])
        and not serialization.is_blocked(getattr(value, "__module__", None))
    }


def _name_in_file(value: Any) -> str:
    """A class method, which has no module if it is written in C, is named after its class."""
    owner = getattr(value, "__self__", None)
    return (
        f"{_placeholder.name_of(owner)}.{value.__name__}"
        if isinstance(owner, type)
        else _placeholder.name_of(value)
    )


class _SanitizedUnpickler(pickle.Unpickler):
    """An unpickler that resolves only the builders, a few built-ins and PyTorch's dtypes."""

    builders: "Builders"

    def find_class(self, module: str, name: str, /) -> Any:
        if (module, name) in _BUILT_IN:
            return _BUILT_IN[module, name]
        if module == "ferry" and name.startswith("numpy_"):
            return getattr(self.builders.numpy, name.removeprefix("numpy_"))
        if module == "ferry":
            return getattr(self.builders, name)
        if module == "torch" and isinstance(dtype := getattr(torch, name, None), torch.dtype):
            return dtype
        raise Error(
            f"{self.builders.file} needs {module}.{name}, which PyTorch {torch.__version__} lacks.",
            remedy="Update PyTorch.",
        )


class Builders:
    def __init__(
        self, file: str, trusted: dict[str, Any], encoding: str, *, imports: bool, has_data: bool
    ) -> None:
        self.file, self._trusted, self._encoding = file, trusted, encoding
        self._runs_foreign_code = imports
        # As in PyTorch, a file that is trusted is checked only if the program checks all sparse tensors.
        self._checks_indices = has_data and (
            not imports or torch.sparse.check_sparse_tensor_invariants.is_enabled()  # type: ignore[no-untyped-call]
        )
        self._resolved: dict[tuple[str, str], Any] = {}

    def run(self, sanitized: bytes, slots: list[Any]) -> Any:
        """Unpickles a sanitized pickle. `slots` holds the storage or tensor for each persistent id."""
        # A Python 2 string may be an array's data, and surrogateescape lets the builders recover its bytes.
        unpickler = _SanitizedUnpickler(
            io.BytesIO(sanitized), fix_imports=False, encoding=self._encoding, errors="surrogateescape"
        )
        unpickler.builders = self
        unpickler.persistent_load = slots.__getitem__  # type: ignore[method-assign]
        try:
            return unpickler.load()
        except Error:
            raise
        except Exception as error:
            if self._runs_foreign_code or isinstance(error, _ENVIRONMENT_ERRORS):
                error.add_note(f"This happened while building the objects of {self.file}.")
                raise
            raise self._damaged(f"one of its values cannot be built ({error!r})") from error

    def resolve(self, module: str, name: str) -> Any:
        """Returns a global that is on the allowlist, or that the caller trusts."""
        key = module, name
        if key not in self._resolved:
            full = f"{module}.{name}"
            try:
                self._resolved[key] = self._trusted[full] if full in self._trusted else _import(module, name)
            except (ImportError, AttributeError) as error:
                error.add_note(
                    f"The file needs {full!r}. Install or define it, or leave it out with drop=. Without "
                    'weights_only=False, unknown="placeholder" stands in for a class.'
                )
                raise
        return self._resolved[key]

    def trusted_call(
        self, function: Any, args: tuple[Any, ...], kwargs: Any, is_newobj: bool, has_contents: bool
    ) -> Any:
        self._runs_foreign_code = True
        result = function.__new__(function, *args, **kwargs or {}) if is_newobj else function(*args)
        # A trusted function can return an object that already exists, which setting state or items would
        # alter.
        if has_contents and isinstance(result, enum.Enum):
            raise UnsafeFileError(
                f"{self.file} would alter {result!r}, which the whole program shares.",
                remedy="No pickler writes that: the file was made to run code. Do not load it.",
            )
        if has_contents and not any(type(result) is cls for cls in self._trusted.values()):
            name = _placeholder.name_of(type(result))
            raise UnsafeFileError(
                f"{self.file} would alter an object of the untrusted class {name}.",
                remedy="If you trust the file, allow it with torch.serialization.add_safe_globals.",
            )
        return result

    # Tensors

    @staticmethod
    def supplied(tensor: torch.Tensor) -> torch.Tensor:
        return tensor

    @staticmethod
    def view(
        storage: torch.UntypedStorage,
        dtype: torch.dtype,
        offset: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        requires_grad: bool,
        hooks: object,
        device_without_storages: str | None,
        lazy_bits: dict[str, bool] | None = None,
    ) -> torch.Tensor:
        tensor = torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, strides)
        if lazy_bits:
            compat.set_lazy_bits(tensor, lazy_bits)
        if storage.device.type == "meta":
            serialization.restore_fake_device(tensor)
        if device_without_storages:
            tensor = tensor.to(device_without_storages)
        if hooks is not None:
            compat.set_backward_hooks(tensor, hooks)
        return tensor.requires_grad_() if requires_grad else tensor

    def sparse(self, layout: torch.layout, parts: tuple[Any, ...]) -> torch.Tensor:
        try:
            # Unchecked indices would let later operations write anywhere.
            if self._checks_indices and not parts[0].is_meta:
                sparse.check_indices(layout, parts)
            return sparse.build(layout, parts)
        except (NotImplementedError, torch.OutOfMemoryError):
            raise
        except RuntimeError as error:
            raise self._damaged(f"a sparse tensor is inconsistent: {error}") from error

    def nested(
        self, values: torch.Tensor, sizes: torch.Tensor, strides: torch.Tensor, offsets: torch.Tensor
    ) -> torch.Tensor:
        # The file may have given the parts attributes that hide their methods. `detach` drops them.
        parts = [torch.Tensor.detach(part) for part in (values, sizes, strides, offsets)]
        count, tables = parts[0].numel(), parts[1:]
        consistent = sizes.shape == strides.shape and (sizes.ndim == 0 or offsets.shape == sizes.shape[:1])
        if not (consistent and sizes.ndim in (0, 2) and all(part.is_contiguous() for part in parts)):
            raise self._damaged("the parts of a nested tensor do not fit together")
        rows = zip(*(table.tolist() for table in tables), strict=True) if sizes.ndim else ()
        for shape, steps, offset in rows:
            last = offset + sum((size - 1) * step for size, step in zip(shape, steps, strict=True))
            if min(offset, *shape, *steps, 0) < 0 or (0 not in shape and last >= count):
                raise self._damaged("a nested tensor reaches beyond its values")
        return compat.nested_view(values, sizes, strides, offsets)

    def _damaged(self, detail: str) -> DamagedFileError:
        return DamagedFileError(
            f"{self.file} is damaged: {detail}.",
            remedy="Restore it from a backup, or leave that out with drop=.",
        )

    @staticmethod
    def inert_tensor(function: Any, cls: object, args: tuple[Any, ...], state: object) -> Placeholder:
        return _inert_tensor("_rebuild_from_type_v2", function, cls, args, state)

    @staticmethod
    def inert_tensor_v1(function: Any, cls: object, args: tuple[Any, ...], state: object) -> Placeholder:
        return _inert_tensor("_rebuild_from_type", function, cls, args, state)

    @functools.cached_property
    def numpy(self) -> object:
        """Holds the builders of numpy's values. numpy is imported only for a file that has some."""
        module = importlib.import_module("tensorferry._loading.numpy_values")
        return module.NumpyBuilders(self.file, self._encoding, self._damaged)


def _import(module: str, name: str) -> Any:
    module = _MOVED_MODULES.get(module, module)
    # The other system's kind of path cannot be created here.
    if (module, name) == ("pathlib", "PosixPath" if sys.platform == "win32" else "WindowsPath"):
        name = f"Pure{name}"
    outer, *inner = name.split(".")
    found = pickle.Unpickler(io.BytesIO()).find_class(module, outer)  # This handles Python 2's names too.
    for part in inner:
        found = getattr(found, part)
    return found


def _inert_tensor(
    rebuilder: str, function: Callable[..., Any], cls: object, args: tuple[Any, ...], state: object
) -> Placeholder:
    """Builds the placeholder for an untrusted tensor subclass.

    If the subclass has data, the placeholder's argument is the plain tensor. A wrapper subclass has none, so
    its placeholder keeps the arguments of the rebuild call.
    """
    wrapper = isinstance(function, Placeholder)

    def reduce(self: Placeholder) -> tuple[Any, ...]:
        constructor, arguments = (function, self._args) if wrapper else self._args[0].__reduce_ex__(2)
        call = (
            _placeholder.inert_global("torch._tensor", rebuilder),
            (constructor, cls, arguments, self._state),
            None,
            False,
            None,
        )
        return _placeholder.inert_call, call

    placeholder = _placeholder.make(
        _placeholder.name_of(cls), args if wrapper else (function(*args),), reduce
    )
    placeholder._state = state
    return placeholder
