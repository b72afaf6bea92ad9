// Reads a state dict's values from the file into tensors that already exist, with no copy of any whole
// tensor.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "load/state_reader.h"

namespace ferry::detail {

struct StreamTarget {
  std::size_t slot;   ///< This slot of the reader is streamable and has been verified.
  at::Tensor tensor;  ///< It is dense and has as many elements, but may have any device, dtype and strides.
};

/// Where two targets share memory, the later one's values remain.
void stream_into(const StateReader& reader, const std::vector<StreamTarget>& targets);

}  // namespace ferry::detail
