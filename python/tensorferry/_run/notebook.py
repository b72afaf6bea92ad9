"""Implements `%load_ext tensorferry`, which does for a notebook what `ferry run` with no options does."""

import importlib
from typing import Any

from tensorferry._run import notes, settings, startup


def load(shell: Any) -> None:
    importlib.import_module("torch")
    if not settings.current().redirects:
        settings.update(auto=True, is_strict=settings.current().gpus is not None)
        startup.set_up()
    if gpus := settings.current().gpus:
        print(f"tensorferry: {gpus} {'GPU is' if gpus == 1 else 'GPUs are'} simulated on the CPU.")

    def show(
        self: Any, kind: type, error: BaseException, traceback: Any, tb_offset: int | None = None
    ) -> None:
        notes.annotate(error)
        self.showtraceback((kind, error, traceback), tb_offset=tb_offset)

    shell.set_custom_exc((RuntimeError, ValueError), show)
