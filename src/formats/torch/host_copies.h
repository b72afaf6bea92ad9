// Tensors of backends without storages, such as XLA, which PyTorch saves as a copy on the host and the
// name of the device to move it to.
#pragma once

#include "formats/torch/arguments.h"

namespace ferry::detail {

/// From the arguments (CPU tensor, dtype, device, requires_grad).
[[nodiscard]] Tensor tensor_from_cpu_copy(const Arguments& args);

/// From the arguments (numpy array, dtype, device, requires_grad).
[[nodiscard]] Tensor tensor_from_numpy_copy(const Arguments& args);

/// True if PyTorch can load the storage's tensors only from that form.
[[nodiscard]] bool needs_host_copy(const Storage& storage);

}  // namespace ferry::detail
