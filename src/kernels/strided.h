// Copies between two strided arrangements of the same items in memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace ferry::detail {

/// One dimension of a copy. The steps are the strides of the input and the output, in bytes.
struct Axis {
  std::uint64_t count;
  std::uint64_t in_step;
  std::uint64_t out_step;
};

/// The axes are outermost first, in the output's order. `item_size` is a power of two, at most 16.
void strided_copy(const std::byte* in, std::byte* out, std::vector<Axis> axes, std::size_t item_size);

}  // namespace ferry::detail
