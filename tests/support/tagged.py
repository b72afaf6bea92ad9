"""Files with GPU tags, written and read by real PyTorch on a host with no GPU.

PyTorch asks a registry of backends for each storage's tag when it saves, and for the storage's new home
when it loads. The backend below answers first, and only inside the `with` blocks of this module.
"""

import contextlib

import torch

from support.walk import storages, tensors_in

_saving = []  # Innermost last: functions from a storage to its tag.
_loading = []  # Innermost last: dicts from a storage's identity to its tag and, to keep it alive, itself.


def _tag(storage):
    return _saving[-1](storage) if _saving and storage.device.type == "cpu" else None


def _restore(storage, tag):
    if not _loading:
        return None
    _loading[-1][storage._cdata] = tag, storage
    return storage


torch.serialization.register_package(0, _tag, _restore)


@contextlib.contextmanager
def _pushed(stack, value):
    stack.append(value)
    try:
        yield value
    finally:
        stack.pop()


def device_tags(obj, device="cpu", place=None):
    """While active, torch.save and pickle tag every storage `device`, except those of `place`'s paths.

    `place` maps a path of `tensors_in(obj)`, or a prefix that ends before a `/`, to a tag. Later ones win.
    """
    tensors, tags = tensors_in(obj), {}
    for prefix, tag in (place or {}).items():
        chosen = [t for path, t in tensors.items() if path == prefix or path.startswith(prefix + "/")]
        assert chosen, f"{prefix} is not among {list(tensors)}"
        tags.update({storage._cdata: tag for tensor in chosen for storage in storages(tensor)})
    return _pushed(_saving, lambda storage: tags.get(storage._cdata, device))


def save(obj, file, device="cpu", place=None, *, legacy=False, **options):
    """torch.save under `device_tags`. Returns `file`."""
    with device_tags(obj, device, place):
        torch.save(obj, file, _use_new_zipfile_serialization=not legacy, **options)
    return file


def load(file, **options):
    """torch.load with every storage left on the CPU, whatever its tag. Classes are imported."""
    with _pushed(_loading, {}):
        return torch.load(file, **{"weights_only": False, **options})


def load_tags(file):
    """The tag that PyTorch finds for each path of `tensors_in`."""
    with _pushed(_loading, {}) as seen:
        obj = torch.load(file, weights_only=False)

    def tag_of(tensor):
        if tensor.device.type == "meta":
            return "meta"
        (tag,) = {seen[storage._cdata][0] for storage in storages(tensor)}
        return tag

    return {path: tag_of(tensor) for path, tensor in tensors_in(obj).items()}
