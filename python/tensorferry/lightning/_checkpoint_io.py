"""A Lightning plugin that saves and loads checkpoints with tensorferry."""

import concurrent.futures
import functools
import os
from collections.abc import Callable
from concurrent.futures import Future
from types import SimpleNamespace
from typing import Any

from tensorferry._arguments import Selectors, selector_list
from tensorferry._device_map import DeviceMap, MapLocation
from tensorferry._errors import warn
from tensorferry._io import files, pending
from tensorferry._loading.load import load
from tensorferry._saving.background import after_pending_saves, save_async
from tensorferry._saving.contents import sections_selected
from tensorferry._saving.save import save
from tensorferry.lightning import _signals
from tensorferry.lightning._packages import CheckpointIO, each
from tensorferry.lightning._resume import load_for_resuming

Path = str | os.PathLike[str]

_TRAINERS_KEY = "pytorch-lightning_version"
_NEEDED_TO_RESUME = {
    "state_dict": "loading fails on the missing keys. Use ferry.exclude on the module instead",
    "loops": "a resumed run silently starts its epoch and step counts again",
    **dict.fromkeys(("optimizer_states", "lr_schedulers", _TRAINERS_KEY), "resuming fails"),
    **dict.fromkeys(("epoch", "global_step", "callbacks", "MixedPrecision"), "a resumed run can differ"),
    **dict.fromkeys(("current_model_state", "averaging_state"), "a resumed run loses its weight average"),
    "hyper_parameters": "load_from_checkpoint has to be given them again",
}


class FerryIO(CheckpointIO):  # type: ignore[misc]
    """This plugin for Trainer and Fabric writes checkpoints atomically, and verifies them when it loads.

    Args:
        drop: Selectors of what to leave out of each checkpoint.
        map_location: Where loaded tensors go, in any form that `ferry.load` takes. With "auto" they go to the
            CPU, and Lightning copies them from there. What a callback keeps goes to the Trainer's device.
        background: If True, training goes on while a copy of the checkpoint is written. A failure is raised
            by the next save, by `wait`, or when fitting ends. SIGTERM waits for pending saves, and so does a
            save in a signal handler.
    """

    def __init__(
        self, *, drop: Selectors = (), map_location: MapLocation = "auto", background: bool = False
    ) -> None:
        super().__init__()
        self._drop, self._map, self._background = selector_list(drop), DeviceMap(map_location), background
        # This rejects a malformed selector now, and not at the first checkpoint.
        sections_selected({}, self._drop)
        self._futures: list[Future[None]] = []
        self._said: set[str] = set()

    def __getstate__(self) -> dict[str, Any]:
        # A spawn strategy pickles the trainer, and futures cannot be pickled.
        return vars(self) | {"_futures": []}

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Path, storage_options: object = None) -> None:
        """Saves a checkpoint atomically. Lightning calls this, and `storage_options` has to be None."""
        if storage_options is not None:
            raise TypeError("FerryIO takes no storage_options. Set them in fsspec's configuration instead.")
        path = _expanded(path)
        is_last_chance = self._background and _signals.is_handling_signal()
        if not is_last_chance:  # An earlier failure has been logged, and must not cost this checkpoint too.
            self._raise_failures()
        drop = self._applicable_selectors(checkpoint)
        files.make_folder_for(path)
        if is_last_chance:
            try:
                save(checkpoint, path, drop=drop)
            finally:
                pending.wait_for_all()
        elif self._background:
            _adapt_model_checkpoint()
            with _signals.sigterm_guarded():
                self._futures.append(save_async(checkpoint, path, drop=drop))
        else:
            save(checkpoint, path, drop=drop)

    def load_checkpoint(
        self, path: Path, map_location: MapLocation = None, weights_only: bool | None = None
    ) -> Any:
        """Loads a checkpoint with `ferry.load`. Lightning calls this."""
        if map_location is None and self._map._spec == "auto":
            return load_for_resuming(_expanded(path), weights_only)
        chosen = self._map if map_location is None else map_location
        return load(_expanded(path), chosen, weights_only=weights_only)

    def remove_checkpoint(self, path: Path) -> None:
        """Deletes an old checkpoint, but only once the pending saves have succeeded. Lightning calls this."""
        target = files.anchored(_expanded(path))
        self._after_saves_succeed(lambda: files.remove(target), target)

    def wait(self) -> None:
        """Returns once all background saves have finished, or raises the first one's failure."""
        concurrent.futures.wait(self._futures)
        _signals.remove_guard()
        self._raise_failures()

    def teardown(self) -> None:
        """Waits for the background saves. Lightning calls this when its work ends."""
        self.wait()

    def _after_saves_succeed(self, work: Callable[[], None], path: files.Resolved) -> None:
        """Runs `work` once the pending saves succeed. If one fails, the older checkpoint is still needed."""
        newer = list(self._futures)

        def unless_failed() -> None:
            if all(future.exception() is None for future in newer):
                work()

        if newer:
            self._futures.append(after_pending_saves(unless_failed, path))
        else:
            work()

    def _raise_failures(self) -> None:
        finished = [future for future in self._futures if future.done()]
        self._futures = [future for future in self._futures if future not in finished]
        for future in finished:
            future.result()

    def _applicable_selectors(self, checkpoint: dict[str, Any]) -> list[str]:
        """Returns the selectors that match in this checkpoint, and warns about useless or harmful ones.

        Checkpoints differ, as when only weights are saved, so a selector that matches nothing must not end a
        run.
        """
        selected = sections_selected(checkpoint, self._drop)
        weights_only = _TRAINERS_KEY in checkpoint and "optimizer_states" not in checkpoint
        for selector, sections in selected.items():
            subject = f"FerryIO(drop={selector!r})"
            if not sections and not weights_only:
                keys = ", ".join(map(str, checkpoint))
                self._warn_once(f"{subject} matches nothing in a checkpoint with {keys}.")
            for section in sorted(sections, key=str):
                if effect := _effect_of_dropping(checkpoint, section):
                    self._warn_once(f"{subject} drops from {section}, so {effect}.")
        return [selector for selector, sections in selected.items() if sections]

    def _warn_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            warn([message])


def _expanded(path: Path) -> Path:
    """Expands `~`, as Lightning's own plugin does."""
    return os.path.expanduser(path) if str(path).startswith("~") else path


def _effect_of_dropping(checkpoint: dict[str, Any], section: str) -> str | None:
    if _TRAINERS_KEY in checkpoint:
        return _NEEDED_TO_RESUME.get(section)
    value = checkpoint[section]  # Under Fabric the user names the sections.
    is_optimizer = isinstance(value, dict) and {"state", "param_groups"} <= value.keys()
    return "that optimizer cannot resume" if is_optimizer else None


@functools.cache
def _adapt_model_checkpoint() -> None:
    """Patches the two methods of ModelCheckpoint that bypass the plugin, and so cannot see a pending save."""
    for cls in each("callbacks", "ModelCheckpoint"):
        cls.file_exists = _waiting(cls.file_exists)
        cls._link_checkpoint = staticmethod(_deferred(cls._link_checkpoint))


def _waiting(file_exists: Callable[..., bool]) -> Callable[..., bool]:
    """Makes `file_exists` wait for a pending save, whose name would otherwise be reused and overwritten."""

    @functools.wraps(file_exists)
    def wait_then_ask(self: object, filepath: Path, trainer: object) -> bool:
        pending.wait_for(filepath)
        return file_exists(self, filepath, trainer)

    return wait_then_ask


def _deferred(link_checkpoint: Callable[..., None]) -> Callable[..., None]:
    """Delays the last.ckpt link, which would otherwise dangle while a save is pending or after it fails."""

    @functools.wraps(link_checkpoint)
    def link_once_saved(trainer: Any, filepath: str, linkpath: str) -> None:
        plugin = trainer.strategy.checkpoint_io
        if not (isinstance(plugin, FerryIO) and plugin._futures):
            link_checkpoint(trainer, filepath, linkpath)
            return
        # The ranks pass their barrier in this call. The thread that makes the link later gets a fake trainer,
        # so that it does not wait for them again.
        single_rank = SimpleNamespace(is_global_zero=True, strategy=SimpleNamespace(barrier=lambda: None))
        plugin._after_saves_succeed(lambda: link_checkpoint(single_rank, filepath, linkpath), linkpath)
        trainer.strategy.barrier()

    return link_once_saved
