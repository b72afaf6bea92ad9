"""`FerryIO`."""

import concurrent.futures
import functools
import os
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from tensorferry import _files, _pending
from tensorferry._arguments import Selectors, selector_list
from tensorferry._background import after_pending_saves, save_async
from tensorferry._contents import sections_selected
from tensorferry._device_map import DeviceMap, MapLocation
from tensorferry._errors import warn
from tensorferry._load import load
from tensorferry._save import save
from tensorferry.lightning._packages import CheckpointIO, each

Path = str | os.PathLike[str]

_NEEDED_TO_RESUME = {
    "state_dict": "loading fails on the missing keys. Use ferry.exclude on the module instead",
    "loops": "a resumed run silently starts its epoch and step counts again",
    **dict.fromkeys(("optimizer_states", "lr_schedulers", "pytorch-lightning_version"), "resuming fails"),
    **dict.fromkeys(("epoch", "global_step", "callbacks", "MixedPrecision"), "a resumed run can differ"),
    **dict.fromkeys(("current_model_state", "averaging_state"), "a resumed run loses its weight average"),
    "hyper_parameters": "load_from_checkpoint has to be given them again",
}


class FerryIO(CheckpointIO):  # type: ignore[misc]
    """A `CheckpointIO` for Trainer and Fabric that writes atomic files and verifies them when it loads.

    Args:
        drop: Selectors of what to leave out of each checkpoint.
        map_location: Where loaded tensors go, in any form that `ferry.load` takes.
        background: Go on training once a snapshot is taken. A failure is raised by the next save, by `wait`,
            or when fitting ends.
    """

    def __init__(
        self, *, drop: Selectors = (), map_location: MapLocation = "auto", background: bool = False
    ) -> None:
        super().__init__()
        self._drop, self._map, self._background = selector_list(drop), DeviceMap(map_location), background
        sections_selected({}, self._drop)  # A misspelling should not wait for the first checkpoint.
        self._futures: list[Future[None]] = []
        self._said: set[str] = set()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_futures": []}  # Spawning pickles the trainer.

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Path, storage_options: object = None) -> None:
        if storage_options is not None:
            raise TypeError("FerryIO takes no storage_options. Set them in fsspec's configuration instead.")
        path = _expanded(path)
        self._raise_failures()
        drop = self._applicable_selectors(checkpoint)
        _files.make_folder_for(path)
        if self._background:
            _adapt_model_checkpoint()
            self._futures.append(save_async(checkpoint, path, drop=drop))
        else:
            save(checkpoint, path, drop=drop)

    def load_checkpoint(
        self, path: Path, map_location: MapLocation = None, weights_only: bool | None = None
    ) -> Any:
        chosen = self._map if map_location is None else map_location
        return load(_expanded(path), chosen, weights_only=weights_only)

    def remove_checkpoint(self, path: Path) -> None:
        target = _files.anchored(path)
        newer = list(self._futures)

        def remove() -> None:
            # Lightning removes a checkpoint once a newer one is saved. If that has failed, this one is needed.
            if all(future.exception() is None for future in newer):
                _files.remove(target)

        if newer:
            self._futures.append(after_pending_saves(remove, path))
        else:
            remove()

    def wait(self) -> None:
        """Returns once all background saves have landed, or raises the first one's failure."""
        concurrent.futures.wait(self._futures)
        self._raise_failures()

    def teardown(self) -> None:
        self.wait()

    def _raise_failures(self) -> None:
        finished = [future for future in self._futures if future.done()]
        self._futures = [future for future in self._futures if future not in finished]
        for future in finished:
            future.result()

    def _applicable_selectors(self, checkpoint: dict[str, Any]) -> list[str]:
        """Checkpoints differ, as when only weights are saved, so one that matches nothing must not end a run."""
        selected = sections_selected(checkpoint, self._drop)
        is_trainers = "pytorch-lightning_version" in checkpoint
        weights_only = is_trainers and "optimizer_states" not in checkpoint
        for selector, sections in selected.items():
            if not sections and not weights_only:
                self._warn_once(
                    f"FerryIO(drop={selector!r}) matches nothing in a checkpoint with {', '.join(map(str, checkpoint))}."
                )
            for section in sorted(sections & _NEEDED_TO_RESUME.keys()) if is_trainers else ():
                self._warn_once(
                    f"FerryIO(drop={selector!r}) drops from {section}, so {_NEEDED_TO_RESUME[section]}."
                )
        return [selector for selector, sections in selected.items() if sections]

    def _warn_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            warn([message])


@functools.cache
def _let_callbacks_see_pending_files() -> None:
    """ModelCheckpoint picks a free name by asking the file system, where a pending file is not yet to be seen.

    It would then overwrite one of its best checkpoints with another. A plugin cannot answer that question, so
    this makes the question wait for the file.
    """

    def waiting(file_exists: Callable[..., bool]) -> Callable[..., bool]:
        @functools.wraps(file_exists)
        def wait_then_ask(self: object, filepath: Path, trainer: object) -> bool:
            _pending.wait_for(filepath)
            return file_exists(self, filepath, trainer)

        return wait_then_ask

    for cls in each("callbacks", "ModelCheckpoint"):
        cls.file_exists = waiting(cls.file_exists)
