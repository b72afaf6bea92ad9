"""Makes other libraries work with a module that has exclusions. The first exclusion imports this.

Each library is adapted when it is imported, and behaves as before for a module without exclusions.
"""

from tensorferry._adapters import distributed_state, save_pretrained, weight_averaging
from tensorferry._imports import when_imported

when_imported("torch.distributed.checkpoint.state_dict", distributed_state.adapt)
when_imported("transformers.modeling_utils", save_pretrained.adapt)
for _package in ("lightning.pytorch", "pytorch_lightning"):
    when_imported(f"{_package}.callbacks.weight_averaging", weight_averaging.adapt_weight_averaging)
    when_imported(f"{_package}.callbacks.stochastic_weight_avg", weight_averaging.adapt_stochastic_averaging)
