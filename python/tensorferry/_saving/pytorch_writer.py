"""Lets PyTorch's own writer produce the kinds of file that the engine does not, but still atomically."""

import contextlib
import os
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

from tensorferry import _core
from tensorferry._io.files import File, is_path, make_durable, resolved
from tensorferry._io.remote import RemoteFile
from tensorferry._torch import serialization

_PIECE_BYTES = 16 * 2**20
"""A large write is cut into pieces of this size, so that Ctrl-C gets through and an upload stays bounded."""


class Options(NamedTuple):
    """The arguments of `torch.save` after the file, in its order."""

    pickle_module: Any = pickle
    pickle_protocol: int = 2
    uses_zip: bool = True
    omits_byte_order: bool = False

    def reason_for_pytorch(self) -> str | None:
        """Returns the argument or setting that only PyTorch's writer honours, if there is one."""
        reasons = {
            "pickle_module": self.pickle_module is not pickle,
            "_use_new_zipfile_serialization=False": not self.uses_zip,
            "_disable_byteorder_record": self.omits_byte_order,
            "skip_data": serialization.skips_data(),
        }
        return next((name for name, applies in reasons.items() if applies), None)


def names_safetensors(f: File) -> bool:
    return is_path(f) and os.fsdecode(f).lower().endswith(".safetensors")


def write(obj: object, file: File, options: Options, *, durable: bool) -> None:
    f = resolved(file)
    if isinstance(f, RemoteFile):

        def produce(upload: Callable[[memoryview], None]) -> None:
            _Stream(upload, lambda size: upload(memoryview(bytes(size))), _PIECE_BYTES).save(obj, options)

        f.upload(produce)
    elif is_path(f):
        with contextlib.closing(_core.StreamOutput.create(os.fsencode(f), durable)) as output:
            _Stream(output.write, output.skip, 64 * _PIECE_BYTES).save(obj, options)
            output.commit()
    else:
        serialization.stock_save(obj, f, *options)
        if durable:
            make_durable(f)


class _Stream:
    """The file object that PyTorch writes to.

    PyTorch's zip writer answers an exception by writing its directory, and then raises one of its own. So the
    first failure is kept back until PyTorch has finished, and nothing more is written.
    """

    def __init__(
        self, write: Callable[[memoryview], None], skip: Callable[[int], None], most_skipped: int
    ) -> None:
        self._write, self._skip, self._most_skipped = write, skip, most_skipped
        self._failure: BaseException | None = None

    def save(self, obj: object, options: Options) -> None:
        try:
            serialization.stock_save(obj, self, *options)
        finally:
            if self._failure is not None:
                raise self._failure

    def write(self, data: Any) -> int:
        view = pickle.PickleBuffer(data).raw()
        starts = range(0, len(view), _PIECE_BYTES)
        self._for_each(starts, lambda start: self._write(view[start : start + _PIECE_BYTES]))
        return len(view)

    def seek(self, size: int, whence: int) -> None:
        """Under `skip_data`, PyTorch moves forward over the place of each storage."""
        starts = range(0, size, self._most_skipped)
        self._for_each(starts, lambda start: self._skip(min(self._most_skipped, size - start)))

    def flush(self) -> None:
        pass

    def _for_each(self, starts: range, step: Callable[[int], None]) -> None:
        try:
            for start in starts if self._failure is None else ():
                step(start)
        except BaseException as error:
            self._failure = error
