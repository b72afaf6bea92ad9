"""Moves the devices that tracing or exporting has written into a graph, or refuses where it cannot."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from tensorferry._errors import Error, warn
from tensorferry._live.changes import Changes
from tensorferry._live.plan import Plan
from tensorferry._live.walk import Node


def retarget_graph(node: Node, plan: Plan, changes: Changes) -> None:
    """Rewrites the devices in an FX graph that its weights are leaving. Any other was chosen on purpose."""
    module, target = node.obj, plan.request.device
    _warn_of_baked_dtypes(node, plan)
    if target is None:
        return
    baked = {device for step in module.graph.nodes for device in _devices_in(step)}
    examples = (step.meta.get("val") for step in module.graph.nodes)
    baked |= {example.device for example in examples if isinstance(example, torch.Tensor)}
    if not (leaving := _devices_being_left(node, plan, baked) or _device_of_export(node, target)):
        return

    def moved(value: Any) -> Any:
        return target if isinstance(value, torch.device) and _is_among(value, leaving) else value

    def moved_example(value: Any) -> Any:
        is_leaving = isinstance(value, torch.Tensor) and _is_among(value.device, leaving)
        return value.to(target) if is_leaving else value

    changes.on_undo(module.recompile)
    for step in module.graph.nodes:
        if "val" in step.meta:  # Saving and compiling read each value's device from this fake tensor.
            example = torch.fx.node.map_aggregate(step.meta["val"], moved_example)
            changes.assign(partial(step.meta.__setitem__, "val"), step.meta["val"], example)
        if any(_is_among(device, leaving) for device in _devices_in(step)):
            args, kwargs = torch.fx.node.map_aggregate(_arguments(step), moved)
            changes.assign(partial(setattr, step, "args"), step.args, args)
            changes.assign(partial(setattr, step, "kwargs"), step.kwargs, dict(kwargs))
    module.recompile()


def _arguments(step: Any) -> Any:
    """Returns a graph node's arguments and keywords, with a torch.device in place of a device's name."""
    kwargs = dict(step.kwargs)
    if isinstance(kwargs.get("device"), str):
        kwargs["device"] = torch.device(kwargs["device"])
    takes_a_device = step.target == "to" or step.target is torch.ops.aten.to.device
    return tuple(torch.device(a) if takes_a_device and isinstance(a, str) else a for a in step.args), kwargs


def _constants_in(step: Any) -> list[object]:
    found: list[object] = []
    torch.fx.node.map_aggregate(_arguments(step), found.append)
    return found


def _devices_in(step: Any) -> list[torch.device]:
    return [value for value in _constants_in(step) if isinstance(value, torch.device)]


def _is_among(device: torch.device, devices: set[torch.device]) -> bool:
    return any(device.type == other.type and device.index in (None, other.index) for other in devices)


def _devices_being_left(node: Node, plan: Plan, baked: set[torch.device]) -> set[torch.device]:
    """Returns the devices that the graph's tensors are moved away from.

    A branch of a conditional has no tensors, so the enclosing graph's count. If that has none either, a
    graph that names a single device is taken to run there.
    """
    while isinstance(node.module and node.module.obj, torch.fx.GraphModule) and node.module:
        node = node.module
    tensors = [inner for inner in node.subtree() if inner.is_tensor]
    devices = {inner.obj.device for inner in tensors if inner in plan.requests}
    if not tensors:
        accelerators = {device for device in baked if device.type != "cpu"}
        devices = accelerators or baked
    return devices - {plan.request.device}


def _device_of_export(node: Node, target: torch.device) -> set[torch.device]:
    """Returns the device that a graph was exported on, if `Module.to` has since moved only its weights."""
    sources = (step for step in node.obj.graph.nodes if step.op in ("placeholder", "get_attr"))
    examples = (step.meta.get("val") for step in sources)
    devices = {example.device for example in examples if isinstance(example, torch.Tensor)}
    have_arrived = all(inner.obj.device == target for inner in node.subtree() if inner.is_tensor)
    return devices - {target} if have_arrived and len(devices) == 1 else set()


def _warn_of_baked_dtypes(node: Node, plan: Plan) -> None:
    """Export writes `x.dtype` and an explicit float32 alike, so there is no telling which should follow."""
    dtype = plan.request.dtype
    if dtype is None:
        return
    exported = (step for step in node.obj.graph.nodes if hasattr(step.target, "overloadpacket"))
    baked = {value for step in exported for value in _constants_in(step) if isinstance(value, torch.dtype)}
    if others := sorted(str(other) for other in baked if other.is_floating_point and other != dtype):
        problem = f"The graph of {node.first.path} was exported with {', '.join(others)} written into it"
        warn([f"{problem}, which a cast does not change. Cast the model first, and then export it."])


def refuse_baked_torchscript(node: Node, plan: Plan, changes: Changes) -> None:
    """TorchScript caches what it has compiled, so a graph that was edited would not be the one that runs."""
    is_inner = node.module is not None and isinstance(node.module.obj, torch.jit.ScriptModule)
    if is_inner or plan.request.device is None or not hasattr(node.obj, "forward"):
        return
    baked = set(_torchscript_devices(node.obj.inlined_graph))
    leaving = _devices_being_left(node, plan, baked)
    if stuck := sorted(str(device) for device in baked if _is_among(device, leaving)):
        raise Error(
            f"Nothing was moved, because the TorchScript code of {node.first.path} "
            f"has {stuck[0]} written into it.",
            remedy=f"Move the original model to {plan.request.device}, and trace it again there. "
            f"For a saved one, run: ferry edit FILE --to {plan.request.device} -o OUT",
        )


def _torchscript_devices(graph: Any) -> Iterator[torch.device]:
    for constant in graph.findAllNodes("prim::Constant"):
        value = (
            constant.output().toIValue()
            if constant.output().type().kind() in ("DeviceObjType", "TensorType")
            else None
        )
        if isinstance(value, torch.device):
            yield value
        elif isinstance(value, torch.Tensor) and not (value.is_cpu and value.dim() == 0):
            yield value.device
