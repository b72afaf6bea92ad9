"""Holds what was asked of a run, in a form that child processes inherit."""

import dataclasses
import json
import os
from typing import Any

VARIABLE = "TENSORFERRY_RUN"
VISIBLE = "CUDA_VISIBLE_DEVICES"
NEXT_PROCESS = 0
"""As `owner`, this stands for the next Python that starts, which on Windows has another process ID."""


@dataclasses.dataclass(frozen=True)
class Settings:
    gpus: int | None = None
    """This many GPUs are simulated. With 0 the real ones are used, and None is not decided yet."""
    memory: int | None = None
    pairs: list[list[str]] = dataclasses.field(default_factory=list)
    auto: bool = False
    patches_io: bool = False
    is_strict: bool = True
    """This is false if the number of simulated GPUs was not asked for."""
    visible: str | None = dataclasses.field(default_factory=lambda: os.environ.get(VISIBLE))
    """This is the value that CUDA_VISIBLE_DEVICES had at the start."""
    report: str | None = None
    """This is the file in which all the processes keep their peaks of memory."""
    owner: int | None = None
    """This process prints the report as it exits."""

    @property
    def redirects(self) -> bool:
        return self.auto or bool(self.pairs)

    @property
    def avoids_cuda(self) -> bool:
        """True if the map sends every CUDA device to a device of another type."""
        sources = [source for source, _ in self.pairs]
        return "cuda" in sources and not any(target.startswith("cuda") for _, target in self.pairs)

    @property
    def folds_in_backend(self) -> bool:
        """True if the simulated GPU also answers to the other indices, where C++ code names them."""
        return self.auto and not self.is_strict


_current = Settings(**json.loads(os.environ.get(VARIABLE) or "{}"))


def current() -> Settings:
    return _current


def update(**changes: Any) -> None:
    """Changes the settings of this process, and of the children that it starts from now on."""
    global _current
    if not os.environ.get(VARIABLE):
        changes = {"visible": os.environ.get(VISIBLE), **changes}
    _current = dataclasses.replace(_current, **changes)
    os.environ[VARIABLE] = json.dumps(dataclasses.asdict(_current))
