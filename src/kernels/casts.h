// The loops that convert between floating-point dtypes, for cast_filter().
#pragma once

#include <cstddef>

#include "tensorferry/dtype.h"

namespace ferry::detail {

using CastKernel = void (*)(const std::byte* in, std::byte* out, std::size_t count);

/// Returns a kernel that runs on any processor. The dtypes must be castable, and must differ.
[[nodiscard]] CastKernel portable_cast(DType from, DType to);

/// Returns a kernel that gives the same bits as portable_cast(), with vector instructions if possible.
[[nodiscard]] CastKernel fastest_cast(DType from, DType to);

}  // namespace ferry::detail
