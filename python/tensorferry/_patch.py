"""Implements `patch`, which makes `torch.load` and `torch.save` ours for the whole process.

It replaces the code of PyTorch's two functions and not their names. So it also reaches a module that has
imported them earlier, and it neither undoes nor is undone by other libraries that wrap them.
"""

import contextlib
import inspect
import os
import pickle
import stat
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from tensorferry import _core
from tensorferry._device_map import DeviceMap, MapLocation
from tensorferry._errors import DeviceError, Error, warn
from tensorferry._io import pending
from tensorferry._io.files import File, check_output, is_path, resolved, write_document
from tensorferry._io.remote import RemoteFile
from tensorferry._live.hooks import Handle
from tensorferry._loading.load import load
from tensorferry._run import settings
from tensorferry._saving import pytorch_writer
from tensorferry._saving.capture import capture
from tensorferry._torch import host, serialization

_OWN_LOAD_ARGUMENTS = frozenset(("keep", "drop", "root", "place", "unknown", "verify"))

_maps: dict[object, DeviceMap] = {}
"""This holds the map of each handle that has not been removed. The last one applies."""
_lock = threading.RLock()


def patch(map_location: MapLocation = None) -> Handle:
    """Makes `torch.save` atomic and `torch.load` verify, in every thread, until the handle is removed.

    The calls keep PyTorch's arguments, defaults and formats.

    Args:
        map_location: What `load` takes. It applies to each call that gives none, and to a device that a call
            asks for but this host lacks.
    """
    device_map, key = DeviceMap(map_location), object()
    if not device_map._is_function:
        device_map._native([])  # A misspelled device is reported here, and not by some later load.
    for function, _ in _ENTRIES:
        if getattr(function.shared, "__module__", None) != "torch.serialization":
            raise Error(
                f"{function.shared!r} has taken the place of a function of torch.serialization.",
                remedy="Call ferry.patch() before importing the library that does this.",
            )
    with _lock:
        _maps[key] = device_map
        for function, entry in _ENTRIES:
            function.shared.__signature__ = inspect.signature(function.stock)
            function.shared.__code__ = entry.__code__
    return Handle(lambda: _remove(key))


def _remove(key: object) -> None:
    with _lock:
        del _maps[key]
        for function, _ in () if _maps else _ENTRIES:
            function.shared.__code__ = function.stock.__code__
            del function.shared.__signature__


# The code of these two runs with the globals of torch.serialization, so it has to import what it needs.


def _enter_load(*args: Any, **kwargs: Any) -> Any:
    from tensorferry._patch import _load

    return _load(*args, **kwargs)


def _enter_save(*args: Any, **kwargs: Any) -> None:
    from tensorferry._patch import _save

    _save(*args, **kwargs)


_ENTRIES = ((serialization.LOAD, _enter_load), (serialization.SAVE, _enter_save))


class _CallMap(DeviceMap):
    """The map of one patched call: its own or else the patch's, followed by that of `ferry run`."""

    def __init__(self, own: MapLocation, default: DeviceMap) -> None:
        super().__init__(default if own is None else own)
        self._fallback = None if own is None or default._is_function or default._spec is None else default
        self._redirect: Callable[[str], str] = str
        if settings.current().redirects:
            from tensorferry._run.redirect import Redirection

            self._redirect = Redirection(settings.current()).tag

    def _final(self, tag: str) -> str:
        tag = self._redirect(tag)
        if self._fallback is not None:
            try:
                host.require([tag], [], "")
            except DeviceError:
                return self._redirect(self._fallback._native([tag])(tag))
        return tag

    def _answer(self, storage: Any, location: str) -> Any:
        answer = super()._answer(storage, location)
        return self._final(answer) if isinstance(answer, str) else answer

    def _native(self, present: list[str]) -> _core.Map:
        first = super()._native(present)
        if self._is_function:
            return first
        if not (self._spec in (None, "auto") or isinstance(self._spec, dict)):
            return _core.Map.to(self._final(first("cpu")))
        # Only the file's own devices are listed, since PyTorch does not warn of a key that matches nothing.
        pairs = [(tag, self._final(first(tag))) for tag in present if tag != "meta"]
        return _core.Map.pairs(pairs) if any(source != target for source, target in pairs) else _core.Map()


def _load(f: File, map_location: MapLocation = None, pickle_module: Any = None, **options: Any) -> Any:
    # Some versions of PyTorch unpickle each storage of a plain pickle through torch.load.
    if getattr(sys._getframe(1).f_back, "f_globals", {}).get("__name__") == "torch.storage":
        return serialization.LOAD.stock(f, map_location, pickle_module, **options)
    device_map = _CallMap(map_location, [DeviceMap(), *_maps.copy().values()][-1])
    try:
        return load(f, device_map, pickle_module, **options)
    except Error as error:
        # A subclass stands for a fault of the file, the host or the call. The rest is beyond the engine.
        if type(error) is not Error or _OWN_LOAD_ARGUMENTS & options.keys() or _is_remote(f):
            raise
        refusal = error
    with _left_to_pytorch(refusal):
        result = serialization.LOAD.stock(f, device_map._for_pytorch(), pickle_module, **options)
    warn([f"PyTorch has loaded this file without checking its checksums, because {refusal.cause}"])
    return result


def _save(
    obj: object,
    f: File,
    pickle_module: Any = pickle,
    pickle_protocol: int = 2,
    _use_new_zipfile_serialization: bool = True,
    _disable_byteorder_record: bool = False,
) -> None:
    options = pytorch_writer.Options(
        pickle_module, pickle_protocol, _use_new_zipfile_serialization, _disable_byteorder_record
    )
    check_output(f)
    pending.wait_for(f)
    # An open file belongs to its caller, who may save to it once for each tensor and sync it at the end.
    durable = is_path(f)
    with _in_place_if_empty(f) as target:
        if options.reason_for_pytorch() is not None or pickle_protocol != 2:
            return pytorch_writer.write(obj, target, options, durable=durable)
        try:
            write_document(capture(obj, (), None), target, durable=durable, format="torch")
            return None
        except Error as error:
            if type(error) is not Error:  # The engine plans a whole file first, so it has written nothing.
                raise
            refusal = error
        with _left_to_pytorch(refusal):
            pytorch_writer.write(obj, target, options, durable=durable)
        warn([f"PyTorch has written this file, which tensorferry could not, because {refusal.cause}"])
        return None


def _is_remote(f: File) -> bool:
    return isinstance(resolved(f), RemoteFile)


@contextlib.contextmanager
def _left_to_pytorch(refusal: Error) -> Iterator[None]:
    """If PyTorch fails too, the caller gets the exception that it expects, with the engine's as a note."""
    try:
        yield
    except Exception as error:
        error.add_note(str(refusal))
        raise


@contextlib.contextmanager
def _in_place_if_empty(f: File) -> Iterator[File]:
    """Opens an empty file, which has nothing to lose. Whoever made it may read it through an open handle.

    That is how `tempfile.NamedTemporaryFile` is used, and its handle would not see a file that replaced it.
    """
    status = None
    if is_path(f) and not _is_remote(f):
        with contextlib.suppress(OSError):
            status = os.stat(f)
    if not is_path(f) or status is None or not stat.S_ISREG(status.st_mode) or status.st_size > 0:
        yield f
        return
    try:
        with open(f, "wb") as stream:
            yield stream
    except BaseException:
        os.truncate(f, 0)
        raise
