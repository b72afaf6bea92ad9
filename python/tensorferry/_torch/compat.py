"""Wraps the functions and attributes that PyTorch keeps private, or that differ between its versions."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_torch: Any = torch

DispatchMode: Any = TorchDispatchMode
subclasses_disabled: Callable[[], AbstractContextManager[None]] = _torch._C.DisableTorchFunctionSubclass

STORAGE_IDENTITY = "_cdata"
"""The attribute that is equal for two Python objects that wrap the same untyped storage."""

BACKWARD_HOOKS = "_backward_hooks"
"""The attribute that is None until a tensor gets a hook."""

REBUILDERS: dict[tuple[str, str], Callable[..., Any]] = {
    ("torch._utils", "_rebuild_parameter"): _torch._utils._rebuild_parameter,
    ("torch._utils", "_rebuild_parameter_with_state"): _torch._utils._rebuild_parameter_with_state,
    ("torch._utils", "_rebuild_qtensor"): _torch._utils._rebuild_qtensor,
    ("torch._utils", "_rebuild_meta_tensor_no_storage"): _torch._utils._rebuild_meta_tensor_no_storage,
    ("torch._tensor", "_rebuild_from_type"): _torch._tensor._rebuild_from_type,
    ("torch._tensor", "_rebuild_from_type_v2"): _torch._tensor._rebuild_from_type_v2,
}
"""PyTorch's own functions for the tensors that have no public constructor."""

COMPILER_PACKAGES = ("torch._dynamo", "torch._inductor", "torch._functorch", "torch._ops")
"""The private packages in which `torch.compile` defines its classes."""

DLPACK_EXCHANGE: object = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
from_dlpack_capsule: Callable[[object], torch.Tensor] = _torch._C._from_dlpack
nested_view: Callable[..., torch.Tensor] = _torch._nested_view_from_buffer


def typed_storage(storage: torch.UntypedStorage, dtype: torch.dtype) -> object:
    return _torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def untyped_storage(storage: Any) -> torch.UntypedStorage:
    """Returns the untyped storage, without the deprecation warning of `TypedStorage.untyped`."""
    untyped: torch.UntypedStorage = getattr(storage, "_untyped_storage", storage)
    return untyped


def set_lazy_bits(tensor: torch.Tensor, bits: dict[str, bool]) -> None:
    _torch._utils.set_tensor_metadata(tensor, bits)


def set_backward_hooks(tensor: Any, hooks: object) -> None:
    tensor._backward_hooks = hooks


def custom_backend() -> str:
    """Returns the name of the PrivateUse1 backend."""
    return str(_torch._C._get_privateuse1_backend_name())


def register_backend(name: str, module: object) -> None:
    """Gives the PrivateUse1 backend `torch.NAME`, and methods such as `Tensor.NAME()`."""
    _torch.utils.rename_privateuse1_backend(name)
    _torch._register_device_module(name, module)
    _torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)


def flatten_each(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Returns the elements of tensors of one dtype end to end. That of a single contiguous one is a view."""
    return _torch._C._nn.flatten_dense_tensors(tensors)  # type: ignore[no-any-return]


def tags_cpu_storages_as_cpu() -> bool:
    """False if a tagger from `torch.serialization.register_package` takes priority over PyTorch's own."""
    return _torch.serialization._package_registry[0][1] is _torch.serialization._cpu_tag


def own_tensors(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Returns a module's own parameters and buffers by name, tied ones included."""
    return {name: t for name, t in (*module._parameters.items(), *module._buffers.items()) if t is not None}


def customises_loading(module: torch.nn.Module) -> bool:
    """True if `load_state_dict` does more for this module than copy tensors and check BatchNorm's version."""
    return bool(module._load_state_dict_post_hooks) or intercepts_loading(module)


def intercepts_loading(module: torch.nn.Module) -> bool:
    """True if a hook or an override in the module sees the values of a state dict before they are copied."""
    plain = (
        torch.nn.Module._load_from_state_dict,
        torch.nn.modules.batchnorm._NormBase._load_from_state_dict,
    )
    origins = {getattr(hook, "__module__", None) for hook in hooks_before_loading(module)}
    # The hooks of exclusions look only at keys, and load_into applies exclusions itself.
    return bool(origins - {"tensorferry._exclude"}) or type(module)._load_from_state_dict not in plain


def hooks_before_loading(module: torch.nn.Module) -> list[object]:
    """Returns the module's own load pre-hooks, without PyTorch's wrapper around each."""
    return [getattr(hook, "hook", hook) for hook in module._load_state_dict_pre_hooks.values()]


def reshard(module: torch.nn.Module) -> None:
    """Has FSDP2 register the module's sharded parameters again, as it does before saving and loading."""
    hooks: list[Any] = [hook for owner in module.modules() for hook in hooks_before_loading(owner)]
    for hook in hooks:
        if str(getattr(hook, "__module__", "")).startswith("torch.distributed.fsdp._fully_shard"):
            hook()


CHECKPOINTED_MODULE = "_checkpoint_wrapped_module"
"""Activation checkpointing wraps a module as a child of this name, which it leaves out of the keys."""


def convert_tensors(module: Any, convert: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Applies `convert` to the module's parameters and buffers, in the way that `Module.to` does."""
    module._apply(convert)


def inherited_apply(parent: Any) -> Callable[..., Any]:
    """Returns the `_apply` of `parent`, which is what `super()` gives inside an override."""
    method: Callable[..., Any] = parent._apply
    return method


def wrap_apply(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    _torch.nn.Module._apply = wrap(_torch.nn.Module._apply)


APPLY = "_apply"
MODULE_TABLES = PARAMETERS, BUFFERS, SUBMODULES = ("_parameters", "_buffers", "_modules")


def module_tables(module: torch.nn.Module) -> list[Any]:
    """Returns the module's dicts of parameters, buffers and submodules."""
    fields = module.__dict__
    return [fields["_parameters"], fields["_buffers"], fields["_modules"]]


def is_initialised(module: object) -> bool:
    """False before `Module.__init__` has run."""
    return "_modules" in vars(module)


def unsaved_buffers(module: torch.nn.Module) -> set[str]:
    return vars(module).get("_non_persistent_buffers_set", set())  # type: ignore[no-any-return]


def is_recomputed(module: torch.nn.Module, name: object) -> bool:
    """True for an attribute that pruning, weight_norm or spectral_norm computes before each call."""
    hooks = module._forward_pre_hooks.values()
    return any(getattr(hook, "name", getattr(hook, "_tensor_name", None)) == name for hook in hooks)


def is_scheduler_state(fields: dict[Any, Any]) -> bool:
    """True for the state dict of a learning rate scheduler."""
    return dict.__contains__(fields, "_last_lr")


def is_wrapper(tensor: torch.Tensor) -> bool:
    """True for a subclass that defines `__torch_dispatch__`, and so may have no data of its own."""
    cls = type(tensor)
    if cls is torch.nn.Parameter or cls is torch.Tensor:
        return False
    return cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or hasattr(cls, "__tensor_flatten__")


def has_storage(tensor: torch.Tensor) -> bool:
    return bool(_torch._C._has_storage(tensor))


def version_of(tensor: torch.Tensor) -> int:
    """Returns the number of in-place changes that autograd has counted. It counts none in inference mode."""
    return 0 if tensor.is_inference() else tensor._version


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def copy_each(targets: list[torch.Tensor], values: list[torch.Tensor]) -> None:
    """Copies each value to its target without waiting, in one kernel where the backend has one."""
    torch._foreach_copy_(targets, values, non_blocking=True)


def sparse_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    if tensor.layout == torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]


def can_assign_data(tensor: torch.Tensor, data: torch.Tensor) -> bool:
    """True if `tensor.data = data` works. It does not between meta and a real device."""
    if type(tensor) is not torch.nn.Parameter and torch.nn.parameter.is_lazy(tensor):
        return bool(_torch._has_compatible_shallow_copy_type(tensor.data, data))
    plain = not is_wrapper(tensor) and tensor.layout in (torch.strided, torch.sparse_coo)
    # An inference tensor would become a normal one without a version counter, which autograd rejects.
    return (
        plain and not tensor.is_inference() and bool(_torch._has_compatible_shallow_copy_type(tensor, data))
    )


def is_dense_like(tensor: torch.Tensor, dense: torch.Tensor) -> bool:
    """True if a tensor of PyTorch's own classes is contiguous, and can be assigned `data` like `dense`."""
    fits = _torch._has_compatible_shallow_copy_type(tensor, dense)
    return bool(fits) and tensor.is_contiguous() and not tensor.is_inference()


def converts_by_replacing() -> bool:
    """True if `torch.__future__` has told `Module._apply` not to assign to `data`."""
    future = torch.__future__
    return future.get_overwrite_module_params_on_conversion() or future.get_swap_module_params_on_conversion()


def exchange_contents(tensor: Any, other: Any) -> None:
    """Like `swap_tensors`, but `tensor` keeps its class, attributes, slots and hooks, and may have views."""
    hooks = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    _torch._C._swap_tensor_impl(tensor, other)
    _register_hooks(tensor, *hooks)


def restore_contents(tensor: Any, other: Any, identity: int) -> None:
    """Undoes `exchange_contents` if that has happened. `identity` is what the tensor's was before."""
    if contents_identity(tensor) != identity:
        exchange_contents(tensor, other)


def leave_function_mode(mode: object) -> None:
    """Ends a `with` block of a TorchFunctionMode if an interrupt has kept it from ending."""
    if _torch.overrides._get_current_function_mode() is mode:
        _torch.overrides._pop_mode()


def apply_outside_mode(mode: object, module: Any, *args: Any, **kwargs: Any) -> Any:
    """Calls the `_apply` of the module's class, hidden from a TorchFunctionMode if that is the innermost."""
    if _torch.overrides._get_current_function_mode() is not mode:
        return type(module)._apply(module, *args, **kwargs)
    _torch.overrides._pop_mode()
    try:
        return type(module)._apply(module, *args, **kwargs)
    finally:
        _torch.overrides._push_mode(mode)


def contents_identity(tensor: Any) -> int:
    """Returns a number that changes when the tensor's contents are exchanged, and not when `data` is set."""
    return int(tensor._cdata)


def _register_hooks(tensor: Any, hooks: object, later_hooks: object) -> None:
    """Assigning the hooks registers them with the tensor's present contents."""
    if hooks is not None:
        tensor._backward_hooks = hooks
    if later_hooks is not None:
        tensor._post_accumulate_grad_hooks = later_hooks


def add_state_hooks(
    module: Any, after_saving: Callable[..., None], before_loading: Callable[..., None]
) -> list[Any]:
    """Adds the hooks through private calls. The public ones set attributes, which a bound method refuses."""
    return [
        module._register_state_dict_hook(after_saving),
        module._register_load_state_dict_pre_hook(before_loading, with_module=True),
    ]


def compiled_module(module: torch.nn.Module) -> torch.nn.Module | None:
    """Returns the module that `torch.compile` has wrapped in this one, if any."""
    return module._modules.get("_orig_mod") if type(module).__name__ == "OptimizedModule" else None


def local_tensor(dtensor: Any) -> torch.Tensor:
    """Returns a DTensor's own shard, once any collective that is still writing it has finished."""
    local = dtensor._local_tensor
    shard: torch.Tensor = local.wait() if type(local).__name__ == "AsyncCollectiveTensor" else local
    return shard


def sharding_order(dtensor: Any) -> tuple[int, ...]:
    """Returns the dimensions of a DTensor's mesh in the order in which they cut it, if it records one."""
    entries = getattr(dtensor._spec, "shard_order", None) or ()
    return tuple(position for entry in entries for position in entry.mesh_dims)
