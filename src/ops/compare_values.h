// Compares the values of two dense tensors of one shape, a block at a time.
#pragma once

#include <cstdint>
#include <optional>

#include "graph/document.h"
#include "tensorferry/progress.h"

namespace ferry::detail {

/// As in torch.isclose: a value differs if |a - b| > absolute + relative * |b|.
struct Tolerance {
  double absolute = 0;
  double relative = 0;
};

struct ValueDifference {
  std::uint64_t count = 0;      ///< Of the elements.
  std::uint64_t differing = 0;  ///< Beyond the tolerance. A NaN differs from all but a NaN.
  std::uint64_t nans_a = 0;
  std::uint64_t nans_b = 0;
  bool by_bits = false;  ///< The dtype has no numeric reading here, so there are no magnitudes.
  double largest_absolute = 0;
  double largest_relative = 0;  ///< To b.

  void include(const ValueDifference& other);
};

/// Nothing if the dtypes differ and one has no numeric reading. Checksums are the caller's to verify.
[[nodiscard]] std::optional<ValueDifference> compare_values(
    const Document& a, const Tensor& in_a, const Document& b, const Tensor& in_b, Tolerance tolerance,
    const std::function<void(std::uint64_t)>& advance);

}  // namespace ferry::detail
