// Finds the range, the sum and the count of NaNs and infinities of an array of numbers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <span>

#include "tensorferry/dtype.h"

namespace ferry::detail {

/// `min`, `max` and `sum` cover the finite values.
struct Summary {
  long double sum = 0;
  double min = std::numeric_limits<double>::infinity();
  double max = -std::numeric_limits<double>::infinity();
  std::uint64_t finite = 0;
  std::uint64_t nans = 0;
  std::uint64_t infinities = 0;

  /// Counts `value` that many `times`.
  void add(double value, std::uint64_t times = 1);
  void merge(const Summary& other);
};

/// Adds the little-endian elements in `bytes`, which may have any alignment. A complex number counts as two.
/// It adds nothing for a quantized or an opaque dtype.
void summarize(DType dtype, std::span<const std::byte> bytes, Summary& summary);

/// Does the same without the instructions that only some processors have.
void summarize_portably(DType dtype, std::span<const std::byte> bytes, Summary& summary);

}  // namespace ferry::detail
