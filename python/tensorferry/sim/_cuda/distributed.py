"""Runs the "nccl" backend of torch.distributed on gloo.

The group keeps its name, and has a backend for CUDA alone, so a CPU tensor is refused as it would be. The
compiled backend shows gloo the devices' memory as CPU tensors.
"""

import datetime
import types
import weakref
from typing import Any

from tensorferry.sim._cuda.patching import answer, private


class _Options(types.SimpleNamespace):
    """Takes the settings of `ProcessGroupNCCL.Options`, of which only the timeout matters here."""

    def __init__(self, is_high_priority_stream: bool = False) -> None:
        super().__init__(is_high_priority_stream=is_high_priority_stream, config=types.SimpleNamespace())
        self._timeout = datetime.timedelta(minutes=10)


def install(c10d: Any) -> None:
    stand_ins: weakref.WeakSet[object] = weakref.WeakSet()

    def on_gloo(store: object, rank: int, size: int, timeout: datetime.timedelta) -> object:
        stand_ins.add(backend := c10d.ProcessGroupGloo(store, rank, size, timeout=timeout))
        return backend

    class StandInType(type):
        """Some versions of PyTorch check the class of the backend that they get."""

        def __instancecheck__(cls, instance: object) -> bool:
            return instance in stand_ins

    class ProcessGroupNCCL(metaclass=StandInType):
        Options = _Options

        def __new__(cls, store: object, rank: int, size: int, options: _Options | None = None) -> Any:
            return on_gloo(store, rank, size, (options or _Options())._timeout)

    # Earlier versions of PyTorch call the class, and later ones look for a plugin.
    c10d.ProcessGroupNCCL = private.distributed.ProcessGroupNCCL = ProcessGroupNCCL
    for name in ("nccl", "nccl2", "nccl-lazy"):
        c10d.Backend._plugins[name.upper()] = c10d.Backend._BackendPlugin(on_gloo, False)
        c10d.Backend.backend_capability[name] = ["cuda"]
        c10d.Backend.backend_type_map[name] = c10d.ProcessGroup.BackendType.NCCL
    c10d._NCCL_AVAILABLE = True
    c10d.default_pg_nccl_timeout = _Options()._timeout
    # A subgroup is made afresh, since gloo cannot take part in NCCL's way of splitting a communicator.
    c10d._get_split_source = answer(None)
