// The conversions that a blob's bytes can pass through.
#pragma once

#include <cstddef>
#include <cstdint>

#include "io/blob.h"
#include "tensorferry/dtype.h"

namespace ferry::detail {

/// Reverses the bytes of each word. `width` is the word's size: 2, 4 or 8.
[[nodiscard]] FilterPtr byte_swap_filter(std::size_t width);

/// Returns true for float64, float32, float16 and bfloat16.
[[nodiscard]] bool is_castable(DType dtype);

/// Converts between two castable dtypes, bit for bit as `Tensor.to` does on the CPU.
[[nodiscard]] FilterPtr cast_filter(DType from, DType to);

/// Applies a tensor's lazy conjugate and negative bits to its values. Returns null if `dtype` has no such
/// operation.
[[nodiscard]] FilterPtr resolve_sign_filter(DType dtype, bool conjugate, bool negative);

/// Returns a filter that applies `first` and then `second`. Either may be null.
[[nodiscard]] FilterPtr chain(FilterPtr first, FilterPtr second);

}  // namespace ferry::detail
