"""Tracks unfinished background saves, so that later work on the same file can wait for them."""

import concurrent.futures
import os
from concurrent.futures import Future

from tensorferry._io.files import Resolved, anchored, is_path
from tensorferry._io.remote import RemoteFile

_saves: dict[Future[None], object] = {}
"""Maps each save to its target (a tuple for a URL), oldest first. A single dict operation needs no lock."""

os.register_at_fork(after_in_child=_saves.clear)  # The saves' threads do not exist in a forked child.


def _target(f: Resolved) -> object:
    f = anchored(f)
    if isinstance(f, RemoteFile):
        return f.identity
    return os.path.realpath(os.fsencode(f)) if is_path(f) else id(f)


def add(future: Future[None], f: Resolved) -> None:
    _saves[future] = _target(f)


def remove(future: Future[None]) -> None:
    del _saves[future]


def unfinished() -> list[Future[None]]:
    return [future for future in _saves.copy() if not future.done()]


def wait_for_urls() -> None:
    concurrent.futures.wait([future for future, target in _saves.copy().items() if isinstance(target, tuple)])


def wait_for(f: Resolved) -> None:
    if _saves:
        target = _target(f)
        concurrent.futures.wait([future for future, other in _saves.copy().items() if other == target])
