// Reads a dense tensor's values in row-major order, applying its strides and its lazy conj and neg bits.
#pragma once

#include "graph/document.h"
#include "graph/numpy.h"

namespace ferry::detail {

struct TensorValues {
  Blob blob{};
  bool in_part = false;  ///< If true, the blob reads only part of the storage, so it has no checksum.
};

/// Returns false if the tensor has a conj or neg bit that cannot be applied to its dtype.
[[nodiscard]] bool has_plain_values(const Tensor& tensor);

[[nodiscard]] TensorValues row_major_values(const Document& document, const Tensor& tensor);

/// Returns the elements of a numpy value in their stored order, little-endian. The result borrows from
/// `document`.
[[nodiscard]] Blob numpy_blob(const Document& document, const NumpyValue& value);

}  // namespace ferry::detail
