"""Implements `patch`, and what `torch.load` and `torch.save` do while it lasts."""

import contextlib
import pickle
import sys
from collections.abc import Callable, Iterator
from typing import Any

from tensorferry import _core
from tensorferry._device_map import DeviceMap, MapLocation, device_tag
from tensorferry._errors import DeviceError, Error, warn
from tensorferry._io import pending
from tensorferry._io.files import File, check_output, in_place_if_empty, is_path, resolved, write_document
from tensorferry._io.remote import RemoteFile
from tensorferry._live.hooks import Handle
from tensorferry._loading.load import load
from tensorferry._run import settings
from tensorferry._saving import pytorch_writer
from tensorferry._saving.capture import capture
from tensorferry._torch import entry_points, host, serialization

_OWN_LOAD_ARGUMENTS = frozenset(("keep", "drop", "root", "place", "unknown", "verify"))


def patch(map_location: MapLocation = None) -> Handle:
    """Makes every `torch.save` atomic and every `torch.load` verify checksums, until the handle is removed.

    It applies to all threads, and to code that you cannot change. The calls keep PyTorch's arguments,
    defaults and formats.

    Args:
        map_location: Any form that `ferry.load` takes. It applies to each call that gives none, and to a
            device that a call asks for but this host lacks.
    """
    device_map = DeviceMap(map_location)
    if not device_map._is_function:
        device_map._native([])  # A misspelled device is reported here, and not by some later load.
    return Handle(entry_points.divert(device_map))


class _CallMap(DeviceMap):
    """The map of one patched call: its own or else the patch's, followed by that of `ferry run`."""

    def __init__(self, own: MapLocation, default: DeviceMap) -> None:
        super().__init__(default if own is None else own)
        self._fallback = None if own is None or default._is_function or default._spec is None else default
        self._is_plain_dict = isinstance(own, dict)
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

    def _look_up(self, tag: str) -> str:
        """Reads a dict as PyTorch does, which looks for the saved device's name and at no other item."""
        target = self._spec.get(tag)
        return tag if target is None else device_tag(target, [tag])

    def _answer(self, storage: Any, location: str) -> Any:
        answer = super()._answer(storage, location)
        return self._final(answer) if isinstance(answer, str) else answer

    def _native(self, present: list[str]) -> _core.Map:
        if self._is_function:
            return super()._native(present)
        first: Callable[[str], str] = self._look_up if self._is_plain_dict else super()._native(present)
        if not (self._spec in (None, "auto") or isinstance(self._spec, dict)):
            return _core.Map.to(self._final(first("cpu")))
        # Only the file's own devices are listed, since PyTorch does not warn of a key that matches nothing.
        pairs = [(tag, self._final(first(tag))) for tag in present if tag != "meta"]
        return _core.Map.pairs(pairs) if any(source != target for source, target in pairs) else _core.Map()


def patched_load(f: File, map_location: MapLocation = None, pickle_module: Any = None, **options: Any) -> Any:
    # Some versions of PyTorch unpickle each storage of a plain pickle through torch.load.
    if getattr(sys._getframe(1).f_back, "f_globals", {}).get("__name__") == "torch.storage":
        return serialization.stock_load(f, map_location, pickle_module, **options)
    device_map = _CallMap(map_location, DeviceMap(entry_points.latest_map()))
    try:
        return load(f, device_map, pickle_module, **options)
    except Error as error:
        # A subclass stands for a fault of the file, the host or the call. The rest is beyond the engine.
        if type(error) is not Error or _OWN_LOAD_ARGUMENTS & options.keys() or _is_remote(f):
            raise
        refusal = error
    # For TorchScript, PyTorch refuses the function that stands for a map such as "auto".
    stock_map = device_map._for_pytorch()
    with _left_to_pytorch(refusal):
        result = serialization.stock_load(
            resolved(f), map_location if stock_map is device_map else stock_map, pickle_module, **options
        )
    warn([f"PyTorch has loaded this file without checking its checksums, because {refusal.cause}"])
    return result


def patched_save(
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
    with in_place_if_empty(f) as target:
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
