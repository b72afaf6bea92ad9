// Compares the values of two dense tensors of one shape, a block at a time.
#pragma once

#include <cstdint>
#include <optional>

#include "graph/document.h"
#include "tensorferry/diff.h"

namespace ferry::detail {

/// As in torch.isclose, a value differs if |a - b| > absolute + relative * |b|.
struct Tolerance {
  double absolute = 0;
  double relative = 0;
};

/// Adds the counts of `part` to `total`, and keeps the larger of each maximum.
void accumulate(ValueDifference& total, const ValueDifference& part);

/// Returns nothing if the dtypes differ and one cannot be read as numbers. The caller verifies checksums.
[[nodiscard]] std::optional<ValueDifference> compare_values(
    const Document& a, const Tensor& in_a, const Document& b, const Tensor& in_b, Tolerance tolerance,
    const std::function<void(std::uint64_t)>& advance);

}  // namespace ferry::detail
