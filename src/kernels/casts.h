// The kernels behind cast_filter().
#pragma once

#include <cstddef>

#include "tensorferry/dtype.h"

namespace ferry::detail {

using CastKernel = void (*)(const std::byte* in, std::byte* out, std::size_t count);

/// Both dtypes are castable, and they differ.
[[nodiscard]] CastKernel portable_cast(DType from, DType to);

/// The same bits as portable_cast(), from vector instructions where this processor has them.
[[nodiscard]] CastKernel fastest_cast(DType from, DType to);

}  // namespace ferry::detail
