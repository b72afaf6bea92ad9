"""Adapts Lightning's callbacks that overwrite a model with its average when training ends.

Averaging rounds even frozen weights. The run's checkpoints have fingerprints of the exact ones, so those are
kept before they are overwritten.
"""

import functools
from typing import Any

from torch import nn

from tensorferry import _exclude


def adapt_weight_averaging(library: Any) -> None:
    overwrite = library.WeightAveraging._copy_average_to_current

    @functools.wraps(overwrite)
    def keep_then_overwrite(self: Any, pl_module: nn.Module) -> None:
        _exclude.keep_pretrained(pl_module, self._average_model.module)
        overwrite(self, pl_module)

    library.WeightAveraging._copy_average_to_current = keep_then_overwrite


def adapt_stochastic_averaging(library: Any) -> None:
    overwrite = library.StochasticWeightAveraging.transfer_weights

    @functools.wraps(overwrite)
    def keep_then_overwrite(src_pl_module: nn.Module, dst_pl_module: nn.Module) -> None:
        _exclude.keep_pretrained(dst_pl_module, src_pl_module)
        overwrite(src_pl_module, dst_pl_module)

    library.StochasticWeightAveraging.transfer_weights = staticmethod(keep_then_overwrite)
