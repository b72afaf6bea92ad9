// A dense tensor's values in row-major order, whatever its strides and lazy bits.
#pragma once

#include "graph/document.h"

namespace ferry::detail {

struct TensorValues {
  Blob blob{};
  bool in_part = false;  ///< The blob has no checksum, because it reads only some of the storage.
};

/// False if the tensor has a lazy bit that cannot be applied to its dtype.
[[nodiscard]] bool has_plain_values(const Tensor& tensor);

[[nodiscard]] TensorValues row_major_values(const Document& document, const Tensor& tensor);

}  // namespace ferry::detail
