// Reads the tensors of backends that have no storages, such as XLA. PyTorch saves such a tensor as a copy on
// the host, with the name of the device to move it to.
#pragma once

#include "formats/torch/arguments.h"

namespace ferry::detail {

/// The arguments are (CPU tensor, dtype, device, requires_grad).
[[nodiscard]] Tensor tensor_from_cpu_copy(const Arguments& args);

/// The arguments are (numpy array, dtype, device, requires_grad).
[[nodiscard]] Tensor tensor_from_numpy_copy(const Arguments& args);

/// Returns true if PyTorch can load the storage's tensors only when they are saved as host copies.
[[nodiscard]] bool needs_host_copy(const Storage& storage);

}  // namespace ferry::detail
