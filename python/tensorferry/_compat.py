"""Every use of a name that PyTorch keeps private, or that differs between its versions."""

from collections.abc import Callable
from typing import Any

import torch

_torch: Any = torch

STORAGE_IDENTITY = "_cdata"
"""The attribute that is equal for two objects of one untyped storage."""

REBUILDERS: dict[tuple[str, str], Callable[..., Any]] = {
    ("torch._utils", "_rebuild_parameter"): _torch._utils._rebuild_parameter,
    ("torch._utils", "_rebuild_parameter_with_state"): _torch._utils._rebuild_parameter_with_state,
    ("torch._utils", "_rebuild_qtensor"): _torch._utils._rebuild_qtensor,
    ("torch._utils", "_rebuild_meta_tensor_no_storage"): _torch._utils._rebuild_meta_tensor_no_storage,
    ("torch._tensor", "_rebuild_from_type"): _torch._tensor._rebuild_from_type,
    ("torch._tensor", "_rebuild_from_type_v2"): _torch._tensor._rebuild_from_type_v2,
}
"""PyTorch's own functions for the tensors that have no public constructor."""

DLPACK_EXCHANGE: object = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
from_dlpack_capsule: Callable[[object], torch.Tensor] = _torch._C._from_dlpack
nested_view: Callable[..., torch.Tensor] = _torch._nested_view_from_buffer


def typed_storage(storage: torch.UntypedStorage, dtype: torch.dtype) -> object:
    return _torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def untyped_storage(storage: Any) -> torch.UntypedStorage:
    """Without the deprecation warning of `TypedStorage.untyped`."""
    untyped: torch.UntypedStorage = getattr(storage, "_untyped_storage", storage)
    return untyped


def set_lazy_bits(tensor: torch.Tensor, bits: dict[str, bool]) -> None:
    _torch._utils.set_tensor_metadata(tensor, bits)


def set_backward_hooks(tensor: Any, hooks: object) -> None:
    tensor._backward_hooks = hooks


def custom_backend() -> str:
    """The name that the PrivateUse1 backend goes by."""
    return str(_torch._C._get_privateuse1_backend_name())


def register_backend(name: str, module: object) -> None:
    """Gives the PrivateUse1 backend `torch.NAME`, and methods such as `Tensor.NAME()`."""
    _torch.utils.rename_privateuse1_backend(name)
    _torch._register_device_module(name, module)
    _torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)


def tags_cpu_storages_as_cpu() -> bool:
    """False if someone has registered a way of tagging storages that PyTorch asks before its own."""
    return _torch.serialization._package_registry[0][1] is _torch.serialization._cpu_tag


def own_tensors(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """A module's own parameters and buffers by name, tied ones included."""
    return {name: t for name, t in (*module._parameters.items(), *module._buffers.items()) if t is not None}


def customises_loading(module: torch.nn.Module) -> bool:
    """True if `load_state_dict` does more for this module than copy tensors and check BatchNorm's version."""
    return bool(module._load_state_dict_post_hooks) or intercepts_loading(module)


def intercepts_loading(module: torch.nn.Module) -> bool:
    """True if code of the module's own sees the values of a state dict before they are copied."""
    plain = (
        torch.nn.Module._load_from_state_dict,
        torch.nn.modules.batchnorm._NormBase._load_from_state_dict,
    )
    return bool(module._load_state_dict_pre_hooks) or type(module)._load_from_state_dict not in plain


def convert_tensors(module: Any, convert: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """What `Module.to` does, with a conversion of one's own."""
    module._apply(convert)
