"""Adapts the `save_pretrained` of transformers, which can be given a state dict that was made earlier.

If a `save_pretrained` of any library makes the state dict itself, the exclusion's own hook warns.
"""

import functools
from typing import Any

from tensorferry import _exclude
from tensorferry._core import FINGERPRINTS_KEY
from tensorferry._fingerprints import decode


def adapt(library: Any) -> None:
    save = library.PreTrainedModel.save_pretrained

    @functools.wraps(save)
    def warn_then_save(self: Any, *args: Any, **kwargs: Any) -> Any:
        state = kwargs.get("state_dict") or {}
        entries = {key: entry for key, entry in state.items() if key.endswith(FINGERPRINTS_KEY)}
        keys = [key.removesuffix(FINGERPRINTS_KEY) + name for key in entries for name in decode(entries[key])]
        _exclude.warn_of_export(self, keys)
        return save(self, *args, **kwargs)

    library.PreTrainedModel.save_pretrained = warn_then_save
