"""Keeps PyTorch's profiler to the CPU's side of each operator, since there are no kernels to time."""

import functools
import warnings
from typing import Any

from tensorferry.sim._cuda.patching import private


def install() -> None:
    profiler = private.autograd.profiler
    initialise = profiler.profile.__init__

    @functools.wraps(initialise)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        initialise(self, *args, **kwargs)
        if self.use_device == "cuda":
            warnings.warn("The GPUs are simulated, so the profile has only the CPU's times.", stacklevel=2)
            self.profiler_kind = profiler.ProfilerState.KINETO
            self.kineto_activities = {profiler.ProfilerActivity.CPU}

    profiler.profile.__init__ = __init__
