"""What tensorferry knows about particular classes of PyTorch and of other libraries. None is imported."""

from typing import Any

import torch

from tensorferry._errors import Error
from tensorferry._live import graphs
from tensorferry._live.changes import Changes
from tensorferry._live.custom_movers import MoverFunction, Preparation, register_default
from tensorferry._live.move import Move
from tensorferry._live.plan import Plan
from tensorferry._live.walk import Node

_DEVICE_IDS = "_ferry_device_ids"


def _refusal(reason: str, remedy: str) -> Preparation:
    """Refuses to change the weights of a wrapper. `reason` has a `{}` for the name of its class."""

    def refuse(node: Node, plan: Plan, changes: Changes) -> None:
        if plan.changes_weights_of(node):
            because = reason.format(type(node.obj).__name__)
            raise Error(f"Nothing was moved, because {node.first.path} {because}.", remedy=remedy)

    return Preparation(refuse)


_DISTRIBUTED = _refusal(
    "is a {}, which would silently stop synchronising gradients",
    "Move the module inside it, and then wrap that again.",
)
_FULLY_SHARDED = _refusal(
    "was sharded by fully_shard, which keeps its own record of each parameter's device and dtype",
    "Move or cast the module before fully_shard, or pass that a MixedPrecisionPolicy.",
)


def _retarget_data_parallel(node: Node, plan: Plan, changes: Changes) -> None:
    """Makes the target the first of its devices. On the CPU it has none, and simply calls its module."""
    fields, target = vars(node.obj), plan.request.device
    if "src_device_obj" not in fields or target is None or not plan.changes_weights_of(node, device=True):
        return
    ids = fields["device_ids"] or fields.get(_DEVICE_IDS, [])
    if target.type != fields["src_device_obj"].type:
        changes.set_attributes(node.obj, {"device_ids": [], _DEVICE_IDS: ids})
        return
    others = [index for index in ids if index != target.index] if target.index in ids else ids[1:]
    follows = fields["output_device"] == fields["src_device_obj"].index
    output = target.index if follows else fields["output_device"]
    changes.set_attributes(
        node.obj, {"device_ids": [target.index, *others], "src_device_obj": target, "output_device": output}
    )


def _retarget_dispatch_hook(node: Node, plan: Plan, changes: Changes) -> None:
    """Points one of accelerate's hooks at the target, since it decides where the inputs go."""
    hook, module, target = node.obj, node.module, plan.request.device
    if module is None:
        return
    if vars(hook).get("offload") and plan.changes_weights_of(module):
        raise Error(
            f"Nothing was moved, because accelerate has offloaded the weights of {module.first.path}.",
            remedy="Bring them back first, with "
            "accelerate.hooks.remove_hook_from_module(model, recurse=True).",
        )
    if target is None or vars(hook).get("execution_device") is None:
        return
    changes.set_attributes(hook, {"execution_device": target})
    if isinstance(device_map := vars(module.obj).get("hf_device_map"), dict):
        changes.set_attributes(module.obj, {"hf_device_map": dict.fromkeys(device_map, target)})


def _move_loss_scale(scaler: Any, move: Move) -> None:
    """Keeps the scale in float32, because it starts above the largest float16."""
    if move.device is None:
        return
    for name in ("_scale", "_growth_tracker"):
        if (tensor := vars(scaler).get(name)) is not None:
            setattr(scaler, name, tensor.to(move.device))
    scaler._device = move.device.type


def move_samples_only(scheduler: Any, move: Move) -> None:
    """A scheduler keeps float32 tables on the host. A multistep one also has its last samples."""

    def moved(value: Any) -> Any:
        if type(value) is list:
            return [moved(item) for item in value]
        return value.to(move.device) if isinstance(value, torch.Tensor) and value.dim() > 1 else value

    if move.device is not None:
        vars(scheduler).update({name: moved(value) for name, value in vars(scheduler).items()})


def _clear_predictions(node: Node, plan: Plan, changes: Changes) -> bool:
    """Drops what a Gaussian process has cached for predictions. It computes that again when it needs it."""
    if not plan.changes_weights_of(node):
        return False
    changes.snapshot_attributes(node.obj)
    node.obj._clear_cache()
    return True


_MOVERS: dict[str, MoverFunction] = {
    "torch.DistributedDataParallel": _DISTRIBUTED,
    "torch.FullyShardedDataParallel": _DISTRIBUTED,
    "torch.FSDPModule": _FULLY_SHARDED,
    "torch.DataParallel": Preparation(_retarget_data_parallel),
    "torch.GraphModule": Preparation(graphs.retarget_graph),
    "torch.ScriptModule": Preparation(graphs.refuse_baked_torchscript),
    "torch.GradScaler": _move_loss_scale,
    "accelerate.AlignDevicesHook": Preparation(_retarget_dispatch_hook),
    "diffusers.SchedulerMixin": move_samples_only,
    "gpytorch.Module": Preparation(_clear_predictions),
}

for _name, _mover in _MOVERS.items():
    register_default(_name, _mover)
